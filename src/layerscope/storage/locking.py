"""Telling a folder that is in use from one whose run was killed.

Snakemake's own lock is a file that outlives a kill. Here the launcher and every job hold a kernel
lock, which does not. Where the file system has no such locks, Snakemake's lock alone applies.
"""

import fcntl
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

STATE = Path(".snakemake")


def _open() -> int:
    STATE.mkdir(exist_ok=True)
    return os.open(STATE / "in-use", os.O_RDWR | os.O_CREAT, 0o666)


@contextmanager
def in_use() -> Iterator[None]:
    """Mark the folder as in use while a job works."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.callback(os.close, descriptor := _open())
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield


def take_over() -> bool:
    """Lock if nothing else runs here, and clear what a killed run left. False if something does."""
    descriptor, host = _open(), socket.gethostname().encode().ljust(256)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Some shared file systems lock per machine, so another machine's run may still be alive.
        if os.pread(descriptor, len(host), 0) == host:
            shutil.rmtree(STATE / "locks", ignore_errors=True)
        if not any((STATE / "locks").glob("*")):
            os.pwrite(descriptor, host, 0)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True

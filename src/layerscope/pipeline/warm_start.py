"""Starting jobs from a process that has already imported their libraries.

Most jobs work for less time than their imports take. So the launcher starts a server that imports
them once, and each job's script asks it for a fork that runs the job. A job is still a process of
its own, with the threads that Snakemake granted. Where there is no server, the script runs it.
"""

import atexit
import fcntl
import gc
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from layerscope.pipeline import jobs
from layerscope.settings.resources import threads

ADDRESS = "LAYERSCOPE_WARM_START"
ACCEPTED = b"+"
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
"""A process that has started threads cannot be forked safely."""
ALLOCATOR = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"
"""glibc's caches of small blocks keep freed tensors from merging, which can waste a gigabyte. Huge
pages spare large tensors most page faults. Both can be set only as a process starts."""
_servers: list[subprocess.Popen[bytes]] = []


def start_server(modules: Sequence[str]) -> None:
    """It imports the modules in this order, and ends with the process that calls this."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")  # Linux picks a name, which is no file and so is never left behind
        listener.listen()
        command = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), *modules]
        environment = {"GLIBC_TUNABLES": ALLOCATOR} | os.environ | ONE_THREAD
        options: Any = {"pass_fds": [listener.fileno()], "env": environment}
        _servers.append(subprocess.Popen(command, stdin=subprocess.PIPE, **options))
        os.environ[ADDRESS] = listener.getsockname()[1:].decode()


def run(job: jobs.Job, log: str, memory_mb: int | None, gpus: int) -> None:
    """`jobs.run` in a fork of the server, or else here.

    A job with a GPU stays here, because a fork cannot use CUDA if any import has touched it.
    """
    arguments = job, log, memory_mb, gpus
    with socket.socket(socket.AF_UNIX) as connection:
        if not (job.runs_users_code or gpus) and _hand_over(connection, arguments):
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the fork too
            status = connection.recv(1)
            os._exit(status[0] if status else 1)  # there is nothing to tidy
    jobs.run(*arguments)


def _hand_over(connection: socket.socket, arguments: tuple[Any, ...]) -> bool:
    with suppress(KeyError, OSError):
        connection.connect("\0" + os.environ[ADDRESS])
        if _is_same_user(connection):
            connection.sendall(pickle.dumps((dict(os.environ), arguments)))
            return connection.recv(1) == ACCEPTED
    return False


def _is_same_user(connection: socket.socket) -> bool:
    """Anyone on the machine can connect to a socket that is no file, or take its name."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("iII", credentials)[1] == os.geteuid()


def _serve(listener: socket.socket, modules: list[str]) -> NoReturn:
    """Between two imports, any job that is waiting goes first."""
    _end_when_closed(sys.stdin.fileno())
    # Ctrl-C ends the server without a traceback, and a fork that has ended leaves no zombie.
    quiet = {signal.SIGINT: signal.SIG_DFL, signal.SIGCHLD: signal.SIG_IGN}
    usual = {number: signal.signal(number, handler) for number, handler in quiet.items()}
    gc.disable()  # it would only slow the imports down
    if modules:
        _import_next(modules)
    while True:
        if modules and not select.select([listener], [], [], 0)[0]:
            _import_next(modules)
            continue
        with listener.accept()[0] as connection:
            gc.freeze()
            if _is_same_user(connection) and not os.fork():
                listener.close()
                for number, handler in usual.items():
                    signal.signal(number, handler)
                _work(connection)


def _import_next(modules: list[str]) -> None:
    try:
        import_module(modules.pop(0))
    except Exception:
        os._exit(1)  # jobs then start by themselves, and the one that needs it says what is wrong


def _work(connection: socket.socket) -> NoReturn:
    status = 1
    try:
        with connection.makefile("rb") as request:
            environment, arguments = pickle.load(request)
        _adopt(environment)
        connection.sendall(ACCEPTED)
        _end_when_closed(connection.fileno())
        os.register_at_fork(after_in_child=connection.close)  # or a worker would hide a kill
        jobs.run(*arguments)
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        # Python's own exit would take every imported module apart, which is slow.
        with suppress(BaseException):
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
            connection.sendall(bytes([status]))
        os._exit(status)


def _adopt(environment: dict[str, str]) -> None:
    """Take on the job's environment, and the settings that libraries read from it on import."""
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    tempfile.tempdir = None
    gc.enable()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False  # they clean up after the server's imports, which is slow
    if threads() > 1:
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads())
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads())


def _end_when_closed(descriptor: int) -> None:
    """Have the kernel end this process once the other end of a pipe or a socket is closed."""
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([descriptor], [], [], 0)[0]:
        os._exit(1)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])

"""Hashes of files' contents. A file is read again only if its size, times or inode changed."""

import hashlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from layerscope.errors import InputError
from layerscope.storage.files import digest, read_json, write_json

KNOWN_HASHES = Path(".snakemake/hashes")
"""One file for each folder. Inodes mean nothing elsewhere, so this is not part of the results."""
SMALL_FILE = 2**20
CLOCK_TICK = 2
"""Seconds. On some file systems a file can change within this time and keep its timestamps."""


def file_hashes(files: Iterable[str | Path]) -> list[str]:
    paths = [os.path.split(file) for file in files]
    names = defaultdict(list)
    for folder, name in paths:
        names[folder].append(name)
    found = {folder: _hashes_in(folder, names[folder]) for folder in names}
    return [found[folder][name] for folder, name in paths]


def _hashes_in(folder: str, names: list[str]) -> dict[str, str]:
    store = KNOWN_HASHES / f"{digest(os.path.normpath(folder))}.json"
    known, learnt, hashes = _read(store), {}, {}
    for name in names:
        file = Path(folder, name)
        try:
            stat = file.stat()
            signature = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
            *before, hashes[name] = known.get(name, [""])
            if before != signature:
                settled = time.time() - stat.st_ctime > CLOCK_TICK
                hashes[name] = _hash(file, stat.st_size)
                if settled or stat.st_size > SMALL_FILE:
                    learnt[name] = [*signature, hashes[name]]
        except OSError as error:
            raise unreadable(file, error) from None
    if learnt:
        with suppress(OSError):  # it only saves time, and other jobs may write it at this moment
            write_json(store, _read(store) | learnt)
    return hashes


def _read(store: Path) -> dict[str, list]:
    try:
        return dict(read_json(store))
    except OSError, ValueError:
        return {}


def _hash(file: Path, size: int) -> str:
    if size > 2e9:
        print(f"Reading {file} once, to notice later changes.", file=sys.stderr)
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]


def unreadable(file: Path, error: OSError) -> InputError:
    return InputError(f"{file}: {error.strerror}. Paths are relative to {Path.cwd()}.")


def files_of(path: str | Path) -> list[str]:
    """A file itself, or the files of a model's folder. Its subfolders are other checkpoints."""
    if not Path(path).is_dir():
        return [str(path)]
    unread = (".", "optimizer")  # Trainer's optimizer state is twice the size of the weights
    inside = sorted(Path(path).iterdir())
    return [str(file) for file in inside if file.is_file() and not file.name.startswith(unread)]

"""The one place that decides whether a result is current.

A result's key covers the settings in effect, the code, and the content of what it was made from.
Its receipt, in `.receipts/` beside it, holds that key and the hash of each file that was written.
The result is current if the key is the same today and those files are unchanged.
"""

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerscope.errors import InputError
from layerscope.storage.files import digest, read_json, write_json
from layerscope.storage.hashes import file_hashes

FOLDER = ".receipts"


@dataclass(frozen=True)
class Kept:
    """What a result stands for besides its own file."""

    files: Sequence[Path] = ()
    """Files that were written with it, such as the HDF5 files in an extraction's list."""
    consulted: Sequence[Path] = ()
    """Files outside the study that decided it. They count only on a machine that has them."""


def key_of(settings: Any, sources: Iterable[str | Path] = (), inputs: Iterable[str] = ()) -> str:
    """A hash of everything that a result is made from. If it changes, the result is out of date.

    `sources` are plain files. `inputs` are the results of earlier jobs, and a manifest among them
    also counts the files that it lists.
    """
    upstream = [_read(Path(name)) for name in inputs]
    made_from = [(receipt.get("key"), receipt.get("files")) for receipt in upstream]
    return digest(settings, file_hashes(sources), made_from)


def write_receipt(result: Path, key: str, kept: Kept | None = None) -> None:
    kept = kept or Kept()
    names = [os.path.relpath(file, result.parent) for file in (result, *kept.files)]
    files = dict(zip(names, file_hashes([result, *kept.files]), strict=True))
    consulted = dict(zip(map(str, kept.consulted), file_hashes(kept.consulted), strict=True))
    write_json(_path(result), {"key": key, "files": files, "consulted": consulted})


def is_current(result: Path, key: str) -> bool:
    receipt = _read(result)
    if receipt.get("key") != key:
        return False
    expected = {result.parent / name: value for name, value in receipt["files"].items()}
    expected |= {name: value for name, value in receipt["consulted"].items() if Path(name).exists()}
    try:
        return file_hashes(expected) == list(expected.values())
    except InputError:  # one of them is gone
        return False


def was_finished(result: Path) -> bool:
    return "key" in _read(result)


def withdraw(result: Path) -> None:
    """Before a result is made again, so that it is not taken for current if that fails."""
    if result.exists() or has_receipt(result):
        write_json(_path(result), {"outdated": True})


def forget(path: Path) -> None:
    """Have this result, or all that this folder holds, computed again."""
    _path(path).unlink(missing_ok=True)
    for folder in list(path.rglob(FOLDER)) if path.is_dir() else ():
        shutil.rmtree(folder)


def mark_outdated(result: Path, outdated: bool) -> None:
    """Leave word for `layerscope.load`, which has no config from which to compute a key."""
    receipt = _read(result)
    if result.exists() and receipt.get("outdated", False) != outdated:
        write_json(_path(result), receipt | {"outdated": outdated})


def is_marked_outdated(result: Path) -> bool:
    return bool(_read(result).get("outdated"))


def has_receipt(result: Path) -> bool:
    return _path(result).exists()


def _path(result: Path) -> Path:
    return result.parent / FOLDER / f"{result.name}.json"


def _read(result: Path) -> dict[str, Any]:
    try:
        return dict(read_json(_path(result)))
    except OSError, ValueError:
        return {}

"""Refusing work that cannot fit on the disk."""

import shutil
from pathlib import Path

from layerscope.errors import InputError


def readable(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def used(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("[!.]*") if file.is_file())


def require_space(path: Path, needed: float, what: str) -> None:
    free = shutil.disk_usage(
        next(folder for folder in path.resolve().parents if folder.exists())
    ).free
    if needed > free:
        raise InputError(
            f"{what} needs {readable(needed)} more, and the disk has {readable(free)} free. Free "
            "some space, or lower `samples`, or keep fewer `layers`, poolings or checkpoints."
        )

"""Digests of what the user brings, so that a change in it is noticed."""

import hashlib
import sys
from contextlib import suppress
from pathlib import Path

from layerscope.config.sections import CONCEPTS, Data, Model
from layerscope.data.folders import list_images
from layerscope.errors import InputError
from layerscope.files import digest, read_json, stamp, write_json


def contents(files: list[Path], memo: Path) -> list[str]:
    """A hash of each file. `memo` spares reading those whose size and time are as before."""
    known = {}
    with suppress(OSError, ValueError):
        known = read_json(memo)
    if len(files) - len(known) > 5000:
        print(f"Reading {len(files):,} files once, to notice later changes.", file=sys.stderr)
    now = {}
    for file in files:
        try:
            stat = file.stat()
            key = f"{file}|{stat.st_size}|{stat.st_mtime_ns}|{stat.st_ctime_ns}"
            now[key] = known.get(key) or hashlib.sha256(file.read_bytes()).hexdigest()[:16]
        except OSError as error:
            raise InputError(
                f"{file}: {error.strerror}. Paths are relative to {Path.cwd()}."
            ) from None
    if now != known:
        with suppress(OSError):  # only a cache, and cluster jobs may write it at the same moment
            write_json(memo, now)
    return list(now.values())


def data_digest(data: Data, memo: Path) -> str:
    """Of the data's settings and content, and not of where its files happen to be."""
    paths = {
        "texts": data.texts,
        "task": data.task != "modular" and data.task,
        "concepts": data.concepts not in CONCEPTS and data.concepts,
        "classes": data.classes,
    }
    files = {key: Path(path).expanduser() for key, path in paths.items() if isinstance(path, str)}
    formats = [path.suffix.lower() for path in files.values()]  # the suffix chooses the parser
    if data.images:
        root = Path(data.images).expanduser()
        files |= {f"images/{name}": root / name for name in list_images(root).names}
    settings = data.model_dump(
        exclude_defaults=True, exclude={"images", "root", *(paths.keys() & files.keys())}
    )
    hashes = contents(list(files.values()), memo) if files else []
    return digest(
        settings, formats, list(files), hashes, _folder_stamp(data.dataset, recursive=True)
    )


def model_digest(model: Model) -> str:
    """Of what decides the model's values and inputs, whichever checkpoint it loads."""
    elsewhere = {"checkpoints", "revisions", "device", "classes", "trust_code"}
    return digest(
        model.model_dump(exclude_defaults=True, exclude=elsewhere), _folder_stamp(model.hf)
    )


def _folder_stamp(name: str | None, recursive: bool = False) -> list[object]:
    folder = Path(name).expanduser() if name else None
    if not (folder and folder.is_dir()):
        return []
    inner = sorted(path for path in folder.rglob("*") if path.is_dir()) if recursive else []
    return [stamp(path) for path in (folder, *inner)]

"""The files that the user brings, so that a change in any of them is noticed."""

import glob
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from layerscope.data.folders import list_images
from layerscope.pipeline.config.schema import Run
from layerscope.settings.sections import CONCEPTS, Data, Model
from layerscope.storage.files import digest, read_text
from layerscope.storage.hashes import KNOWN_HASHES, file_hashes, files_of
from layerscope.storage.series import Checkpoint

FEWEST_TO_PROBE = 10


def data_digest(data: Data) -> str:
    """A hash of what the data holds, wherever its files are.

    It is part of the name of a folder of checkpoints. So the same images must give the same hash
    in every release, or an upgrade would train finished seeds again.
    """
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
    if len(files) > 5000 and not KNOWN_HASHES.exists():
        print(f"Reading {len(files):,} files once, to notice later changes.", file=sys.stderr)
    choice = {"builtin", "dataset", *paths.keys() - files.keys()}
    settings = data.model_dump(include=choice, exclude_none=True)
    dataset = file_hashes(_dataset_files(data.dataset))
    return digest(settings, formats, list(files), file_hashes(files.values()), dataset)


def _dataset_files(name: str | None) -> list[Path]:
    """Without the files that `datasets` itself adds to a folder when it is used."""
    files = sorted(Path(name).expanduser().rglob("[!.]*")) if name else []
    return [file for file in files if file.is_file() and not file.name.startswith("cache-")]


def may_have_labels(run: Run, last: Checkpoint) -> bool:
    """False only where a glance at the user's files shows that they have too few."""
    data = run.data
    if data and data.images:
        names = list_images(Path(data.images).expanduser()).names
        return min(run.samples, sum("/" in name for name in names)) >= FEWEST_TO_PROBE
    if data and data.texts:
        return (
            bool(data.label_column) or "label" in read_text(Path(data.texts).expanduser()).lower()
        )
    if not (data or run.labels) and zipfile.is_zipfile(str(last.path)):
        with zipfile.ZipFile(str(last.path)) as archive:
            names = archive.namelist()
        return any(name.startswith("label") or not name.endswith(".npy") for name in names)
    return True


def model_files(model: Model) -> list[str]:
    """The model's own folder, and any file that its arguments name, such as `checkpoint_path`."""
    folder = model.hf or re.sub(r"(?i)^local-dir:|.*", "", str(model.timm), count=1)
    named = [Path(text).expanduser() for text in texts_in(model.args) if names_a_file(text)]
    paths = [Path(name).expanduser() for name in (folder, model.tokenizer) if name]
    return [*(file for path in paths if path.is_dir() for file in files_of(path)), *map(str, named)]


def files_named(text: str) -> list[Path]:
    """The files that a text in the user's data function may stand for: a folder's, or a glob's."""
    # A placeholder, as in `clips/{}.wav`, stands for any name.
    pattern = os.path.expanduser(re.sub(r"\{[^{}]*\}", "*", text))  # noqa: PTH111
    is_path = re.search(r"[^\W_]", pattern) and not re.search(r"[\n\0]", pattern)
    if not is_path or (Path(pattern).is_absolute() and len(Path(pattern).parts) < 3):
        return []
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    files = (file for match in matches for file in (match, *match.glob("**/[!.]*")))
    return sorted(f for f in files if f.is_file() and not {"results", "__pycache__"} & {*f.parts})


def names_a_file(text: str) -> bool:
    try:
        return Path(text).expanduser().is_file()
    except OSError, RuntimeError:  # a text that cannot even be a path
        return False


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)

"""Which images a folder holds, and the split and class that each one's place implies."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from layerscope.errors import InputError

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
)
TRAIN = ("train", "training")
VALIDATION = ("val", "valid", "validation", "test", "testing")


@dataclass(frozen=True)
class Listing:
    names: list[str]
    """Paths below the folder, sorted."""
    ignored: int


def list_images(root: Path) -> Listing:
    if not root.is_dir():
        raise InputError(
            f"data.images: {root} is not a folder. Paths are relative to {Path.cwd()}."
        )
    names, ignored = [], 0
    for folder, inner, files in os.walk(root, followlinks=True):
        kept = [name for name in inner if not name.startswith((".", "__MACOSX", "@eaDir"))]
        images = [name for name in files if name.lower().endswith(SUFFIXES) and name[0] != "."]
        ignored += len(inner) - len(kept) + len(files) - len(images)
        inner[:] = kept
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        names += [prefix + name for name in images]
    if not names:
        raise InputError(f"data.images: {root} holds no images ({', '.join(SUFFIXES)}).")
    return Listing(sorted(names), ignored)


def splits(root: Path, names: list[str]) -> tuple[dict[str, str | None], dict[str, str | None]]:
    """The class of each training image and of each validation image. Either may be empty."""
    tops = _top_folders(names)
    found = [next((tops[n] for n in known if n in tops), None) for known in (TRAIN, VALIDATION)]
    # A lone folder called `train` or `test` among others is a class, as in a set of vehicles.
    if not all(found) and not (tops and tops.keys() <= {*TRAIN, *VALIDATION}):
        return _classes(root, names, ""), {}
    train, validation = (_classes(root, names, f"{top}/") if top else {} for top in found)
    first, second = ({label for label in split.values() if label} for split in (train, validation))
    if first and second and not first & second:
        raise InputError(
            f"{root / str(found[1])} has none of the classes in {found[0]}, but {min(second)!r}. "
            "Sort its images into class folders of the same names, or name one of the two folders."
        )
    return train, validation


def _top_folders(names: list[str]) -> dict[str, str]:
    """By what each means: `seg_train` is a split if it holds folders, and `test_tube` a class."""
    tops = {}
    for top, nested in {
        name.split("/")[0]: name.count("/") > 1 for name in names if "/" in name
    }.items():
        words = [word for word in re.findall("[a-z]+", top.lower()) if word in TRAIN + VALIDATION]
        tops[top.lower()] = top
        if nested and words and top.lower() != words[0]:
            tops.setdefault(words[0], tops.pop(top.lower()))
    return tops


def _classes(root: Path, names: list[str], prefix: str) -> dict[str, str | None]:
    inside = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    classes = {name: rest.split("/")[0] if "/" in rest else None for name, rest in inside.items()}
    loose = [name for name, label in classes.items() if label is None]
    if 0 < len(loose) < len(classes):
        raise InputError(
            f"{root / loose[0]} lies beside class folders, so its class is unknown. "
            "Move it into one, or out of the data."
        )
    return classes

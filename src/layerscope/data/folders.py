"""Which images a folder holds, and the split and class that each one's place implies."""

import os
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
    tops = {name.split("/")[0].lower(): name.split("/")[0] for name in names if "/" in name}
    train, validation = (
        next((tops[n] for n in known if n in tops), None) for known in (TRAIN, VALIDATION)
    )
    # A lone folder called `train` or `test` among others is a class, as in a set of vehicles.
    if not (train and validation) and not (tops and tops.keys() <= {*TRAIN, *VALIDATION}):
        return _classes(root, names, ""), {}
    return (
        _classes(root, names, f"{train}/") if train else {},
        _classes(root, names, f"{validation}/") if validation else {},
    )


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

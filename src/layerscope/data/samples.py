"""Samples as a model takes them, decoded or tokenised once for all checkpoints."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from layerscope.errors import InputError
from layerscope.identity import Identity
from layerscope.settings.resources import threads
from layerscope.storage.files import atomic, read_json, write_json

PER_SAMPLE = "ids", "tokens", "hashes", "source_rows"


@dataclass(frozen=True)
class Samples:
    ids: list[str]
    labels: list[str] | None
    pixels: np.ndarray | None = None
    """N x C x H x W bytes, mapped from disk. Without a `mean` in `facts`, the model's own input."""
    tokens: list[list[int]] = field(default_factory=list)
    """Token sequences: one per sample, unless there are `marks`."""
    marks: list[list[int]] = field(default_factory=list)
    """(sequence, position, sample): a sample is the mean of the tokens marked for it."""
    hashes: list[int] = field(default_factory=list)
    """Of each input as the data has it, so the same for every model."""
    source_rows: list[int] = field(default_factory=list)
    controls: dict[str, "Samples"] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    """What else the model or a metric must know, such as `mean`, `std` and `classes`."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def identity(self) -> Identity:
        rows, size = self.source_rows or None, self.facts.get("total")
        return Identity(len(self), self.ids, self.hashes or None, self.labels, rows, size)

    def __getitem__(self, part: slice) -> "Samples":
        pixels = None if self.pixels is None else self.pixels[part]
        labels = self.labels and self.labels[part]
        lists = {name: getattr(self, name)[part] for name in PER_SAMPLE}
        return replace(self, labels=labels, pixels=pixels, **lists)

    def cut(self, length: int) -> "Samples":
        return replace(self, tokens=[sequence[:length] for sequence in self.tokens])


def save_samples(path: Path, samples: Samples) -> None:
    """Write all but the pixels, which `save_pixels` has put beside this path."""
    write_json(path, asdict(replace(samples, pixels=None)))


def sample_files(path: Path, samples: Samples) -> list[Path]:
    return [path, path.with_suffix(".npy")] if samples.ids and not samples.tokens else [path]


def load_samples(path: Path) -> Samples:
    stored = read_json(path)
    stored["controls"] = {name: Samples(**control) for name, control in stored["controls"].items()}
    if not stored["tokens"] and stored["ids"]:
        stored["pixels"] = np.load(path.with_suffix(".npy"), mmap_mode="r")
    return Samples(**stored)


def save_pixels(path: Path, items: Sequence[Any], decode: Callable[[Any], np.ndarray]) -> None:
    """Decode on the job's threads and write in order, with memory for a few images only."""
    header: dict[str, Any] = {
        "descr": "|u1",
        "fortran_order": False,
        "shape": (len(items), *decode(items[0]).shape),
    }
    bar = tqdm(total=len(items), desc="decoding images", unit="image", delay=3, mininterval=1)
    with (
        atomic(path.with_suffix(".npy")) as scratch,
        scratch.open("wb") as file,
        ThreadPoolExecutor(threads()) as pool,
        bar,
    ):
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(items), 256):
            for i, pixels in enumerate(pool.map(decode, items[start : start + 256]), start):
                if pixels.shape != header["shape"][1:]:
                    raise InputError(
                        f"the model's image processor gives {items[i].id} and {items[0].id} "
                        "different shapes, and all must have one. Crop or pad the images to one "
                        "aspect ratio."
                    )
                file.write(pixels.tobytes())
                bar.update()

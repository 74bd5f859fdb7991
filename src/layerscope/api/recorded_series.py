"""A Recorder's folder: one training on one set of samples, from which nothing is ever lost."""

import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerscope.errors import InputError
from layerscope.identity import Identity, Mismatch, match
from layerscope.storage.activations import open_activations
from layerscope.storage.series import Checkpoint

SKETCH_SIZE = 1024
RELATED = 0.2
"""Sketches of unrelated weights correlate by 0 +- 0.03, and those of one training by far more."""


def weight_sketch(parameters: Mapping[str, torch.Tensor]) -> list[float]:
    """Some entries of each weight matrix, on one scale. They show if two models are related."""
    matrices = [tensor.detach() for tensor in parameters.values() if tensor.ndim > 1]
    matrices = [matrix for matrix in matrices if not matrix.is_meta]  # unless they are offloaded
    parts = []
    for matrix in matrices:
        step = max(matrix.numel() * len(matrices) // SKETCH_SIZE, 1) | 1
        values = matrix.flatten()[::step].float().cpu().numpy()
        parts += ((values - values.mean()) / (values.std() or 1)).round(2).tolist()
    return [round(value, 2) for value in parts]


@dataclass
class RecordedSeries:
    folder: Path
    written: list[int] = field(default_factory=list)
    """The numbers that this Recorder has written, in the order in which it did."""

    def make_room(self, now: Checkpoint, samples: Identity, provenance: dict[str, Any]) -> None:
        """Before `now` is written: move what belongs to another training into a subfolder."""
        assert now.number is not None
        files = self.files(str(now.unit))
        earlier = {number: path for number, path in files.items() if number < now.number}
        # Records of another schedule, which this Recorder has passed without making them.
        begun = self.written[0] if self.written else now.number
        skipped = {n: path for n, path in earlier.items() if n > begun and n not in self.written}
        if skipped or self._goes_back(now.number, files, samples, provenance):
            kept = [path for number, path in earlier.items() if number not in skipped]
            if kept and not (skipped or _related(_provenance(kept[-1]), provenance)):
                kept = []
            if kept:
                _require_same_samples(kept[-1], samples)
            self._set_aside([path for path in files.values() if path not in kept], kept)
            self.written = [number for number in self.written if files.get(number) in kept]
        elif earlier and not self.written:
            _require_same_samples(earlier[max(earlier)], samples)
        self.written.append(now.number)

    def files(self, unit: str) -> dict[int, Path]:
        numbered = (
            (path.stem.rpartition("_")[2], path) for path in self.folder.glob(f"{unit}_*.h5")
        )
        return dict(sorted((int(number), path) for number, path in numbered if number.isdecimal()))

    def _goes_back(
        self, number: int, files: dict[int, Path], samples: Identity, provenance: dict[str, Any]
    ) -> bool:
        """Whether training is back at a point that the folder has passed, and goes another way."""
        if number not in files:
            return any(each > number and each not in self.written for each in files)
        if self.written[-1:] == [number] and number == max(files):  # it records the newest anew
            return False
        stored = _provenance(files[number])
        same = all(
            stored.get(key) == provenance[key] for key in ("weights_sha256", "layers", "poolings")
        )
        return not (same and _has_samples(files[number], samples))

    def _set_aside(self, moved: list[Path], shared: list[Path]) -> None:
        """The files that both trainings share are copied, so that each folder is a whole series."""
        aside = next(path for i in count(1) if not (path := self.folder / f"earlier_{i}").exists())
        aside.mkdir()
        for path in shared:
            shutil.copy2(path, aside)
        for path in moved:
            path.rename(aside / path.name)
        warnings.warn(
            f"{self.folder} held {len(moved)} record(s) of an earlier training. They are "
            f"now in {aside}.",
            stacklevel=5,
        )


def _provenance(path: Path) -> dict[str, Any]:
    with open_activations(path) as stored:
        return stored.provenance


def _related(first: dict[str, Any], second: dict[str, Any]) -> bool:
    a, b = first.get("weight_sketch"), second["weight_sketch"]
    if not a or len(a) < 100:  # too little is known to tell
        return True
    return len(a) == len(b) and float(np.mean(np.multiply(a, b))) > RELATED


def _has_samples(path: Path, samples: Identity) -> bool:
    with open_activations(path) as file:
        stored = file.identity
    try:
        pairing = match(stored, samples, "")
    except Mismatch:
        return False
    # Release 0.1.0 kept no hashes, so its labels are all that can vouch for its samples.
    return pairing.paired_by == "input" or (stored.hashes is None and stored.labels is not None)


def _require_same_samples(path: Path, samples: Identity) -> None:
    if not _has_samples(path, samples):
        raise InputError(
            f"{path} was recorded on other samples than this Recorder has, or on the same ones "
            "prepared in another way. Give it the same data and `samples`, or a new folder."
        )

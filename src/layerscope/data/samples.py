"""Samples as a model takes them, decoded or tokenised once for all checkpoints."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from layerscope.identity import Identity

PER_SAMPLE = (
    "ids",
    "labels",
    "targets",
    "tokens",
    "decoder_tokens",
    "inputs",
    "hashes",
    "source_rows",
)
type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Samples:
    """The samples are in one of `pixels`, `tokens` and `inputs`."""

    ids: list[str]
    labels: list[str] | None
    pixels: np.ndarray | None = None
    """N x C x H x W bytes, mapped from disk. Without a `mean` in `facts`, the model's own input."""
    tokens: list[list[int]] = field(default_factory=list)
    """Token sequences: one per sample, unless there are `marks`."""
    decoder_tokens: list[list[int]] = field(default_factory=list)
    """For an encoder-decoder: what its decoder reads, for each sample."""
    targets: list[list[int]] = field(default_factory=list)
    """The label of each real token's output, if the data has any. A negative one is left out."""
    inputs: list[Arrays] = field(default_factory=list)
    """For any other data: the model's arguments for each sample, as a batch of one."""
    marks: list[list[int]] = field(default_factory=list)
    """(sequence, position, sample): a sample is the mean of the tokens marked for it."""
    hashes: list[int] = field(default_factory=list)
    """Of each input as the data has it, so the same for every model."""
    source_rows: list[int] = field(default_factory=list)
    controls: dict[str, Samples] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    """What else the model or a metric must know, such as `mean`, `std` and `classes`."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def identity(self) -> Identity:
        rows, size = self.source_rows or None, self.facts.get("total")
        return Identity(len(self), self.ids, self.hashes or None, self.labels, rows, size)

    def __getitem__(self, part: slice | list[int]) -> Samples:
        """Some of the samples. A slice copies no pixels."""
        lists = {name: getattr(self, name) for name in PER_SAMPLE}
        taken: dict[str, Any] = {
            name: each and (each[part] if isinstance(part, slice) else [each[row] for row in part])
            for name, each in lists.items()
        }
        return replace(self, pixels=None if self.pixels is None else self.pixels[part], **taken)

    def cut(self, length: int) -> Samples:
        """With each text cut to this many tokens."""
        names = ("tokens", "decoder_tokens", "targets") if self.tokens else ()
        cut: dict[str, Any] = {name: [x[:length] for x in getattr(self, name)] for name in names}
        return replace(self, **cut)

    @property
    def have_one_shape(self) -> bool:
        return self.pixels is not None or len(self._by_shape) == 1

    @property
    def longest_input(self) -> int:
        """The most positions in any of `inputs`, if they are sequences."""
        return max(
            (x.shape[1] for each in self.inputs for x in each.values() if x.ndim > 1), default=1
        )

    @cached_property
    def _by_shape(self) -> list[list[int]]:
        rows = defaultdict(list)
        for row, arrays in enumerate(self.inputs):
            rows[tuple((name, x.shape) for name, x in arrays.items())].append(row)
        return list(rows.values())

    def alike(self, size: int) -> Iterator[tuple[np.ndarray, Arrays]]:
        """Up to `size` samples of one shape at a time: their rows, and a copy of their arrays."""
        if self.pixels is not None:
            for start in range(0, len(self), size):
                pixels = np.array(self.pixels[start : start + size])
                yield np.arange(start, start + len(pixels)), {"": pixels}
        for group in self._by_shape:
            for rows in (group[start : start + size] for start in range(0, len(group), size)):
                # An array that is not one per sample, such as a causal mask, comes from the first.
                arrays = {
                    name: np.concatenate([self.inputs[row][name] for row in rows])
                    if first.shape[:1] == (1,)
                    else np.array(first)
                    for name, first in self.inputs[rows[0]].items()
                }
                yield np.array(rows), arrays

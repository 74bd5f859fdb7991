"""Batches of samples on a model's device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from layerscope.data.samples import Samples
from layerscope.models.preprocess import normalised

CPU_TOKENS = 2048
"""Tokens per batch. More than this no longer fits a CPU's caches, and runs slower."""
GPU_TOKENS = 16384


@dataclass(frozen=True)
class Batch:
    inputs: torch.Tensor | dict[str, Any]
    index: np.ndarray
    """Which samples these are; with `marks`, the sample of each mark."""
    marks: tuple[torch.Tensor, torch.Tensor] | None = None
    """Rows and positions of marked tokens."""

    @property
    def mask(self) -> torch.Tensor | None:
        """For text: which tokens are real."""
        if isinstance(self.inputs, dict) and "input_ids" in self.inputs:
            return self.inputs.get(
                "attention_mask", torch.ones_like(self.inputs["input_ids"])
            ).bool()
        return None

    @property
    def size(self) -> int:
        tensors = self.inputs.values() if isinstance(self.inputs, dict) else [self.inputs]
        return len(next(iter(tensors)))

    def one(self) -> "Batch":
        inputs = self.inputs
        return Batch(
            {k: v[:1] for k, v in inputs.items()} if isinstance(inputs, dict) else inputs[:1],
            self.index[:1],
        )


def batches(
    samples: Samples,
    like: torch.Tensor,
    size: int | None = None,
    tokens_per_image: int = 197,
    budget: int | None = None,
) -> Iterator[Batch]:
    """In batches of `size`, or of as many tokens as suit the device of the parameter `like`.

    `budget` lowers that number of tokens.
    """
    usual = GPU_TOKENS if like.is_cuda else CPU_TOKENS
    budget = min(budget or usual, usual)
    if samples.pixels is None:
        yield from _text_batches(samples, like.device, size, budget)
        return
    size = size or max(budget // tokens_per_image, 4)
    scales = [
        torch.tensor(samples.facts[key], device=like.device)
        for key in ("mean", "std")
        if key in samples.facts
    ]
    for start in range(0, len(samples), size):
        pixels = torch.from_numpy(np.array(samples.pixels[start : start + size])).to(like.device)
        pixels = normalised(pixels, *scales) if scales else pixels
        inputs = pixels.to(like.dtype) if pixels.is_floating_point() else pixels
        yield Batch(inputs, np.arange(start, start + len(pixels)))


def _text_batches(
    samples: Samples, device: torch.device, size: int | None, budget: int
) -> Iterator[Batch]:
    """Longest first, so that little is padded; and padded on the right, so positions hold."""
    order = np.argsort([-len(sequence) for sequence in samples.tokens], kind="stable")
    marks = np.array(samples.marks).reshape(-1, 3)
    while len(order):
        longest = len(samples.tokens[order[0]])
        alike = sum(
            len(samples.tokens[i]) >= 0.85 * longest - 2 for i in order[: max(budget // longest, 1)]
        )
        rows, order = np.split(order, [size or alike])
        sequences = [torch.tensor(samples.tokens[i]) for i in rows]
        ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        mask = (
            torch.arange(longest) < torch.tensor([len(sequence) for sequence in sequences])[:, None]
        )
        inputs = {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}
        if not len(marks):
            yield Batch(inputs, rows)
            continue
        which, row = np.nonzero(marks[:, :1] == rows)
        yield Batch(
            inputs,
            marks[which, 2],
            (torch.tensor(row, device=device), torch.tensor(marks[which, 1], device=device)),
        )

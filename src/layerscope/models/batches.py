"""Batches of samples on a model's device."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from layerscope.data.samples import Samples
from layerscope.models import padding
from layerscope.models.padding import ENCODER, Inputs, Mask
from layerscope.models.preprocess import normalised

CPU_TOKENS = 2048
"""Tokens per batch. More than this no longer fits a CPU's caches, and runs slower."""
GPU_TOKENS = 16384
PASS_OVERHEAD = 1 / 32
"""However few its tokens, a pass costs about this share of one on a full batch."""


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    index: np.ndarray
    """Which samples these are; with `marks`, the sample of each mark."""
    marks: tuple[torch.Tensor, torch.Tensor] | None = None
    """Rows and positions of marked tokens."""

    @classmethod
    def of(cls, inputs: Inputs) -> Batch:
        """With its samples numbered from 0."""
        return cls(inputs, np.arange(cls(inputs, np.arange(0)).size))

    @cached_property
    def main_name(self) -> str:
        name = padding.main_input(self.inputs)
        return next(iter(self.inputs)) if name is None else name

    @property
    def main(self) -> torch.Tensor:
        """The samples themselves: token ids, pixels, audio or features."""
        return self.inputs[self.main_name]

    def main_of(self, half: str) -> torch.Tensor:
        return self.inputs[padding.main_input(self.inputs, half) or self.main_name]

    @property
    def size(self) -> int:
        return len(self.main)

    @property
    def is_text(self) -> bool:
        return padding.holds_tokens(self.main) or self.main_name == "inputs_embeds"

    @cached_property
    def masks(self) -> dict[str, Mask]:
        return padding.find_masks(self.inputs)

    @property
    def mask(self) -> torch.Tensor:
        """Which tokens of a batch of texts are real."""
        return self.masks[ENCODER].real

    @cached_property
    def extents(self) -> list[dict[str, tuple[int, ...]]]:
        """The size of each sample without its padding, by half."""
        sizes = {half: mask.extents for half, mask in self.masks.items()}
        return [{half: each[row] for half, each in sizes.items()} for row in range(self.size)]

    def with_inputs(self, changed: Inputs) -> Batch:
        return replace(self, inputs=self.inputs | changed)

    def take(self, rows: Sequence[int]) -> Batch:
        """A copy of these samples. A tensor that all samples share stays as it is."""
        rows = list(rows)
        inputs = {
            name: tensor[rows] if tensor.shape[:1] == (self.size,) else tensor
            for name, tensor in self.inputs.items()
        }
        if self.marks is None:
            return Batch(inputs, self.index[rows])
        kept, places = (self.marks[0][:, None] == self.marks[0].new_tensor(rows)).nonzero().T
        return Batch(inputs, self.index[kept.tolist()], (places, self.marks[1][kept]))

    def padded_on_the_right(self) -> Batch:
        moved = padding.padded_on_the_right(self.inputs, self.masks)
        return self.with_inputs(moved) if moved else self

    def cut(self, extents: Mapping[str, tuple[int, ...]]) -> Batch:
        return self.with_inputs(padding.cut(self.inputs, self.masks, extents))

    def without_padding(self, halves: Sequence[str], alone: bool = False) -> Iterator[Batch]:
        """Smaller batches of samples with equal sizes, in which these halves have no padding."""
        sizes = [{h: each[h] for h in halves if h in each} for each in self.extents]
        alike = defaultdict(list)
        for row, size in enumerate(sizes):
            alike[row if alone else str(size)].append(row)
        for rows in alike.values():
            yield self.take(rows).cut(sizes[rows[0]])


def placed(inputs: Inputs, like: torch.Tensor) -> Inputs:
    """The inputs on the device of `like`, and in its precision unless they are integers."""
    return {
        name: tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
        for name, tensor in inputs.items()
    }


def batches(
    samples: Samples,
    like: torch.Tensor,
    size: int | None = None,
    tokens_per_sample: int = 197,
    budget: int | None = None,
) -> Iterator[Batch]:
    """In batches of `size`, or of as many tokens as suit the device of `like`.

    `budget` is the most tokens in a batch, whatever its `size`.
    """
    usual = min(_tokens_per_batch(like.device), budget or GPU_TOKENS)
    if samples.tokens:
        yield from _text_batches(samples, like.device, size, usual, bool(budget))
        return
    fitting = max(usual // tokens_per_sample, 1 if budget else 4)
    size = min(size or fitting, fitting) if budget else size or fitting
    scales = [
        torch.tensor(samples.facts[key], device=like.device)
        for key in ("mean", "std")
        if key in samples.facts
    ]
    for rows, arrays in samples.alike(size):
        inputs = {name: torch.from_numpy(values) for name, values in arrays.items()}
        if scales:
            inputs = {"": normalised(inputs[""].to(like.device), *scales)}
        yield Batch(placed(inputs, like), rows)


def _text_batches(
    samples: Samples, device: torch.device, size: int | None, budget: int, is_firm: bool
) -> Iterator[Batch]:
    """Longest first, so that little is padded; and padded on the right, so positions hold."""
    order = np.argsort([-len(sequence) for sequence in samples.tokens], kind="stable")
    marks = np.array(samples.marks).reshape(-1, 3)
    while len(order):
        fitting = order[: max(budget // len(samples.tokens[order[0]]), 1)]
        alike = _texts_in_next_batch([len(samples.tokens[i]) for i in fitting], device)
        rows, order = np.split(order, [min(size or alike, alike) if is_firm else size or alike])
        inputs = {}
        for half, every in (("", samples.tokens), ("decoder_", samples.decoder_tokens)):
            if sequences := [torch.tensor(every[i]) for i in rows if every]:
                ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
                mask = torch.arange(ids.shape[1]) < torch.tensor([[len(x)] for x in sequences])
                inputs[f"{half}input_ids"] = ids.to(device)
                inputs[f"{half}attention_mask"] = mask.long().to(device)
        if not len(marks):
            yield Batch(inputs, rows)
            continue
        which, row = np.nonzero(marks[:, :1] == rows)
        yield Batch(
            inputs,
            marks[which, 2],
            (torch.tensor(row, device=device), torch.tensor(marks[which, 1], device=device)),
        )


def _texts_in_next_batch(lengths: Sequence[int], device: torch.device) -> int:
    """How many of these falling lengths to pad to the first, before another pass is cheaper."""
    gaps, count = lengths[0] - np.array(lengths), len(lengths)
    overhead = PASS_OVERHEAD * _tokens_per_batch(device)
    while (saved := gaps[:count] * np.arange(count, 0, -1)).max() > overhead:
        count = int(saved.argmax())
    return count


def _tokens_per_batch(device: torch.device) -> int:
    return GPU_TOKENS if device.type == "cuda" else CPU_TOKENS

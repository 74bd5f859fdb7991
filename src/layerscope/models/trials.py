"""A few small inputs, made from one of the user's samples, and what the model does with them.

    alone     the sample, without its padding and cut to a few tokens if it is a text
    together  a batch of the sample and changed copies of it
    smaller   a shorter or smaller copy

Shapes that differ between these show a value's batch axis and its feature axis.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import nn

from layerscope.models.batches import Batch
from layerscope.models.calling import Tap, with_hooks
from layerscope.models.network import Layout
from layerscope.models.padding import DECODER, ENCODER, holds_tokens, main_input
from layerscope.models.split_streams import only_the_sum_counts
from layerscope.models.trace import Trace, restored

FEW_TOKENS = 11
STRUCTURE = "mask|position|type|grid|size|shape|box|target"
"""Inputs with such names say how the content is laid out, and are not varied."""
ALL_CHANGED, ONE_CHANGED, SAME = 0, 1, -1
"""The rows of `together`. Only a text has the second, in which the middle token differs."""


class Trials:
    def __init__(
        self,
        body: nn.Module,
        example: Batch,
        watched: Collection[nn.Module],
        blocks: Collection[nn.Module],
    ) -> None:
        """`blocks` are the model's candidate blocks, all of which must be among the `watched`."""
        self.body, self.example, self._watched = body, example, watched
        self.unhooked: list[nn.Module] = []
        self.split: list[nn.Module] = []
        self.alone = self._first_that_runs()
        ran = {module for module, _ in self.alone.calls}
        self.unhooked = [
            module
            for module in watched
            if module not in ran
            and type(module).forward is not nn.Module.forward
            and not ran.isdisjoint(module.children())
        ]
        if self.unhooked:
            self.alone = self.trace(self.alone.batch)
        if paired := [block for block in blocks if block in self.alone.paired]:
            with restored(body), with_hooks(self.unhooked):
                self.split = paired if only_the_sum_counts(body, paired, self.alone.batch) else []
        if self.split:
            self.alone = self.trace(self.alone.batch)
        self.sample = self.alone.batch
        self._layouts: dict[Tap, Layout | None] = {}

    def trace(self, batch: Batch) -> Trace:
        return Trace(self.body, batch, self._watched, self.unhooked, self.split)

    def attempt(self, batch: Batch) -> Trace | None:
        """Models reject an input of the wrong size with errors of every kind."""
        with suppress(Exception):
            return self.trace(batch)
        return None

    def _first_that_runs(self) -> Trace:
        """If the model fails even on the sample as it came, its own error is raised."""
        example, real = self.example, self.example.extents[0]
        is_text = {ENCODER: example.is_text, DECODER: True}
        few = {h: (min(size[0], FEW_TOKENS),) if is_text[h] else size for h, size in real.items()}
        whole = {half: tuple(mask.real.shape[1:]) for half, mask in example.masks.items()}
        for extents in [few] * (few != real) + [real] * (real != whole):
            if trace := self.attempt(example.cut(extents)):
                return trace
        return self.trace(example)

    @property
    def middle(self) -> int:
        """The position of the token that is changed on its own."""
        return self.sample.extents[0].get(ENCODER, self.sample.main.shape[1:])[0] // 2

    @cached_property
    def variations(self) -> Batch:
        batch = self.sample.take([0] * (3 if self.sample.is_text else 2))
        has_floats = any(tensor.is_floating_point() for tensor in batch.inputs.values())
        mains = main_input(batch.inputs, DECODER), batch.main_name
        for name, tensor in batch.inputs.items():
            is_content = tensor.ndim > 1 and len(self.sample.inputs[name]) == 1
            if name not in mains and (not is_content or re.search(STRUCTURE, name)):
                continue
            changed = _changed(tensor[:1], keep_runs=has_floats)[0]
            tensor[ALL_CHANGED] = changed
            if batch.is_text and name == batch.main_name:
                tensor[ONE_CHANGED, self.middle] = changed[self.middle]
        return batch

    @cached_property
    def together(self) -> Trace | None:
        """`None` if the model takes only one sample at a time."""
        return self.attempt(self.variations)

    @cached_property
    def singly(self) -> list[Trace]:
        return [self.trace(self.variations.take([row])) for row in range(self.variations.size)]

    @cached_property
    def smaller(self) -> Trace | None:
        """`None` if the model takes inputs of only one size."""
        return next(filter(None, map(self.attempt, _smaller(self.sample))), None)

    def tokens(self, tap: Tap, traces: Sequence[Trace] = ()) -> torch.Tensor | None:
        """A value as samples x tokens x width, if it was kept. By default, of the variations."""
        traces = traces or ([self.together] if self.together else self.singly)
        layout = self.layout(tap)
        if layout is None or any(tap not in trace.values for trace in traces):
            return None
        return torch.cat([layout.as_tokens(t.values[tap], t.batch.size) for t in traces]).float()

    def layout(self, tap: Tap) -> Layout | None:
        """`None` if the value does not have one entry for each sample."""
        if tap not in self._layouts:
            axis = self._batch_axis(tap)
            found = None if axis is None else Layout(axis, self._feature_axes(tap, axis))
            self._layouts[tap] = found
        return self._layouts[tap]

    def _batch_axis(self, tap: Tap) -> int | None:
        """The only axis that grows with the batch. Its positions may be folded into it."""
        one = self.alone.shapes.get(tap)
        if one is None or 0 in one:
            return None
        if not self.together:
            return one.index(1) if 1 in one else None
        many, size = self.together.shapes.get(tap), self.variations.size
        grown = (i for i in range(len(one)) if many == (*one[:i], one[i] * size, *one[i + 1 :]))
        return next(grown, None)

    def _feature_axes(self, tap: Tap, batch_axis: int) -> tuple[int, ...]:
        shape = self.alone.shapes[tap]
        axes = [axis for axis in range(len(shape)) if axis != batch_axis]
        if len(axes) < 2:
            return tuple(axes)
        other = self.smaller.shapes.get(tap, ()) if self.smaller else ()
        constant = [
            axis for axis in axes if len(other) == len(shape) and other[axis] == shape[axis]
        ]
        if self.sample.is_text and len(constant) == len(axes) - 1:
            return tuple(constant)  # a token may have several streams, which count as one vector
        if len(constant) == 1:
            return tuple(constant)
        # The input's size does not tell. The sides of a square grid then match each other, and
        # the features match a weight.
        sizes = [shape[axis] for axis in axes]
        weights = {size for each in tap.module.parameters() for size in each.shape[:2]}
        axes = constant or axes
        axes = [axis for axis in axes if sizes.count(shape[axis]) == 1] or axes
        if (computed := self._last_computed_axis(tap)) in axes and computed is not None:
            return (computed,)
        axes = [axis for axis in axes if shape[axis] in weights] or axes
        stated = getattr(tap.module, "output_fmt", None) or getattr(self.body, "output_fmt", "")
        channels_last = "NHWC" in str(stated) and not isinstance(tap.module, nn.Conv2d)
        return (axes[-1] if len(shape) == 3 or channels_last else axes[0],)

    def _last_computed_axis(self, tap: Tap) -> int | None:
        """Where the last convolution or linear layer put its features, if they are still there."""
        shapes = self.alone.shapes
        for earlier in reversed(list(shapes)[: self.alone.moments[tap] + 1]):
            module, shape = earlier.module, shapes[earlier]
            if not earlier.is_input and isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
                axis = len(shape) - 1 if isinstance(module, nn.Linear) else 1
                in_place = len(shape) == len(shapes[tap]) and shape[axis] == shapes[tap][axis]
                return axis if in_place else None
        return None


def _changed(values: torch.Tensor, keep_runs: bool) -> torch.Tensor:
    """Other values that the model accepts. With `keep_runs`, repeated token ids stay, because
    beside an image they mark where its patches go."""
    if values.is_floating_point():
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
        noise = noise.sign() * (0.5 + noise.abs() / 2)  # of either sign, as a model may clip it
        return values + noise.to(values) * (values.abs().max() / 2 + 1e-3)
    other = torch.where(values > 0, values - 1, 1).to(values.dtype)
    if keep_runs and holds_tokens(values):
        return other.where((values != values.roll(1, 1)) & (values != values.roll(-1, 1)), values)
    return other


def _smaller(sample: Batch) -> Iterator[Batch]:
    """Smaller copies of a sample. Without a mask, each axis that may be its length is tried."""
    extents = {
        half: tuple(math.ceil(size * 0.6) if size > 2 else 1 for size in sizes)
        for half, sizes in sample.extents[0].items()
    }
    if ENCODER in extents:
        yield from [sample.cut(extents)] * (extents[ENCODER] != sample.extents[0][ENCODER])
        return
    sample, main = sample.cut(extents), sample.main
    for axes in [(-2, -1)] if main.ndim > 3 else [(axis,) for axis in range(1, main.ndim)]:
        part = main
        for axis in axes:
            part = part.narrow(axis, 0, math.ceil(main.shape[axis] / 2))
        yield sample.with_inputs({sample.main_name: part.contiguous()})

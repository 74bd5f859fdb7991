"""A record of one forward pass: the shape of each module's input and output, and some values."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from layerscope.models.batches import Batch
from layerscope.models.calling import Tap, hook, run, with_hooks
from layerscope.models.split_streams import is_pair, joined


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Undo what a pass assigns to the modules. Swin, for one, stops shifting its windows for good
    once it has seen a small image."""
    tables = [
        table
        for module in model.modules()
        for table in (vars(module), module._modules, module._buffers, module._parameters)
    ]
    before: list[dict[str, Any]] = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)


class Trace:
    """Values are kept for the `watched` modules, and wherever a shape first appears."""

    def __init__(
        self,
        body: nn.Module,
        batch: Batch,
        watched: Collection[nn.Module],
        unhooked: Iterable[nn.Module] = (),
        split: Collection[nn.Module] = (),
    ) -> None:
        self.batch, self._watched = batch, watched
        self.shapes: dict[Tap, torch.Size] = {}
        """In the order of the pass."""
        self.values: dict[Tap, torch.Tensor] = {}
        self.calls = Counter[tuple[nn.Module, bool]]()
        self._seen: set[torch.Size] = set()
        self.paired: set[nn.Module] = set()
        """The watched modules that returned two tensors of one shape."""
        with restored(body), with_hooks(unhooked), joined(split), ExitStack() as stack:
            for module in watched:
                stack.enter_context(module.register_forward_hook(self._note_pair))
            for module in body.modules():
                for is_input in (True, False):
                    note = partial(self._note, module, is_input)
                    stack.enter_context(hook(module, is_input, note))
            self.output = run(body, batch.take(range(batch.size)))  # a model may change its input
        self.moments = {tap: moment for moment, tap in enumerate(self.shapes)}

    def _note(self, module: nn.Module, is_input: bool, value: Any) -> None:
        if value is None:
            return
        tap = Tap(module, is_input, self.calls[module, is_input])
        self.calls[module, is_input] += 1
        self.shapes[tap] = value.shape
        if value.is_floating_point() and (module in self._watched or value.shape not in self._seen):
            self.values[tap] = value.to("cpu", copy=True)  # a large model may fill its GPU
            self._seen.add(value.shape)

    def _note_pair(self, module: nn.Module, _: Any, output: Any) -> None:
        if is_pair(output):
            self.paired.add(module)

    def outputs(self, module: nn.Module) -> list[Tap]:
        """One for each time that the module ran."""
        return [Tap(module, False, call) for call in range(self.calls[module, False])]

    def after(self, tap: Tap) -> list[Tap]:
        return list(self.shapes)[self.moments[tap] + 1 :]

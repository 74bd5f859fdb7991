"""What a layer's positions stand for: the input's own, or tokens that the model adds.

Where a sequence first appears, before attention has mixed it, a position that stays the same when
the whole input changes holds none of that input. In front it is a class or register token. At the
end it is the model's own padding, or a learned query.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from layerscope.models.network import Layer
from layerscope.models.trials import ALL_CHANGED, SAME, Trials


class Positions:
    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self._ends: dict[int, tuple[int, int]] = {}
        self._joins: set[tuple[int, int]] | None = None

    def described(self, layer: Layer) -> Layer:
        """The layer with its added tokens. Layers must be given in the order of the pass."""
        mask = self.trials.sample.masks.get(layer.half)
        length = mask.real.shape[1] if mask and mask.real.ndim == 2 else None
        if layer.tokens == length and self._shrinks_with_input(layer):
            return replace(layer, aligned=True)
        if layer.is_grid or layer.tokens == 1:
            return layer
        if layer.tokens not in self._ends:
            self._ends[layer.tokens] = self._constant_ends(layer) or self._carried(layer)
        added, appended = self._ends[layer.tokens]
        aligned = layer.tokens - added - appended == length
        return replace(layer, aligned=aligned, added=added, appended=appended, prefix=added)

    def _shrinks_with_input(self, layer: Layer) -> bool:
        smaller = self.trials.smaller
        return not smaller or smaller.shapes.get(layer.tap) != self.trials.alone.shapes[layer.tap]

    def _constant_ends(self, layer: Layer) -> tuple[int, int] | None:
        trials = self.trials
        for tap, shape in trials.alone.shapes.items():
            if len(shape) != 3 or layer.tokens not in shape:
                continue
            x = trials.tokens(tap)
            if x is None or x.shape[1] != layer.tokens:
                continue
            change = (x[ALL_CHANGED] - x[SAME]).norm(dim=1)
            moved = (change > 1e-4 * change.max()).nonzero().flatten().tolist()
            if moved:
                ends = moved[0], layer.tokens - 1 - moved[-1]
                return ends if any(ends) else None
        return None

    def _carried(self, layer: Layer) -> tuple[int, int]:
        """A later stage may shrink the grid, and join the class token to it again."""
        earlier = max((added for added, _ in self._ends.values()), default=0)
        if not earlier or layer.tokens + earlier in self._ends:  # the patches before it joined
            return 0, 0
        if self._joins is None:
            with _Joins() as watcher:
                self.trials.trace(self.trials.sample)
            self._joins = watcher.seen
        return earlier * ((earlier, layer.tokens) in self._joins), 0


class _Joins(TorchFunctionMode):
    """Notes the length of the first piece, and of the whole, whenever sequences are joined."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[tuple[int, int]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.cat, torch.concat) and args and result.ndim == 3:
            self.seen.update(zip(args[0][0].shape, result.shape, strict=False))
        return result

"""Where each token lies: on a line, or in a grid of patches."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from layerscope.models.batches import Batch
from layerscope.models.calling import hook
from layerscope.models.network import Network


class Grids:
    """The grids into which a model's convolutions cut one batch."""

    def __init__(self, network: Network, batch: Batch) -> None:
        self.network, self.batch = network, batch
        self._sides: dict[int, torch.Size] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For the batch's pass through the model."""

        def note(output: torch.Tensor) -> None:
            self._sides.setdefault(math.prod(output.shape[2:]), output.shape[2:])

        with ExitStack() as hooks:
            for module in () if self.network.text else self.network.body.modules():
                if isinstance(module, nn.Conv2d | nn.Conv3d):
                    hooks.enter_context(hook(module, False, note))
            yield

    def places(self, tokens: int) -> torch.Tensor:
        """The coordinates of each token: tokens x axes."""
        sides = self._sides.get(tokens) or self._with_square_patches(tokens)
        axes = (torch.arange(side, device=self.batch.main.device) for side in sides)
        return torch.cartesian_prod(*axes).float()

    def _with_square_patches(self, tokens: int) -> tuple[int, int]:
        if self.batch.main.ndim != 4:
            return 1, tokens
        height, width = self.batch.main.shape[-2:]
        divisors = (rows for rows in range(1, tokens + 1) if tokens % rows == 0)
        rows = min(divisors, key=lambda rows: abs(rows * rows * width - tokens * height))
        return rows, tokens // rows

"""What goes through a model's blocks, and what it costs to remove some of them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from layerscope.models.batches import Batch
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.network import Layer
from layerscope.models.objective import objective
from layerscope.models.pooling import pool
from layerscope.models.skipping import can_skip, recording, skipping

type Run = tuple[Layer, ...]
"""Consecutive blocks. The empty run stands for the whole model."""


class Across(NamedTuple):
    """A block's pooled input and output: N x D each."""

    entering: np.ndarray
    leaving: np.ndarray


class Scores(NamedTuple):
    """One value per sample."""

    loss: np.ndarray
    accuracy: np.ndarray


class Removal:
    def __init__(self, measured: MeasuredModel, samples: int) -> None:
        self.measured, self.network = measured, measured.network
        self.objective = objective(measured)
        self.samples = self.objective.samples(samples)

    @torch.no_grad()
    def across(self, pooling: str) -> dict[Layer, Across]:
        """For each of the user's blocks that can be skipped."""
        earlier = {block: before for before, block in pairwise(self.network.layers)}
        found: dict[Layer, np.ndarray] = {}
        pooled: dict[Layer, torch.Tensor] = {}

        def keep(layer: Layer, tokens: torch.Tensor) -> None:
            pooled[layer] = pool(pooling, layer, tokens, batch)

        for batch in self.objective.batches(self.samples):
            with recording(self.network.blocks) as passed, self.network.watching(batch, keep):
                self.network.call(batch)
            for block in (each for each in self.measured.blocks if can_skip(passed, each)):
                if block.is_branch:  # it may be given the stream after a norm
                    entering = pooled[earlier[block]]
                else:
                    given = block.layout.as_tokens(passed[block.parts[0]].given, batch.size)
                    entering = pool(pooling, block, given, batch)
                if block not in found:
                    found[block] = np.zeros((2, len(self.samples), block.width), np.float32)
                found[block][:, batch.index] = torch.stack([entering, pooled[block]]).cpu().numpy()
        return {block: Across(*sides) for block, sides in found.items()}

    @torch.no_grad()
    def scores(self, runs: Sequence[Run], rows: list[int] | None = None) -> dict[Run, Scores]:
        """Of the whole model, and without each of these runs. They reuse its pass up to there.

        With `rows`, only those samples are scored.
        """
        samples, blocks = self.samples[rows] if rows else self.samples, self.network.blocks
        found: dict[Run, np.ndarray] = defaultdict(lambda: np.zeros((2, len(samples))))

        def score(run: Run, batch: Batch) -> None:
            scores = self.objective.score(batch, samples)
            found[run][:, batch.index] = torch.stack(scores).cpu().numpy()

        for batch in self.objective.batches(samples):
            with recording(blocks) as passed:
                score((), batch)
            for run in runs:
                with skipping(passed, blocks[: blocks.index(run[0])], run):
                    score(run, batch)
        return {run: Scores(*numbers) for run, numbers in found.items()}

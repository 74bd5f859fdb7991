"""Which blocks could the model do without? `loss_change` is the rise in loss when one block is
skipped, so a block near 0 is redundant. The table's note says which loss was used.

A skipped block passes on its input. `loss_change` and `accuracy_change` are differences from the
whole model, sample by sample. `input_similarity` is the linear CKA between the mean token that goes
into a block and the one that comes out. The values are undefined for a block that changes its
input's shape. The metric follows section 7.5 of TGO-II.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import torch
from pydantic import PositiveInt

from layerscope.metrics import cka
from layerscope.metrics.interface.declaration import AtLastCheckpoint, Figure, Metric, by_layer
from layerscope.metrics.interface.sample_means import SampleMeans
from layerscope.metrics.interface.view import Row, attempt, row
from layerscope.models.measured_model import LONGEST_TEXT, MeasuredModel
from layerscope.models.network import Layer
from layerscope.models.objective import objective
from layerscope.models.pooling import pool
from layerscope.models.skipping import can_skip, recording, skipping
from layerscope.numerics.intervals import Estimate


class Settings(AtLastCheckpoint):
    samples: PositiveInt = 256
    """On how many of the run's samples the loss is computed."""


METRIC = Metric(
    __name__,
    "model",
    (
        by_layer(
            "redundancy_by_layer",
            loss_change="Rise in loss when skipped",
            accuracy_change="Change in accuracy when skipped",
        ),
        Figure(
            "redundancy_by_similarity",
            "scatter.redundancy",
            "The cost of skipping a block, against the CKA of its output with its input.",
        ),
    ),
    Settings,
    needs=("model", "samples"),
    checks=("loss",),
)


@torch.no_grad()
def measure(measured: MeasuredModel, samples: int) -> Iterator[Row]:
    blocks, chosen = measured.blocks, measured.samples[:samples].cut(LONGEST_TEXT)
    goal, means, pooled = objective(measured), SampleMeans(), defaultdict(list)
    network = measured.network
    earlier = {block: before for before, block in pairwise(network.layers)}

    def mean_token(layer: Layer, tokens: torch.Tensor) -> None:
        mean_tokens[layer] = pool("mean", layer, tokens, batch).cpu()

    for batch in goal.batches(chosen):
        mean_tokens: dict[Layer, torch.Tensor] = {}
        with recording(network.blocks) as passed, network.watching(batch, mean_token):
            loss, accuracy = goal.score(batch, chosen)
        means.add("", "loss", loss)
        means.add("", "accuracy", accuracy)
        for block in blocks:
            if not can_skip(passed, block):
                continue
            given = block.layout.as_tokens(passed[block.parts[0]].given, batch.size)
            # A branch may be given the stream after a norm, so the layer before stands for it.
            entering = (
                mean_tokens[earlier[block]]
                if block.is_branch
                else pool("mean", block, given, batch).cpu()
            )
            pooled[block.name].append([entering, mean_tokens[block]])
            with skipping(passed, network.blocks[: network.blocks.index(block)], block):
                without = goal.score(batch, chosen)
            means.add(block.name, "loss_change", without[0] - loss, 0.0)
            means.add(block.name, "accuracy_change", without[1] - accuracy, 0.0)
    rows = list(means.rows(goal.note))
    yield from (each for each in rows if not each["layer"])
    for block in blocks:
        if block.name in pooled:
            sides = [torch.cat(side).numpy() for side in zip(*pooled[block.name], strict=True)]
            yield from (each for each in rows if each["layer"] == block.name)
            yield row("input_similarity", attempt(cka.estimate, *sides, True), layer=block.name)
        else:
            why = "changes its input's shape" if len(block.parts) == 1 else "is not one module"
            yield row("loss_change", Estimate(math.nan, note=f"the block {why}"), layer=block.name)

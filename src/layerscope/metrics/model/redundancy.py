"""Which blocks could the model do without? `loss_change` is the rise in loss when one block is
skipped, so a block near 0 is redundant. The table's note says which loss was used.

A skipped block passes on its input. `loss_change` and `accuracy_change` are differences from the
whole model, sample by sample. `input_similarity` is the linear CKA between the mean token that goes
into a block and the one that comes out. The values are undefined for a block that changes its
input's shape. The metric follows section 7.5 of TGO-II.
"""

import math
from collections.abc import Iterator

from pydantic import PositiveInt

from layerscope.metrics import cka
from layerscope.metrics.interface.declaration import AtLastCheckpoint, Figure, Metric, by_layer
from layerscope.metrics.interface.removal import Removal, Scores
from layerscope.metrics.interface.view import Row, attempt, row
from layerscope.models.measured_model import MeasuredModel
from layerscope.numerics.intervals import Estimate, mean_of_samples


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


def measure(measured: MeasuredModel, samples: int) -> Iterator[Row]:
    removal = Removal(measured, samples)
    across, note = removal.across("mean"), removal.objective.note
    scores = removal.scores([(block,) for block in across])
    for name, values in scores[()]._asdict().items():
        yield row(name, mean_of_samples(values, note=note), layer="")
    for block in measured.blocks:
        if block not in across:
            why = "changes its input's shape" if len(block.parts) == 1 else "is not one module"
            yield row("loss_change", Estimate(math.nan, note=f"the block {why}"), layer=block.name)
            continue
        for name, without, whole in zip(Scores._fields, scores[block,], scores[()], strict=True):
            change = mean_of_samples(without - whole, 0.0, note)
            yield row(f"{name}_change", change, layer=block.name)
        yield row("input_similarity", attempt(cka.estimate, *across[block], True), layer=block.name)

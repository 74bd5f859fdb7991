"""Which run of consecutive blocks costs least to remove? `loss_change` is the rise in loss without
the blocks from `layer_a` to `layer_b`, for runs of up to half the depth. The costs of single blocks
do not add up to that of a run. The table's note says which loss was used.

`angular_distance` is the mean of `arccos(cosine) / pi` between what enters the run and what leaves
it (Gromov et al., 2024). It is taken at the last real token of a causal model, or else at the class
token, or else at the mean token. It finds good short runs, but misses long ones.

In a model of more than 12 blocks, only `shortlist` runs of each length are measured on all samples.
Every run is first tried on a few random samples: a thirty-second of them for a next-token loss, and
an eighth for a label's loss, which is noisier. The cheapest runs, and those with the least angular
distance, are tried again on four times as many, and the cheapest of these form the shortlist.

The column `blocks` gives a run's length, and `modules` the paths of its blocks in the model. A
block that changes its input's shape is in no run.
"""

import math
from collections.abc import Iterator
from itertools import groupby, islice

import numpy as np
from pydantic import PositiveInt

from layerscope.metrics.interface.declaration import AtLastCheckpoint, Figure, Metric
from layerscope.metrics.interface.folds import folds_of_mean
from layerscope.metrics.interface.removal import Across, Removal, Run
from layerscope.metrics.interface.view import Row, row
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.network import Layer
from layerscope.numerics.intervals import Estimate, mean_of_samples


class Settings(AtLastCheckpoint):
    samples: PositiveInt = 128
    """On how many of the run's samples the loss is computed."""
    shortlist: PositiveInt | None = 3
    """In a deep model, how many runs of each length have their loss measured. `null` means all."""


METRIC = Metric(
    __name__,
    "model",
    (
        Figure(
            "pruning",
            "curves.pruning",
            "The cost of removing each run of blocks, and the angular distance across it.",
            shows=("loss_change", "angular_distance"),
        ),
    ),
    Settings,
    needs=("model", "samples"),
    checks=("loss",),
)

SHALLOW = 12


def measure(measured: MeasuredModel, samples: int, shortlist: int | None) -> Iterator[Row]:
    removal, network = Removal(measured, samples), measured.network
    across = removal.across(
        "last" if network.causal else "cls" if network.has_class_token else "mean"
    )
    distances = {
        run: angles(across[run[0]].entering, across[run[-1]].leaving)
        for length in range(1, max(len(network.blocks) // 2, 1) + 1)
        for run in runs_of(length, network.blocks, across)
    }
    if not distances:
        why = "no block can be skipped: each changes its input's shape, or is not one module"
        why = why if measured.blocks else "no blocks were found. Keep them in a list of their own"
        yield row("loss_change", Estimate(math.nan, note=why), layer_a="", layer_b="")
        return
    candidates = list(distances)
    if shortlist and len(network.blocks) > SHALLOW:
        candidates = shortlisted(removal, distances, shortlist)
    scores = removal.scores(candidates)
    for run, distance in distances.items():
        keys = {"layer_a": run[0].name, "layer_b": run[-1].name, "blocks": len(run)}
        keys["modules"] = " ".join(block.path for block in run)
        yield row("angular_distance", mean_of_samples(distance), **keys)
        if run in scores:
            change = scores[run].loss - scores[()].loss
            cost = mean_of_samples(change, 0.0, removal.objective.note)
            yield row("loss_change", cost, **keys, **folds_of_mean(change))


def shortlisted(removal: Removal, distances: dict[Run, np.ndarray], count: int) -> list[Run]:
    order = np.random.default_rng(0).permutation(len(removal.samples)).tolist()

    def losses(runs: list[Run], size: int) -> dict[Run, np.ndarray]:
        return {run: each.loss for run, each in removal.scores(runs, order[:size]).items() if run}

    few = len(order) // (32 if removal.objective.is_per_token else 8)
    likely = least(losses(list(distances), max(few, 4)), 2 * count) + least(distances, count)
    return least(losses(list(dict.fromkeys(likely)), max(4 * few, 8)), count)


def least(values: dict[Run, np.ndarray], count: int) -> list[Run]:
    """Of each length, the runs whose values have the least mean."""
    ranked = sorted(
        values, key=lambda run: (len(run), np.nan_to_num(values[run].mean(), nan=np.inf))
    )
    return [run for _, alike in groupby(ranked, len) for run in islice(alike, count)]


def runs_of(length: int, blocks: list[Layer], across: dict[Layer, Across]) -> Iterator[Run]:
    """Those that can be skipped, and that lie within one stage of the encoder or the decoder."""
    for start in range(len(blocks) - length + 1):
        run = tuple(blocks[start : start + length])
        stages = {(block.half, block.tokens, block.width) for block in run}
        if len(stages) == 1 and all(block in across for block in run):
            yield run


def angles(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x, y = x.astype(np.float64), y.astype(np.float64)
    lengths = np.linalg.norm(x, axis=1) * np.linalg.norm(y, axis=1)
    return np.arccos(((x * y).sum(axis=1) / lengths.clip(1e-300)).clip(-1, 1)) / math.pi

"""For every two runs of a group, the pair of blocks that are most alike, by debiased CKA.

The highest of many values is above 0 by luck alone. Its chance level is the mean of that maximum
once one run's samples are shuffled, and `p_value` is the share of shuffles that reach it.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from layerscope.layers import EACH_TOKEN, LazyLayers, blocks
from layerscope.metrics import cka
from layerscope.metrics.interface.running import Measurement
from layerscope.metrics.interface.view import Row
from layerscope.pipeline.stages.sides import Sides
from layerscope.reporting.paired import BOUNDS, Perturbation, bounds
from layerscope.reporting.summaries import of
from layerscope.settings.resources import room_for_layers
from layerscope.storage.activations import Activations
from layerscope.storage.tables import tidy, write_table

SHUFFLES = 19


def best_match(table: Path, pairs: list[Sides], memory_mb: int | None = None) -> None:
    measurement = Measurement.built_in(cka.__name__, {}, memory=room_for_layers(memory_mb))
    rows = (
        {"run_a": sides.names[0], "run_b": sides.names[1]}
        | seeds
        | _best(measurement, _first_pooling_of_blocks(first, second), note)
        for sides in pairs
        for seeds, first, second, note in sides.paired(table.parents[1])
    )
    write_table(table, tidy(rows))


def _first_pooling_of_blocks(*sides: Activations) -> list[Activations]:
    """Two models that share an embedding would always match there."""
    shared = [name for name in sides[0].pooled if name in sides[1].pooled and name != EACH_TOKEN]

    def narrowed(side: Activations) -> Activations:
        pooling = next(iter(shared or side.pooled))
        layers = side.pooled[pooling]
        return replace(side, pooled={pooling: LazyLayers(blocks(layers), layers.__getitem__)})

    return list(map(narrowed, sides))


def _best(measurement: Measurement, sides: list[Activations], note: str) -> Row:
    first, second = sides
    rows = of(tidy(measurement.between(first, second, note)), "cka_debiased")
    best = rows.iloc[[rows["value"].fillna(-2).argmax()]]
    numbers = bounds(Perturbation().draws(best, searched=len(rows)))[:, 0].clip(-1, 1)
    [(pooling, layers)], rng = second.pooled.items(), np.random.default_rng(0)

    def highest_by_luck() -> float:
        order = rng.permutation(second.rows_of(pooling)[0].count)
        shuffled = LazyLayers(list(layers), lambda name: layers[name][order])
        other = replace(second, pooled={pooling: shuffled})
        found = replace(measurement, intervals=False).between(first, other, note)
        return of(tidy(found), "cka_debiased")["value"].max()

    by_luck = np.array([highest_by_luck() for _ in range(SHUFFLES)])
    p_value = (1 + np.sum(~(by_luck < numbers[0]))) / (1 + SHUFFLES)
    found = dict(zip(BOUNDS, numbers, strict=True)) | {"chance": by_luck.mean(), "p_value": p_value}
    return best.iloc[0].to_dict() | found | {"statistic": "best_match", "checkpoint": None}

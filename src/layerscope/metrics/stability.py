"""How much does each layer change during training, and when does it stop? Each value is the linear
CKA of a layer with itself at another checkpoint, so 1 means unchanged, and lower means more change.

    stability          between `checkpoint` and `checkpoint_b`
    stability_to_last  between each checkpoint and the last
    first_to_last      between the first checkpoint and the last
    first_to_last_debiased
                       the same with debiased CKA, which says which layer changed more
    settles_at         the first checkpoint from which the CKA with the last stays at 0.95 or more

Chance levels and intervals are those of `cka`. The interval of `settles_at` comes from applying the
0.95 threshold to the lower and upper bounds of the CKA. A series of more than 128 checkpoints is
thinned evenly to 128.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from layerscope.layers import LazyLayers
from layerscope.metrics import cka
from layerscope.metrics.interface.declaration import (
    Figure,
    Metric,
    by_checkpoint,
    by_layer,
)
from layerscope.metrics.interface.view import Row, View, row
from layerscope.numerics.intervals import Estimate

METRIC = Metric(
    __name__,
    "series",
    (
        by_layer(
            "movement",
            first_to_last="CKA of first and last checkpoint",
            first_to_last_debiased="Debiased CKA",
        ),
        by_checkpoint("stability_by_epoch", stability_to_last="CKA with the last checkpoint"),
        Figure(
            "stability_heatmap",
            "heatmaps.checkpoint_pairs",
            "CKA of a layer with itself at every other checkpoint.",
            series=True,
            shows=("stability",),
        ),
        by_layer("settling", settles_at="Checkpoint at which it settles"),
    ),
    needs=("series",),
)

SETTLED = 0.95


def measure(views: Mapping[int, View]) -> Iterator[Row]:
    numbers = list(views)
    for layer in views[numbers[0]].layers:
        table, to_last = cka.measure(through_time(views, layer)), []
        for a, number in enumerate(numbers):
            for b, later in enumerate(numbers[a:], a):
                found = table.estimate("cka", a, b)
                yield row("stability", found, layer=layer, checkpoint=number, checkpoint_b=later)
            to_last.append(found)
            yield row("stability_to_last", found, layer=layer, checkpoint=number)
        yield row("first_to_last", to_last[0], layer=layer, checkpoint=numbers[-1])
        debiased = table.estimate("cka_debiased", 0, len(numbers) - 1)
        yield row("first_to_last_debiased", debiased, layer=layer, checkpoint=numbers[-1])
        yield row("settles_at", settling(numbers, to_last), layer=layer, checkpoint=numbers[-1])


def through_time(views: Mapping[int, View], layer: str) -> View:
    """A view whose layers are this one layer at each checkpoint."""
    named = {f"checkpoint {number}": view for number, view in views.items()}
    shapes = {name: view.shapes[layer] for name, view in named.items() if view.shapes}
    layers = LazyLayers(list(named), lambda name: named[name].layers[layer])
    return replace(next(iter(views.values())), layers=layers, shapes=shapes)


def settling(numbers: list[int], to_last: list[Estimate]) -> Estimate:
    def moment(values: list[float]) -> float:
        if math.isnan(values[-1]) or len(numbers) < 2:
            return math.nan
        unsettled = np.flatnonzero(~(np.array(values[:-1]) >= SETTLED))
        return float(numbers[unsettled[-1] + 1 if len(unsettled) else 0])

    value, low, high = (
        moment([getattr(each, name) for each in to_last]) for name in ("value", "low", "high")
    )
    note = to_last[-1].note or (
        "still moving at the last checkpoint" if value == numbers[-1] else ""
    )
    return Estimate(
        value, high, low, note=note if len(numbers) > 1 else "there is only one checkpoint"
    )

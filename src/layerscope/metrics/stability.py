"""Each layer against itself at every other checkpoint, by linear CKA.

A layer has settled at the first checkpoint from which its CKA with the last stays at or above
0.95. The interval of that moment comes from the bounds of those CKAs.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from layerscope.measuring import Lazy, Row, View, row
from layerscope.metrics import cka
from layerscope.numerics.intervals import Estimate

SETTLED = 0.95


def measure_series(views: Mapping[int, View]) -> Iterator[Row]:
    numbers, first = {str(number): number for number in views}, next(iter(views.values()))
    last = list(numbers)[-1]
    for layer in first.layers:
        through_time = Lazy(list(numbers), lambda name: views[numbers[name]].layers[layer])  # noqa: B023
        sizes = dict.fromkeys(numbers, first.sizes.get(layer, 0))
        to_last = []
        for each in cka.measure(replace(first, layers=through_time, sizes=sizes)):
            a, b = each["layer_a"], each["layer_b"]
            if each["statistic"] != "cka" or int(numbers[a] or 0) > int(numbers[b] or 0):
                continue
            estimate = Estimate(*(each[name] for name in Estimate._fields))
            yield row(
                "stability", estimate, layer=layer, checkpoint=numbers[a], checkpoint_b=numbers[b]
            )
            if b == last:
                to_last.append(estimate)
                yield row("stability_to_last", estimate, layer=layer, checkpoint=numbers[a])
        yield row(
            "settles_at", settling(list(views), to_last), layer=layer, checkpoint=numbers[last]
        )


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

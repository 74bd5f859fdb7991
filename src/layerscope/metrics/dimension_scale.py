"""Can a layer's intrinsic dimension be trusted? This repeats TwoNN on fewer and fewer samples,
which looks at larger and larger scales. Trust the dimension where the curve is flat.

The samples are split into 1, 2, 4, ... disjoint parts, and the estimate is averaged over the parts
(Facco et al., 2017). The column `samples` gives the size of a part. Chance levels are
those of `twonn`.
"""

from collections.abc import Iterator

import numpy as np

from layerscope.metrics import twonn
from layerscope.metrics.interface.declaration import AtLastCheckpoint, Figure, Metric, TwoNNSettings
from layerscope.metrics.interface.view import Row, View, attempt, per_layer, row
from layerscope.numerics.arrays import Array, beside, standardized
from layerscope.numerics.intervals import FEWEST, Estimate, Margin, mean_of
from layerscope.numerics.neighbours import distinct_rows


class Settings(AtLastCheckpoint, TwoNNSettings):
    pass


METRIC = Metric(
    __name__,
    "layers",
    (
        Figure(
            "dimension_scale",
            "curves.scale",
            "TwoNN on smaller and smaller subsets. Trust a dimension where its curve is flat.",
            shows=("dimension_scale",),
        ),
    ),
    Settings,
    needs=("samples",),
)

SMALLEST = 25
MOST_PARTS = 16


def measure(view: View, standardize: bool) -> Iterator[Row]:
    def rows(x: Array) -> Iterator[Row]:
        points = distinct_rows(standardized(x) if standardize else x)
        order = beside(points, np.random.default_rng(0).permutation(len(points)))
        size = len(points)
        while size == len(points) or size >= SMALLEST:
            parts = [
                points[order[i * size : (i + 1) * size]]
                for i in range(min(len(points) // size, MOST_PARTS))
            ]
            yield row("dimension_scale", attempt(averaged, parts, view.intervals), samples=size)
            size //= 2

    return per_layer(view.layers, ["dimension_scale"], rows)


def averaged(parts: list[Array], intervals: bool) -> Estimate:
    if len(parts) >= FEWEST:  # the parts are independent, and enough to show their own spread
        each = [twonn.estimate(part, intervals and not i) for i, part in enumerate(parts)]
        found = mean_of(np.array([one.value for one in each]), each[0].chance)
        return found if intervals else Estimate(found.value)
    value, low, high, chance = np.array([twonn.estimate(part, intervals)[:4] for part in parts]).T
    margin = Margin(*(np.linalg.norm(reach) / len(parts) for reach in (value - low, high - value)))
    return Estimate.around(value.mean(), margin, chance.mean())

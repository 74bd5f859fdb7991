"""What PCA and t-SNE panels share: which layers and samples they show, and their rows."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from layerscope.errors import OUTLIER
from layerscope.layers import blocks, evenly, select
from layerscope.metrics.interface.view import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, beside, centred, is_outlier, some_rows
from layerscope.numerics.intervals import Estimate


def project(
    view: View,
    statistic: str,
    layers: list[str] | None,
    max_samples: int,
    embed: Callable[[Array], tuple[np.ndarray, dict[str, float]]],
) -> Iterator[Row]:
    """One row per sample: `value` is its first coordinate and `y` its second.

    `embed` gives the points, and what else their rows should say.
    """
    names = select(layers, view.layers) if layers else evenly(blocks(view.layers), 3)

    def rows(x: Array) -> Iterator[Row]:
        shown = some_rows(len(x), max_samples)
        kept = shown[~is_outlier(x[beside(x, shown)])]
        embedded, facts = embed(centred(x[beside(x, kept)]))
        points = dict(zip(kept.tolist(), embedded.round(4).tolist(), strict=True))
        for i in shown.tolist():
            first, second = points.get(i, (math.nan, math.nan))
            found = Estimate(first, note="" if i in points else OUTLIER)
            yield row(
                statistic,
                found,
                y=second,
                sample_id=view.ids[i],
                label=view.labels[i] if view.labels else "",
                **facts,
            )

    return per_layer({name: view.layers[name] for name in names}, [statistic], rows)

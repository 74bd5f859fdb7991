"""What do the samples look like in a layer? Each is placed on the layer's first two principal
components. Distances in the plot are faithful only as far as those two explain the variance.

`value` and `y` are the coordinates, in units of the first component's standard deviation. `share`
and `share_y` are the two shares of the variance. A sample more than ten times as long as the median
one is marked as an outlier and left out.
"""

from collections.abc import Iterator

import numpy as np

from layerscope.metrics.interface.declaration import Figure, Metric, ProjectionSettings
from layerscope.metrics.interface.projection import project
from layerscope.metrics.interface.view import Row, View
from layerscope.numerics.arrays import Array
from layerscope.numerics.principal import plane

METRIC = Metric(
    __name__,
    "layers",
    (
        Figure(
            "pca",
            "scatter.by_label",
            "The samples on each layer's first two principal components. The axes give each "
            "component's share of the variance.",
            {"axis": "PC"},
            shows=("pca",),
        ),
        Figure(
            "pca_by_epoch",
            "scatter.by_label",
            "The deepest layer's first two principal components, through training.",
            {"axis": "PC", "through_training": True},
            series=True,
        ),
    ),
    ProjectionSettings,
)


def measure(view: View, layers: list[str] | None, max_samples: int) -> Iterator[Row]:
    return project(view, "pca", layers, max_samples, embed)


def embed(x: Array) -> tuple[np.ndarray, dict[str, float]]:
    points = plane(x)
    shares = ((points**2).sum(axis=0) / float((x * x).sum())).round(4).tolist()
    return points / points[:, 0].std(), dict(zip(("share", "share_y"), shares, strict=True))

"""The samples on a layer's first two principal components, in units of the first one's spread."""

from collections.abc import Iterator

import numpy as np

from layerscope.measuring import Row, View
from layerscope.numerics.arrays import Array
from layerscope.numerics.principal import plane
from layerscope.numerics.projection import project


def measure(view: View, layers: list[str] | None, max_samples: int) -> Iterator[Row]:
    return project(view, "pca", layers, max_samples, embed)


def embed(x: Array) -> tuple[np.ndarray, dict[str, float]]:
    points = plane(x)
    shares = ((points**2).sum(axis=0) / float((x * x).sum())).round(4).tolist()
    return points / points[:, 0].std(), dict(zip(("share", "share_y"), shares, strict=True))

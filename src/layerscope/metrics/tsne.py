"""Do the samples form clusters in a layer? t-SNE places neighbours near one another in a plane. The
sizes of its clusters, and the distances between them, mean little.

This is scikit-learn's t-SNE (van der Maaten and Hinton, 2008), with a fixed seed. `value` and `y`
are the coordinates. Outliers are left out, as in `pca`.
"""

from collections.abc import Iterator

import numpy as np
from pydantic import Field, NonNegativeInt
from sklearn.manifold import TSNE

from layerscope.metrics.interface.declaration import (
    AtLastCheckpoint,
    Figure,
    Metric,
    ProjectionSettings,
)
from layerscope.metrics.interface.projection import project
from layerscope.metrics.interface.view import Row, View
from layerscope.numerics.arrays import Array, host, require_samples


class Settings(AtLastCheckpoint, ProjectionSettings):
    perplexity: float = Field(30, gt=0)
    """The perplexity. It is lowered to a third of the number of samples if it is above that."""
    seed: NonNegativeInt = 0
    """The random seed of the embedding."""


METRIC = Metric(
    __name__,
    "layers",
    (
        Figure(
            "tsne",
            "scatter.by_label",
            "A t-SNE of the samples. Distances between its clusters mean little.",
            {"axis": "t-SNE"},
            shows=("tsne",),
        ),
    ),
    Settings,
)


def measure(
    view: View, layers: list[str] | None, max_samples: int, perplexity: float, seed: int
) -> Iterator[Row]:
    def embed(x: Array) -> tuple[np.ndarray, dict[str, float]]:
        require_samples(len(x), 4, "t-SNE")
        start = "pca" if x.shape[1] > 1 else "random"
        tsne = TSNE(perplexity=min(perplexity, (len(x) - 1) / 3), init=start, random_state=seed)
        return np.asarray(tsne.fit_transform(host(x)), dtype=float), {}

    return project(view, "tsne", layers, max_samples, embed)

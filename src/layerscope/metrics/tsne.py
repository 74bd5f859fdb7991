"""A seeded t-SNE of a layer's samples (van der Maaten and Hinton, 2008), by scikit-learn."""

from collections.abc import Iterator

import numpy as np
from sklearn.manifold import TSNE

from layerscope.measuring import Row, View
from layerscope.numerics.arrays import Array, host, require_samples
from layerscope.numerics.projection import project


def measure(
    view: View, layers: list[str] | None, max_samples: int, perplexity: float, seed: int
) -> Iterator[Row]:
    def embed(x: Array) -> tuple[np.ndarray, dict[str, float]]:
        require_samples(len(x), 4, "t-SNE")
        start = "pca" if x.shape[1] > 1 else "random"
        tsne = TSNE(perplexity=min(perplexity, (len(x) - 1) / 3), init=start, random_state=seed)
        return np.asarray(tsne.fit_transform(host(x)), dtype=float), {}

    return project(view, "tsne", layers, max_samples, embed)

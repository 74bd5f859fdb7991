"""Maximum-likelihood dimension (Levina and Bickel, 2004).

At each distinct row, 1 / d is the mean of log(r_k / r_j) over its j < k nearest neighbours. The
inverses are averaged over rows, as MacKay and Ghahramani advise and scikit-dimension does.
"""

from collections.abc import Iterator

import numpy as np

from layerscope.measuring import Row, View, per_layer, row
from layerscope.numerics.dimension import dimension, linked_error


def measure(view: View, neighbours: int) -> Iterator[Row]:
    return per_layer(
        view.layers, ["mle"], lambda x: [row("mle", dimension(x, neighbours, fit, view.intervals))]
    )


def fit(distances: np.ndarray, index: np.ndarray) -> tuple[float, float]:
    inverses = np.log(distances[:, -1:] / distances[:, :-1]).mean(axis=1)
    return 1 / inverses.mean(), linked_error(inverses / inverses.mean(), index)

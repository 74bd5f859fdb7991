"""What is a layer's intrinsic dimension, judged from more neighbours than TwoNN uses? Read it as
you would `twonn`. Its estimate has a lower variance, and it measures the dimension over larger
neighbourhoods.

This is the maximum-likelihood estimate of Levina and Bickel (2004). At each distinct row, 1 / d is
the mean of `log(r_k / r_j)` over its nearest neighbours j < k. The inverses are averaged over rows,
as MacKay and Ghahramani advise and scikit-dimension does.

The chance level is the estimate after each feature is shuffled across samples, which keeps the
values and removes the structure.
"""

from collections.abc import Iterator

import numpy as np

from layerscope.metrics.interface.declaration import Metric, NeighbourSettings, layer_figures
from layerscope.metrics.interface.view import Row, View, per_layer, row
from layerscope.numerics.dimension import dimension

METRIC = Metric(
    __name__, "layers", layer_figures("mle", mle="Maximum-likelihood dimension"), NeighbourSettings
)


def measure(view: View, neighbours: int) -> Iterator[Row]:
    return per_layer(
        view.layers, ["mle"], lambda x: [row("mle", dimension(x, neighbours, fit, view.intervals))]
    )


def fit(distances: np.ndarray) -> float:
    return float(1 / np.log(distances[:, -1:] / distances[:, :-1]).mean())

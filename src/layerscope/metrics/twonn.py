"""How many degrees of freedom does a layer really use? TwoNN estimates the intrinsic dimension of
the surface on which the samples lie. A value far below the chance level means that the features
depend strongly on one another.

For each sample, mu is the ratio of the distances to its second and its first nearest neighbour
(Facco et al., 2017). The smallest 90% of the ratios are sorted, and the dimension d is fitted in

    -log(1 - i / N) = d log(mu_i),

as scikit-dimension does. Repeated rows count once, and so do rows that differ only by noise: by
under a thousandth of the usual distance between neighbours. The code of the TGO-II paper z-scores
the features first, which can double the estimate; `standardize` does the same.

The chance level is the estimate after each feature is shuffled across samples, which keeps the
values and removes the structure.
"""

from collections.abc import Iterator

import numpy as np

from layerscope.metrics.interface.declaration import Metric, TwoNNSettings, layer_figures
from layerscope.metrics.interface.view import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, standardized
from layerscope.numerics.dimension import dimension
from layerscope.numerics.intervals import Estimate

METRIC = Metric(__name__, "layers", layer_figures("twonn", twonn="TwoNN dimension"), TwoNNSettings)


def measure(view: View, standardize: bool) -> Iterator[Row]:
    def rows(x: Array) -> Iterator[Row]:
        yield row("twonn", estimate(standardized(x) if standardize else x, view.intervals))

    return per_layer(view.layers, ["twonn"], rows)


def estimate(x: Array, intervals: bool = False) -> Estimate:
    return dimension(x, 2, fit, intervals, influence)


def fit(distances: np.ndarray) -> float:
    x, y = _line(np.sort(np.log(distances[:, 1] / distances[:, 0])))
    return float(x @ y / (x @ x))


def influence(distances: np.ndarray) -> np.ndarray:
    """Adding a sample lowers each sorted ratio above its own by one gap, which tilts the line."""
    log_mu = np.log(distances[:, 1] / distances[:, 0])
    order, found = np.argsort(log_mu), np.zeros(len(log_mu))
    x, y = _line(log_mu[order])
    tilts = (y / (x @ y) - 2 * x / (x @ x)) * np.diff(log_mu[order[: len(x) + 1]])
    found[order[: len(x)]] = -np.cumsum(tilts[::-1])[::-1]
    return found


def _line(sorted_log_mu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, kept = len(sorted_log_mu), int(0.9 * len(sorted_log_mu))
    return sorted_log_mu[:kept], -np.log1p(-np.arange(1, kept + 1) / count)

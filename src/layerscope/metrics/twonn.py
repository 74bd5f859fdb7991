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
values and removes the structure. The interval accounts for the correlation between neighbouring
samples.
"""

from collections.abc import Iterator

import numpy as np

from layerscope.metrics.interface.declaration import Metric, TwoNNSettings, layer_figures
from layerscope.metrics.interface.view import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, standardized
from layerscope.numerics.dimension import dimension, linked_error
from layerscope.numerics.intervals import Estimate

METRIC = Metric(__name__, "layers", layer_figures("twonn", twonn="TwoNN dimension"), TwoNNSettings)


def measure(view: View, standardize: bool) -> Iterator[Row]:
    def rows(x: Array) -> Iterator[Row]:
        yield row("twonn", estimate(standardized(x) if standardize else x, view.intervals))

    return per_layer(view.layers, ["twonn"], rows)


def estimate(x: Array, with_chance: bool = False) -> Estimate:
    return dimension(x, 2, fit, with_chance)


def fit(distances: np.ndarray, index: np.ndarray) -> tuple[float, float]:
    count, kept = len(distances), int(0.9 * len(distances))
    log_mu = np.log(distances[:, 1] / distances[:, 0])
    order = np.argsort(log_mu)
    x, y = log_mu[order[:kept]], -np.log1p(-np.arange(1, kept + 1) / count)
    # Under the model, log(mu) is exponential. A point at its quantile t then moves the fit in
    # proportion to the integral of s from 0 to t, up to where the fit stops.
    influence = np.full(count, y[-1] ** 2 / 2)
    influence[order[:kept]] = y**2 / 2
    return float(x @ y / (x @ x)), linked_error(influence / (y @ y / count), index)

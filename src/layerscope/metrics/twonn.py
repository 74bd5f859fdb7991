"""Intrinsic dimension from two nearest neighbours (Facco et al., 2017).

For each distinct row of a layer (N x D), mu = r2 / r1 is the ratio of the distances to its two
nearest neighbours. Sort mu, keep the smallest int(0.9 N), and fit -log(1 - i / N) = d log(mu_i)
through the origin.
"""

from collections.abc import Iterator

import numpy as np

from layerscope.measuring import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, standardized
from layerscope.numerics.dimension import dimension, linked_error
from layerscope.numerics.intervals import Estimate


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

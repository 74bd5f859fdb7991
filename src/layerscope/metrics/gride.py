"""Gride, the generalised ratios estimator of dimension (Denti et al., 2022).

With mu = r_2n / r_n at each distinct row, d maximises the likelihood of the density
d (mu^d - 1)^(n - 1) / (mu^((2n - 1) d + 1) B(n, n)). A larger n looks at a larger scale.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.optimize import brentq

from layerscope.measuring import Row, View, per_layer, row
from layerscope.numerics.dimension import dimension, linked_error


def measure(view: View, order: int) -> Iterator[Row]:
    return per_layer(
        view.layers,
        ["gride"],
        lambda x: [row("gride", dimension(x, 2 * order, fit, view.intervals))],
    )


def fit(distances: np.ndarray, index: np.ndarray) -> tuple[float, float]:
    n = distances.shape[1] // 2
    log_mu = np.log(distances[:, -1] / distances[:, n - 1]).clip(1e-14)

    def scores(d: float) -> np.ndarray:
        return 1 / d + (n - 1) * log_mu / -np.expm1(-d * log_mu) - (2 * n - 1) * log_mu

    if scores(1e6).mean() > 0:
        return math.inf, math.nan
    d = 1 / brentq(lambda inverse: scores(1 / inverse).mean(), 1e-6, 1e6)  # nearly linear in 1 / d
    slope = (scores(d * 0.999).mean() - scores(d * 1.001).mean()) / 0.002
    return d, linked_error(scores(d) / slope, index)

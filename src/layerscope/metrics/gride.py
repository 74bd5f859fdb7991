"""What is a layer's intrinsic dimension at a scale that you choose? Read it as you would `twonn`. A
higher `order` looks at a larger scale, and so is less affected by noise.

This is the generalised ratios estimator of Denti et al. (2022). At each distinct row, mu is the
ratio of the distances to neighbours 2n and n. The dimension d maximises the likelihood of the
density

    d (mu^d - 1)^(n - 1) / (mu^((2n - 1) d + 1) B(n, n)).

The chance level is the estimate after each feature is shuffled across samples, which keeps the
values and removes the structure. The interval accounts for the correlation between neighbouring
samples.
"""

import math
from collections.abc import Iterator

import numpy as np
from pydantic import Field
from scipy.optimize import brentq

from layerscope.metrics.interface.declaration import Metric, MetricSettings, layer_figures
from layerscope.metrics.interface.view import Row, View, per_layer, row
from layerscope.numerics.dimension import dimension, linked_error


class Settings(MetricSettings):
    order: int = Field(4, ge=1, le=100)
    """The n in the ratio of the distances to neighbours 2n and n."""


METRIC = Metric(__name__, "layers", layer_figures("gride", gride="Gride dimension"), Settings)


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

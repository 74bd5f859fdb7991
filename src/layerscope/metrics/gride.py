"""What is a layer's intrinsic dimension at a scale that you choose? Read it as you would `twonn`. A
higher `order` looks at a larger scale, and so is less affected by noise.

This is the generalised ratios estimator of Denti et al. (2022). At each distinct row, mu is the
ratio of the distances to neighbours 2n and n. The dimension d maximises the likelihood of the
density

    d (mu^d - 1)^(n - 1) / (mu^((2n - 1) d + 1) B(n, n)).

The chance level is the estimate after each feature is shuffled across samples, which keeps the
values and removes the structure.
"""

import math
from collections.abc import Iterator

import numpy as np
from pydantic import Field
from scipy.optimize import brentq

from layerscope.metrics.interface.declaration import Metric, MetricSettings, layer_figures
from layerscope.metrics.interface.view import Row, View, per_layer, row
from layerscope.numerics.dimension import dimension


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


def fit(distances: np.ndarray) -> float:
    n = distances.shape[1] // 2
    log_mu = np.log(distances[:, -1] / distances[:, n - 1]).clip(1e-14)

    def score(inverse: float) -> float:
        """The slope of the log-likelihood, which is nearly linear in 1 / d."""
        return inverse + (log_mu * ((n - 1) / -np.expm1(-log_mu / inverse) - 2 * n + 1)).mean()

    return math.inf if score(1e-6) > 0 else 1 / brentq(score, 1e-6, 1e6)

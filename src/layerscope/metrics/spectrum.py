"""Is a layer's variance spread over many directions, or concentrated in a few? The effective rank
runs from 1, when one direction holds all the variance, up to the layer's width, when all hold the
same.

With p the share of the variance in each principal component that has any:

    effective_rank       exp(entropy)
    entropy              -sum p log p
    participation_ratio  1 / sum p^2
    stable_rank          1 / max p
    anisotropy           max p
    flatness             the geometric mean of p over its arithmetic mean
    variance_share       p itself, at some of the ranks

These follow TGO-I, the paper that TGO-II builds on. Each chance level is the value after every
feature is shuffled across samples. Rows whose pooling is `tokens` give the same statistics with
each token treated as a sample, and have no intervals.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from layerscope.errors import Undefined
from layerscope.metrics.interface.declaration import Figure, Metric, layer_figures
from layerscope.metrics.interface.view import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, centred, shuffled_features
from layerscope.numerics.intervals import Estimate, Margin
from layerscope.numerics.principal import energies, principal
from layerscope.numerics.spectra import SUMMARIES, margins, summary

METRIC = Metric(
    __name__,
    "layers",
    (
        *layer_figures("effective_rank", effective_rank="Effective rank"),
        Figure(
            "spectra",
            "curves.spectra",
            "Each principal component's share of the variance, at the last checkpoint.",
            shows=("variance_share",),
        ),
    ),
    also_tokens=True,
)

SHARES_KEPT = 48
RANGES = dict.fromkeys(SUMMARIES, (1, math.inf)) | {
    "entropy": (0, math.inf),
    "anisotropy": (0, 1),
    "flatness": (0, 1),
}


def measure(view: View) -> Iterator[Row]:
    def rows(x: Array) -> Iterator[Row]:
        y = centred(x)
        if not view.intervals:
            return describe(energies(y))
        components = principal(y)
        return describe(components.energies, margins(components), energies(shuffled_features(y)))

    return per_layer(view.layers, list(SUMMARIES), rows)


def measure_tokens(moments: Mapping[str, Mapping[str, np.ndarray]]) -> Iterator[Row]:
    def rows(stored: Mapping[str, np.ndarray]) -> Iterator[Row]:
        covariance = stored["feature_covariance"].astype(np.float64)
        variances = np.sort(np.diag(covariance))[::-1]
        if not variances[0] > 0:
            raise Undefined("all tokens are the same")
        values = np.linalg.eigvalsh(covariance)[::-1]
        floor = np.finfo(np.float32).eps * variances[0]  # the matrix was stored in float32
        return describe(values[values > floor], chance=variances[variances > floor])

    return per_layer(moments, list(SUMMARIES), rows)


def describe(
    values: np.ndarray, margin: Mapping[str, Margin] | None = None, chance: np.ndarray | None = None
) -> Iterator[Row]:
    for name in SUMMARIES:
        level = math.nan if chance is None else summary(name, chance)
        around = (margin or {}).get(name, Margin())
        yield row(name, Estimate.around(summary(name, values), around, level, within=RANGES[name]))
    for rank in np.unique(np.geomspace(1, len(values), SHARES_KEPT).round().astype(int)).tolist():
        yield row("variance_share", values[rank - 1] / values.sum(), rank=rank)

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

These follow TGO-I, the paper that TGO-II builds on. Three more are used to watch for collapse:

    alpha   minus the slope of log p against log rank, over ranks 11 to 100 with weights 1 / rank
            (Agrawal et al., 2022). It needs 20 components, and fits as many as there are
    rankme  exp of the entropy of the shares of the singular values, not centred and not squared
            (Garrido et al., 2023). Some libraries give this name to `effective_rank`
    spread  the total variance over the mean squared norm, from 0 to 1. Unlike a rank, it sees a
            layer shrink to a point

Each chance level is the value after every feature is shuffled across samples. Rows whose pooling
is `tokens` give the statistics of p with each token treated as a sample, and have no intervals.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from layerscope.errors import NARROW, Undefined
from layerscope.metrics.interface.declaration import Figure, Metric, by_checkpoint, layer_figures
from layerscope.metrics.interface.view import Row, View, attempt, per_layer, row
from layerscope.numerics.arrays import (
    Array,
    centred,
    host,
    row_dots,
    shuffled_features,
    uncentred,
)
from layerscope.numerics.intervals import Estimate, Margin, from_influence
from layerscope.numerics.principal import energies, principal
from layerscope.numerics.spectra import SUMMARIES, margins, rankme, rankme_margin, summary

METRIC = Metric(
    __name__,
    "layers",
    (
        *layer_figures("effective_rank", effective_rank="Effective rank"),
        by_checkpoint("collapse", spread="Spread", rankme="RankMe"),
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


def measure(view: View) -> Iterator[Row]:
    def of_covariance(y: Array) -> Iterator[Row]:
        if not view.intervals:
            return describe(energies(y))
        components = principal(y)
        return describe(components.energies, margins(components), energies(shuffled_features(y)))

    def rows(x: Array) -> Iterator[Row]:
        try:
            yield from of_covariance(centred(x))
        except Undefined as reason:  # a layer that has shrunk to a point still has a spread
            yield from (row(name, Estimate(math.nan, note=str(reason))) for name in SUMMARIES)
        yield row("rankme", attempt(uncentred_rank, x, view.intervals))
        yield row("spread", spread(x, view.intervals))

    return per_layer(view.layers, [], rows)


def uncentred_rank(x: Array, intervals: bool) -> Estimate:
    y = uncentred(x)
    if not intervals:
        return Estimate(rankme(energies(y)))
    components, chance = principal(y), rankme(energies(shuffled_features(y)))
    value, margin = rankme(components.energies), rankme_margin(components)
    return Estimate.around(value, margin, chance, within=(1, min(x.shape)))


def spread(x: Array, intervals: bool) -> Estimate:
    """It has no chance level, because shuffling the features leaves it as it is."""
    if not bool((x != x[0]).any()):
        return Estimate(0.0, 0.0, 0.0) if intervals else Estimate(0.0)
    y = uncentred(x)
    squares = host(row_dots(y, y))
    y -= y.mean(axis=0)
    variances = host(row_dots(y, y))
    value, margin = variances.sum() / squares.sum(), Margin()
    if intervals:
        rest = [(1 - each / each.sum()).clip(1e-12) for each in (squares, variances)]
        margin = from_influence(np.log(rest[0] / rest[1])).of_logarithm(value)
    return Estimate.around(value, margin, within=(0, 1))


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
    ranges = dict.fromkeys(SUMMARIES, (1.0, float(len(values)))) | {
        "entropy": (0, math.log(len(values))),
        "anisotropy": (0, 1),
        "flatness": (0, 1),
        "alpha": (0, math.inf),
    }
    for name in SUMMARIES:
        level = math.nan if chance is None else summary(name, chance)
        around = (margin or {}).get(name, Margin())
        value = summary(name, values)
        note = NARROW if math.isnan(value) else ""
        yield row(name, Estimate.around(value, around, level, note, ranges[name]))
    for rank in np.unique(np.geomspace(1, len(values), SHARES_KEPT).round().astype(int)).tolist():
        yield row("variance_share", values[rank - 1] / values.sum(), rank=rank)

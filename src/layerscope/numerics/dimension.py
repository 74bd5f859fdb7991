"""What the nearest-neighbour estimators of dimension have in common."""

import math
from collections.abc import Callable

import numpy as np

from layerscope.errors import Undefined
from layerscope.numerics.arrays import Array, beside, magnitude, require_samples, shuffled_features
from layerscope.numerics.intervals import Estimate, from_influence, from_quarters
from layerscope.numerics.neighbours import among, first_equal, nearest, with_spares

NOISE = 1e-3
type Fit = Callable[[np.ndarray], float]
"""From neighbour distances (N x k) to a dimension."""
type Influence = Callable[[np.ndarray], np.ndarray]
"""From the same to how far each sample raises the dimension's logarithm."""
REPEATS = 6
"""A fit is cheap once the neighbours are known, so the jackknife takes more partitions."""


def dimension(
    x: Array, neighbours: int, fit: Fit, intervals: bool = False, influence: Influence | None = None
) -> Estimate:
    """Fit the distinct rows. Chance is the same fit after shuffling each feature on its own.

    The interval comes from each sample's `influence` if there is a formula for it.
    """
    needs_spares = intervals and influence is None
    kept, distances, index, note = _neighbours(x, neighbours, needs_spares)
    with np.errstate(divide="ignore", invalid="ignore"):
        value = fit(distances[:, :neighbours])
    if not 0 < value < 1e12:
        raise Undefined("neighbours are equally far away, as on a grid")
    if not intervals:
        return Estimate(value, note=note)
    try:
        chance = dimension(shuffled_features(x[beside(x, kept)]), neighbours, fit).value
    except Undefined:
        chance = math.nan

    def on_part(rows: np.ndarray) -> float:
        own = np.flatnonzero(np.isin(kept, rows, kind="table"))
        with np.errstate(divide="ignore", invalid="ignore"):
            enough = len(own) > neighbours
            return np.log(fit(distances[among(own, index, neighbours)])) if enough else math.nan

    if influence is None:
        margin = from_quarters(on_part, len(x), REPEATS)
    else:
        of_kept, of_all = influence(distances), np.zeros(len(x))
        of_all[kept] = of_kept - of_kept.mean()
        margin = from_influence(of_all, _linked_variance(of_all[kept], index))
    return Estimate.around(value, margin.of_logarithm(value), chance, note)


def _neighbours(x: Array, k: int, spares: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray, str]:
    """The rows that repeat no other, their neighbours' distances and places, and a note."""

    def search() -> tuple[np.ndarray, np.ndarray]:
        points = x if len(kept) == len(x) else x[beside(x, kept)]
        return nearest(points, with_spares(k, len(kept)) if spares else k)

    kept = np.flatnonzero(first_equal(x) == np.arange(len(x)))
    distinct = len(kept)
    if distinct == 1:
        magnitude(x - x[0])
    require_samples(distinct, k + 1, "this estimate of dimension, counting repeats once,")
    distances, index = search()
    while (copies := _near_copies(distances, index)).any() and (~copies).sum() > k:
        kept = kept[~copies]
        distances, index = search()
    dropped = {"repeated": len(x) - distinct, "nearly repeated": distinct - len(kept)}
    note = "; ".join(f"{count} {kind} rows dropped" for kind, count in dropped.items() if count)
    return kept, distances, index, note


def _linked_variance(influence: np.ndarray, index: np.ndarray) -> float:
    """The variance of a sum over points, counting each one's covariance with its neighbours."""
    mutual = (index[index] == np.arange(len(index))[:, None, None]).any(axis=2)
    linked = (influence[:, None] * influence[index] * (2 - mutual)).sum()
    return float(influence @ influence + max(linked, 0))


def _near_copies(distances: np.ndarray, index: np.ndarray) -> np.ndarray:
    """The rows that repeat an earlier one but for noise, which would pass for a tiny dimension.

    A gap counts as noise if it is a thousandth of the usual one, and so small that no two of the
    samples should be that close. In d dimensions, a gap t times the usual one has a chance of t^d.
    """
    gaps = distances[:, 0]
    usual = np.quantile(gaps, 0.9)
    if not (small := gaps < NOISE * usual).any():
        return small
    with np.errstate(divide="ignore", invalid="ignore"):
        rough = math.log(2) / np.median(np.log(distances[~small, 1] / gaps[~small]))
        unlikely = len(gaps) * (gaps / usual) ** rough < NOISE**2
    return small & unlikely & (index[:, 0] < np.arange(len(gaps)))

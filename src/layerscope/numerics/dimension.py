"""What the nearest-neighbour estimators of dimension have in common."""

import math
from collections.abc import Callable

import numpy as np

from layerscope.errors import Undefined
from layerscope.numerics.arrays import Array, beside, magnitude, require_samples, shuffled_features
from layerscope.numerics.intervals import Z95, Estimate
from layerscope.numerics.neighbours import distinct_rows, nearest

NOISE = 1e-3
Fit = Callable[[np.ndarray, np.ndarray], tuple[float, float]]
"""From neighbour distances and indices (N x k) to a dimension and its relative standard error."""


def dimension(x: Array, neighbours: int, fit: Fit, with_chance: bool = False) -> Estimate:
    """Fit the distinct rows. Chance is the same fit after shuffling each feature on its own."""
    points = distinct_rows(x)
    if len(points) == 1:
        magnitude(x - x[0])
    require_samples(
        len(points), neighbours + 1, "this estimate of dimension, counting repeats once,"
    )
    distances, index = nearest(points, neighbours)
    distinct = len(points)
    while (copies := _near_copies(distances, index)).any() and (~copies).sum() > neighbours:
        points = points[beside(points, ~copies)]
        distances, index = nearest(points, neighbours)
    with np.errstate(divide="ignore", invalid="ignore"):
        value, error = fit(distances, index)
    if not 0 < value < 1e12:
        raise Undefined("neighbours are equally far away, as on a grid")
    chance = math.nan
    if with_chance:
        try:
            chance = dimension(shuffled_features(points), neighbours, fit).value
        except Undefined:
            chance = math.nan
    dropped = {"repeated": len(x) - distinct, "nearly repeated": distinct - len(points)}
    note = "; ".join(f"{count} {kind} rows dropped" for kind, count in dropped.items() if count)
    spread = math.exp(min(Z95 * error, 50))
    return Estimate(value, value / spread, value * spread, chance, note)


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


def linked_error(influence: np.ndarray, index: np.ndarray) -> float:
    """Standard error of a mean over points, counting each one's covariance with its neighbours."""
    centred = influence - influence.mean()
    mutual = (index[index] == np.arange(len(index))[:, None, None]).any(axis=2)
    linked = (centred[:, None] * centred[index] * (2 - mutual)).sum()
    return math.sqrt(centred @ centred + max(linked, 0)) / len(centred)

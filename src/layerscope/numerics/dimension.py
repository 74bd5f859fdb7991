"""What the nearest-neighbour estimators of dimension have in common."""

import math
from collections.abc import Callable

import numpy as np

from layerscope.errors import Undefined
from layerscope.numerics.arrays import Array, magnitude, require_samples, shuffled_features
from layerscope.numerics.intervals import Z95, Estimate
from layerscope.numerics.neighbours import distinct_rows, nearest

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
    with np.errstate(divide="ignore", invalid="ignore"):
        value, error = fit(*nearest(points, neighbours))
    if not 0 < value < 1e12:
        raise Undefined("neighbours are equally far away, as on a grid")
    chance = math.nan
    if with_chance:
        try:
            chance = dimension(shuffled_features(points), neighbours, fit).value
        except Undefined:
            chance = math.nan
    repeats = len(x) - len(points)
    note = f"{repeats} repeated rows dropped" if repeats else ""
    spread = math.exp(min(Z95 * error, 50))
    return Estimate(value, value / spread, value * spread, chance, note)


def linked_error(influence: np.ndarray, index: np.ndarray) -> float:
    """Standard error of a mean over points, counting each one's covariance with its neighbours."""
    centred = influence - influence.mean()
    mutual = (index[index] == np.arange(len(index))[:, None, None]).any(axis=2)
    linked = (centred[:, None] * centred[index] * (2 - mutual)).sum()
    return math.sqrt(centred @ centred + max(linked, 0)) / len(centred)

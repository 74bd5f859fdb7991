"""Intervals for differences and other functions of several rows, whose errors go together."""

from functools import cache

import numpy as np
import pandas as pd

from layerscope.numerics.error_patterns import SPLITS, as_directions, as_letters
from layerscope.numerics.intervals import Z95, t95

DRAWS = 2000
BOUNDS = ["value", "low", "high"]


class Perturbation:
    """Copies of rows' values, each moved within its interval as its error pattern says.

    A row without a pattern moves independently of all others.
    """

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def draws(self, rows: pd.DataFrame, searched: int = 1) -> np.ndarray:
        """The rows' values, and then the copies: (1 + draws) x rows.

        If the result is the most striking of `searched` candidates, the intervals widen so that
        they hold for all of them at once.
        """
        value, low, high = rows[BOUNDS].to_numpy(float).T
        directions = directions_of(rows)
        z, unknown = _along_splits() @ directions.T, ~directions.any(axis=1)
        z[:, unknown] = self._rng.standard_normal((DRAWS, unknown.sum()))
        # The splits estimate a correlation with as many degrees of freedom.
        z *= t95(SPLITS, searched) / Z95**2
        return np.vstack([value, value + z * np.where(z > 0, high - value, value - low)])


@cache
def _along_splits() -> np.ndarray:
    """Gaussian draws with an exact mean and covariance, so that few of them add little error."""
    half = np.linalg.qr(np.random.default_rng(1).standard_normal((DRAWS // 2, SPLITS)))[0]
    return np.vstack([half, -half]) * np.sqrt(len(half))


def directions_of(rows: pd.DataFrame) -> np.ndarray:
    """Release 0.1.0 stored no patterns."""
    return as_directions(list(rows.get("error_pattern", [""] * len(rows))))


def bounds(draws: np.ndarray) -> np.ndarray:
    """The value, and the low and high ends of its interval, from a result of `draws`."""
    low, high = np.quantile(draws[1:], [0.025, 0.975], axis=0)
    return np.array([draws[0], np.minimum(low, draws[0]), np.maximum(high, draws[0])])


def independent_seeds(rows: pd.DataFrame) -> int:
    """A comparison has a value for every two seeds, but those that share a seed err together."""
    counts = [rows[name].nunique() for name in ("seed", "seed_b") if name in rows]
    return min((count for count in counts if count > 1), default=1)


def across_seeds(each: np.ndarray, seeds: int, margin: float | None = None) -> np.ndarray:
    """The mean of the seeds' values and bounds, widened to hold Student's interval over seeds.

    `margin` is half that interval, if it is known from more than these values.
    """
    value, low, high = each.mean(axis=0)
    if seeds > 1:
        margin = t95(seeds - 1) * each[:, 0].std(ddof=1) / seeds**0.5 if margin is None else margin
        low, high = np.minimum(low, value - margin), np.maximum(high, value + margin)
    return np.array([value, low, high])


def group_means(rows: pd.DataFrame, groups: np.ndarray) -> pd.DataFrame:
    """The mean of each group of rows, numbered from 0, with its interval and error pattern.

    If a row has no pattern, the errors in its group are taken to be fully correlated.
    """

    def mean(numbers: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(sizes), *numbers.shape[1:]))
        np.add.at(sums, groups, numbers)
        return (sums.T / sizes).T

    sizes, directions = np.bincount(groups), directions_of(rows)
    numbers = rows[[*BOUNDS, "chance"]].to_numpy(float)
    widths = numbers[:, 2] - numbers[:, 1]
    value, low, high, chance = mean(numbers).T
    known = mean(~directions.any(axis=1) & (widths > 0)) == 0
    errors = mean(directions * widths[:, None])
    share = np.where(known, np.linalg.norm(errors, axis=1) / (high - low).clip(1e-300), 1)
    low, high = value - share * (value - low), value + share * (high - value)
    found = {"value": value, "low": low, "high": high, "chance": chance}
    return pd.DataFrame(found | {"error_pattern": as_letters(errors.T * known)})

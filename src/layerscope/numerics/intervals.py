"""Estimates with 95% intervals, and the general ways to get one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Z95 = 1.959963984540054
SPLITS = 6
FEWEST_TO_SPLIT = 8
"""Fewer independent samples than this get no interval from halves of them."""


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan
    chance: float = math.nan
    note: str = ""

    @classmethod
    def around(
        cls,
        value: float,
        margin: float,
        chance: float = math.nan,
        note: str = "",
        within: tuple[float, float] = (-math.inf, math.inf),
    ) -> "Estimate":
        low, high = np.clip([value - margin, value + margin], *within)
        return cls(float(value), float(low), float(high), float(chance), note)


@dataclass(frozen=True)
class Pairs:
    """A statistic of every two of L layers, as L x L matrices."""

    value: np.ndarray
    margin: np.ndarray | float = math.nan
    chance: np.ndarray | float = math.nan
    notes: Mapping[tuple[int, int], str] = field(default_factory=dict)
    within: tuple[float, float] = (0.0, 1.0)

    @property
    def numbers(self) -> np.ndarray:
        """L x L x 4: value, low, high and chance."""
        numbers = np.empty((*self.value.shape, 4))
        numbers[..., 0], numbers[..., 3] = self.value, self.chance
        numbers[..., 1] = np.maximum(self.value - self.margin, self.within[0])
        numbers[..., 2] = np.minimum(self.value + self.margin, self.within[1])
        return numbers


def t95(freedom: int) -> float:
    from scipy.special import stdtrit  # slow to import, and the plain functions never need it

    return float(stdtrit(freedom, 0.975))


def mean_of(values: np.ndarray, chance: float = math.nan, note: str = "") -> Estimate:
    """The mean of independent values, with Student's interval."""
    count = len(values)
    margin = t95(count - 1) * values.std(ddof=1) / count**0.5 if count > 1 else math.nan
    return Estimate.around(values.mean(), margin, chance, note)


def proportion(share: float, count: float, chance: float = math.nan, note: str = "") -> Estimate:
    """A share of `count` trials, with Wilson's interval.

    SciPy's takes only a whole number of successes, and some shares here are means of accuracies.
    """
    pull = Z95**2 / count
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    low, high = min(centre - margin, share), max(centre + margin, share)
    return Estimate(float(share), max(low, 0.0), min(high, 1.0), float(chance), note)


def split_half_margin(statistic: Callable[[np.ndarray], Any], count: int) -> np.ndarray:
    """Half the width of an interval for any statistic of a set of row indices.

    Two halves of a sample are independent and hold no duplicates, and their bias cancels in
    their difference. Half that difference has the full sample's standard error, if the variance
    falls as 1 / N. The margin goes around the full sample's value, not the halves' biased one.
    """
    rng, half = np.random.default_rng(0), count // 2
    orders = (rng.permutation(count) for _ in range(SPLITS))
    gaps = [
        np.subtract(statistic(rows[:half]), statistic(rows[half : 2 * half])) for rows in orders
    ]
    return t95(SPLITS) * np.sqrt(np.mean(np.square(gaps), axis=0)) / 2


def jackknife_margin(left_out: np.ndarray) -> float:
    """Half the width of a 95% interval, from the values with each group of samples left out."""
    groups = len(left_out)
    return t95(groups - 1) * math.sqrt((groups - 1) * left_out.var()) if groups > 1 else math.nan

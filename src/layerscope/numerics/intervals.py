"""Estimates with 95% intervals, and the general ways to get one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from layerscope.numerics.error_patterns import HALVINGS, as_letters, quarters, splits

Z95 = 1.959963984540054
NEARLY_ONE = 1 - 1e-6
"""Products in float32 cannot tell a higher correlation from 1."""
FEWEST = 8
"""Fewer independent samples than this get no interval."""
TOO_FEW = f"an interval needs at least {FEWEST} samples"
ONE_DECIDES = "no interval: one outlier decides the value"
NONE_ON_PARTS = "no interval: it has no value once a quarter of the samples is left out"


class Margin(NamedTuple):
    """How far a 95% interval reaches from its value. The fields may be arrays of one shape."""

    below: Any = math.nan
    above: Any = math.nan
    error_pattern: Any = ""
    note: Any = ""
    """Why there is no interval."""

    def of_logarithm(self, value: Any) -> Margin:
        """The margin of a positive value, if this is that of its logarithm."""
        below, above = -np.expm1(-self.below), np.expm1(np.minimum(self.above, 50))
        return self._replace(below=value * below, above=value * above)

    def of_fisher_z(self, value: Any) -> Margin:
        """The margin of a correlation, if this is that of its Fisher transform."""
        z = fisher_z(value)
        below, above = np.tanh(z) - np.tanh(z - self.below), np.tanh(z + self.above) - np.tanh(z)
        return self._replace(below=below, above=above)

    def at(self, index: Any) -> Margin:
        return Margin(*(each[index] if np.ndim(each) else each for each in self))


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan
    chance: float = math.nan
    note: str = ""
    error_pattern: str = ""

    @classmethod
    def around(
        cls,
        value: float,
        margin: Margin,
        chance: float = math.nan,
        note: str = "",
        within: tuple[float, float] = (-math.inf, math.inf),
    ) -> Estimate:
        low, high = np.clip([value - margin.below, value + margin.above], *within).tolist()
        note = note if math.isnan(value) else joined(note, str(margin.note))
        return cls(float(value), low, high, float(chance), note, str(margin.error_pattern))


@dataclass(frozen=True)
class Pairs:
    """A statistic of every two of L layers, as L x L matrices."""

    value: np.ndarray
    margin: Margin = field(default_factory=Margin)
    chance: np.ndarray | float = math.nan
    notes: Mapping[tuple[int, int], str] = field(default_factory=dict)
    within: tuple[float, float] = (0.0, 1.0)

    @property
    def numbers(self) -> np.ndarray:
        """L x L x 4: value, low, high and chance."""
        numbers = np.empty((*self.value.shape, 4))
        numbers[..., 0], numbers[..., 3] = self.value, self.chance
        numbers[..., 1] = np.maximum(self.value - self.margin.below, self.within[0])
        numbers[..., 2] = np.minimum(self.value + self.margin.above, self.within[1])
        return numbers

    def estimate(self, a: int, b: int) -> Estimate:
        chance = np.broadcast_to(self.chance, self.value.shape)[a, b]
        note = self.notes.get((a, b), "")
        return Estimate.around(self.value[a, b], self.margin.at((a, b)), chance, note, self.within)


def triangle_places(size: int) -> np.ndarray:
    """For each cell of a symmetric matrix, its place in the upper triangle with the diagonal."""
    places, (a, b) = np.empty((size, size), int), np.triu_indices(size)
    places[a, b] = places[b, a] = np.arange(len(a))
    return places


def fisher_z(correlation: Any) -> Any:
    """The scale on which a correlation's variance hardly depends on its size."""
    return np.arctanh(np.clip(correlation, -NEARLY_ONE, NEARLY_ONE))


def joined(*notes: str) -> str:
    return "; ".join(filter(None, notes))


def t95(freedom: Any, searched: int = 1) -> Any:
    """Student's quantile for an interval that holds for this many candidates at once."""
    from scipy.special import stdtrit  # slow to import, and the plain functions never need it

    return stdtrit(freedom, 1 - 0.025 / searched)


def from_influence(
    influence: np.ndarray, variance: Any = None, weights: np.ndarray | None = None
) -> Margin:
    """The margin of a statistic, from how far each sample raises it: samples x any shape.

    The variance is the jackknife's, unless a better one is given. If `weights` are given, each
    sample stands for that many.

    Under heavy tails a few samples make up the variance. It is then uncertain itself, which
    Satterthwaite's degrees of freedom allow for, and it rises with the value, which the
    acceleration of Efron's BCa interval allows for.
    """
    weights = np.ones(len(influence)) if weights is None else weights
    count, shape = weights.sum(), influence.shape[1:]
    if count < FEWEST:
        return Margin(note=TOO_FEW)
    each = influence.reshape(len(influence), -1)
    each = each - weights @ each / count
    squares = each * each
    total = weights @ squares
    shares = squares / total.clip(1e-300)
    freedom = 1 / (weights @ (shares * shares)).clip(1 / (count - 1))
    acceleration = weights @ (shares * each) / np.sqrt(total.clip(1e-300)) / 6
    error = np.sqrt(total * count / (count - 1) if variance is None else np.ravel(variance))
    reach = acceleration + np.outer([-1, 1], t95(freedom))
    ends = error * reach / (1 - acceleration * reach) ** 2
    # Without its most influential sample, the value would leave the interval that the rest give.
    largest = shares.max(axis=0)
    decided = (largest > Z95**2 * (1 - largest)) & (error > 1e-6)
    ends[:, decided] = np.nan
    patterns = as_letters((splits(len(each)) * np.sqrt(weights)) @ each)
    fields = -ends[0], ends[1], np.where(decided, "", patterns), np.where(decided, ONE_DECIDES, "")
    return Margin(*(field.reshape(shape) for field in fields))


def from_quarters(statistic: Callable[[np.ndarray], Any], count: int, repeats: int = 3) -> Margin:
    """The margin of any statistic of a set of row indices, or of an array of such statistics.

    This is the jackknife with each quarter of the samples left out in turn, repeated on several
    partitions. Leaving out single samples would take too long, and overstates the variance of a
    statistic that is not smooth. Leaving out halves understates it where the value depends much on
    the number of samples.
    """
    if count < FEWEST:
        return Margin(note=TOO_FEW)
    errors = []
    for quarter in quarters(count)[:repeats]:
        without = np.array([statistic(np.flatnonzero(quarter != each)) for each in range(4)])
        with np.errstate(invalid="ignore"):
            errors += list(np.tensordot(HALVINGS, without - without[0], 1) * -3 / 4)
    margin = t95(len(errors)) * np.sqrt(np.mean(np.square(errors), axis=0))
    known = np.isfinite(margin)
    beyond_rounding = known & (margin > 1e-6 * np.abs(without[0]))
    margin = np.where(known, margin, np.nan)
    patterns = as_letters(np.where(beyond_rounding, errors, 0))
    return Margin(margin, margin, patterns, np.where(known, "", NONE_ON_PARTS))


def mean_of_samples(values: np.ndarray, chance: float = math.nan, note: str = "") -> Estimate:
    """The mean of one value per sample. A sample without a value keeps its place."""
    known = np.isfinite(values)
    mean = values[known].mean()
    influence = np.where(known, values - mean, 0) / known.sum()
    margin = from_influence(influence) if known.sum() >= FEWEST else Margin(note=TOO_FEW)
    return Estimate.around(mean, margin, chance, note)


def mean_of(values: np.ndarray, chance: float = math.nan, note: str = "") -> Estimate:
    """The mean of a few independent values, such as one per seed, with Student's interval."""
    count = len(values)
    margin = t95(count - 1) * values.std(ddof=1) / count**0.5 if count > 1 else math.nan
    return Estimate.around(values.mean(), Margin(margin, margin), chance, note)


def proportion(share: float, count: float, chance: float = math.nan, note: str = "") -> Estimate:
    """A share of `count` trials, with Wilson's interval.

    SciPy's takes only a whole number of successes, and some shares here are means of accuracies.
    """
    pull = Z95**2 / count
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    low, high = min(centre - margin, share), max(centre + margin, share)
    return Estimate(float(share), max(low, 0.0), min(high, 1.0), float(chance), note)


def accuracy_of(
    right: np.ndarray, chance: float = math.nan, note: str = "", inflation: float = 1
) -> Estimate:
    """The share of samples that are right, with Wilson's interval.

    Its variance is `inflation` times what independent trials would give.
    """
    found = proportion(right.mean(), len(right) / inflation, chance, note)
    pattern = as_letters(splits(len(right)) @ (right - right.mean()))
    return found._replace(error_pattern=str(pattern))


def jackknife_margin(left_out: np.ndarray) -> float:
    """Half the width of a 95% interval, from the values with each group of samples left out."""
    groups = len(left_out)
    return t95(groups - 1) * math.sqrt((groups - 1) * left_out.var()) if groups > 1 else math.nan

"""Summaries of a layer's spectrum, with intervals from leaving out each sample in turn.

Leaving a sample out takes a matrix of rank one from X^T X. That multiplies det(X^T X + s) by a
factor that is known for every s, and integrals of its logarithm over s give the summaries without
any new decomposition.
"""

import math
from collections.abc import Callable

import numpy as np

from layerscope.numerics.arrays import host
from layerscope.numerics.intervals import Margin, from_influence
from layerscope.numerics.principal import Principal

TINY = 1e-12
SHIFTS = np.exp(np.arange(-40.0, 40.0))
"""The values of s, evenly spaced in their logarithm, at which the integrals are summed."""
ALPHA_RANKS = np.arange(11, 101)
FEWEST_FOR_ALPHA = 20


def entropy(p: np.ndarray) -> float:
    return float(-(p * np.log(p)).sum())


def alpha(p: np.ndarray) -> float:
    if len(p) < FEWEST_FOR_ALPHA:
        return math.nan
    return float(np.log(p) @ _alpha_weights(len(p)))


def _alpha_weights(count: int) -> np.ndarray:
    """Minus the slope of a weighted least-squares line is a weighted sum of the heights."""
    ranks, weights = ALPHA_RANKS[count >= ALPHA_RANKS], np.zeros(count)
    x = np.log(ranks) - np.average(np.log(ranks), weights=1 / ranks)
    weights[ranks - 1] = -x / ranks / (x * x / ranks).sum()
    return weights


SUMMARIES: dict[str, Callable[[np.ndarray], float]] = {
    "effective_rank": lambda p: np.exp(entropy(p)),
    "entropy": entropy,
    "participation_ratio": lambda p: 1 / (p @ p),
    "stable_rank": lambda p: 1 / p[0],
    "anisotropy": lambda p: p[0],
    "flatness": lambda p: len(p) * np.exp(np.log(p).mean()),
    "alpha": alpha,
}
"""Each is a function of the components' shares of the variance, largest first."""


def summary(name: str, energies: np.ndarray) -> float:
    return float(SUMMARIES[name](energies / energies.sum()))


def rankme(energies: np.ndarray) -> float:
    return summary("effective_rank", np.sqrt(energies))


def margins(components: Principal) -> dict[str, Margin]:
    """The margin of each summary of a centred layer. The largest eigenvalue, and those that
    `alpha` fits, are followed to first order."""
    p, count = components.energies / components.energies.sum(), len(components.x)
    leverage = _leverages(components) * count / (count - 1)  # the mean moves too
    own = leverage @ p
    rest = (1 - own).clip(TINY)
    change = (_log_factors(p, leverage) + own[:, None] / (1 + SHIFTS)) @ SHIFTS + own
    entropies = (entropy(p) + change) / rest + np.log(rest)
    squares = p @ p - 2 * leverage @ p**2 + own**2
    largest = p[0] * (1 - leverage[:, 0]).clip(TINY) / rest
    # A sample that alone spans a direction takes one eigenvalue with it.
    left = 1 - leverage.sum(axis=1)
    alone = left < 1e-6
    volume = np.log(p).sum() + np.log(np.where(alone, leverage @ (1 / p), left))
    size = (len(p) - alone).clip(1)
    logarithms = {
        "effective_rank": entropies,
        "participation_ratio": np.log(rest**2 / squares.clip(TINY**2)),
        "stable_rank": -np.log(largest),
        "anisotropy": np.log(largest),
        "flatness": volume / size - np.log(rest / size),
    }
    slopes = leverage @ _alpha_weights(len(p)) if len(p) >= FEWEST_FOR_ALPHA else 0 * own
    every = from_influence(np.column_stack([*(-each for each in logarithms.values()), slopes]))
    found = {name: every.at(i).of_logarithm(summary(name, p)) for i, name in enumerate(logarithms)}
    return found | {"entropy": every.at(0), "alpha": every.at(-1)}


def rankme_margin(components: Principal) -> Margin:
    p = components.energies / components.energies.sum()
    factors, weights = _log_factors(p, _leverages(components)), np.sqrt(SHIFTS) / (2 * math.pi)
    total = (np.sqrt(p).sum() + factors @ weights).clip(TINY)
    weighted = np.sqrt(p) @ np.log(p) + factors @ (weights * (2 + np.log(SHIFTS)))
    return from_influence(weighted / 2 / total - np.log(total)).of_logarithm(rankme(p))


def _leverages(components: Principal) -> np.ndarray:
    """Each sample's share of each component: N x components."""
    return host(components.whitened(len(components.energies))) ** 2


def _log_factors(p: np.ndarray, leverage: np.ndarray) -> np.ndarray:
    """The change in log det(X^T X + s) if a sample is left out: N x shifts."""
    return np.log1p(-(leverage @ (p[:, None] / (p[:, None] + SHIFTS))).clip(0, 1 - TINY))

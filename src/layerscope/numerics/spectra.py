"""Summaries of a covariance spectrum, with intervals from each sample's influence on it."""

from collections.abc import Callable

import numpy as np

from layerscope.numerics.arrays import host
from layerscope.numerics.intervals import FEWEST, TOO_FEW, Margin, from_influence
from layerscope.numerics.principal import Principal

TINY = 1e-12


def entropy(p: np.ndarray) -> float:
    return float(-(p * np.log(p)).sum())


SUMMARIES: dict[str, Callable[[np.ndarray], float]] = {
    "effective_rank": lambda p: np.exp(entropy(p)),
    "entropy": entropy,
    "participation_ratio": lambda p: 1 / (p @ p),
    "stable_rank": lambda p: 1 / p[0],
    "anisotropy": lambda p: p[0],
    "flatness": lambda p: len(p) * np.exp(np.log(p).mean()),
}
"""Each is a function of the components' shares of the variance, largest first."""


def summary(name: str, energies: np.ndarray) -> float:
    return float(SUMMARIES[name](energies / energies.sum()))


def margins(components: Principal) -> dict[str, Margin]:
    """The jackknife margin of each summary of a centred layer's spectrum."""
    p, found = components.energies / components.energies.sum(), {}
    if len(components.x) < FEWEST:
        return dict.fromkeys(SUMMARIES, Margin(note=TOO_FEW))
    for name, logarithms in _without_each_sample(p, leverages(components)).items():
        found[name] = from_influence(-logarithms).of_logarithm(summary(name, p))
    rank = summary("effective_rank", p)
    below, above = -np.log1p(-found["effective_rank"].below / rank), found["effective_rank"].above
    found["entropy"] = found["effective_rank"]._replace(below=below, above=np.log1p(above / rank))
    return found


def leverages(components: Principal) -> np.ndarray:
    """The share of each component's variance that goes if a sample is left out: N x components."""
    whitened = host(components.whitened(len(components.energies)))
    return whitened**2 * len(whitened) / (len(whitened) - 1)


def _without_each_sample(p: np.ndarray, leverage: np.ndarray) -> dict[str, np.ndarray]:
    """The logarithm of each summary, with no new decomposition.

    Leaving a sample out takes a matrix of rank one from the covariance C. That multiplies
    det(C + s) by 1 - sum(leverage p / (p + s)), and the integral of log det(C + s) over s gives the
    entropy. The largest eigenvalue is followed to first order.
    """
    own = leverage @ p
    rest, shifts = (1 - own).clip(TINY), np.exp(np.arange(-30.0, 20.0))
    factors = np.log1p(-(leverage @ (p[:, None] / (p[:, None] + shifts))).clip(0, 1 - TINY))
    change = (factors + own[:, None] / (1 + shifts)) @ shifts + own
    squares = p @ p - 2 * leverage @ p**2 + own**2
    largest = p[0] * (1 - leverage[:, 0]).clip(TINY) / rest
    # A sample that alone spans a direction takes one eigenvalue with it.
    left = 1 - leverage.sum(axis=1)
    alone = left < 1e-6
    volume = np.log(p).sum() + np.log(np.where(alone, leverage @ (1 / p), left))
    size = (len(p) - alone).clip(1)
    return {
        "effective_rank": (entropy(p) + change) / rest + np.log(rest),
        "participation_ratio": np.log(rest**2 / squares.clip(TINY**2)),
        "stable_rank": -np.log(largest),
        "anisotropy": np.log(largest),
        "flatness": volume / size - np.log(rest / size),
    }

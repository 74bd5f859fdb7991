"""Summaries of a covariance spectrum, with intervals from each sample's influence on it."""

from collections.abc import Callable

import numpy as np

from layerscope.numerics.arrays import Array, host
from layerscope.numerics.intervals import Z95
from layerscope.numerics.principal import Principal


def entropy(p: np.ndarray) -> float:
    return float(-(p * np.log(p)).sum())


SUMMARIES: dict[str, tuple[Callable[[np.ndarray], float], Callable[[np.ndarray], np.ndarray]]] = {
    # name: (its value, its gradient), both of the shares p, largest first
    "effective_rank": (lambda p: np.exp(entropy(p)), lambda p: -np.exp(entropy(p)) * np.log(p)),
    "entropy": (entropy, lambda p: -np.log(p)),
    "participation_ratio": (lambda p: 1 / (p @ p), lambda p: -2 * p / (p @ p) ** 2),
    "stable_rank": (lambda p: 1 / p[0], lambda p: -np.eye(1, len(p))[0] / p[0] ** 2),
    "anisotropy": (lambda p: p[0], lambda p: np.eye(1, len(p))[0]),
    "flatness": (
        lambda p: len(p) * np.exp(np.log(p).mean()),
        lambda p: np.exp(np.log(p).mean()) / p,
    ),
}


def summary(name: str, energies: np.ndarray) -> float:
    return float(SUMMARIES[name][0](energies / energies.sum()))


def margins(components: Principal) -> dict[str, float]:
    """Half the width of the 95% interval of each summary of the spectrum.

    Each eigenvalue is a sum of the samples' squared scores on its component. The delta method
    turns the variance of those sums into that of the summary.
    """
    total = components.energies.sum()
    p, scores = components.energies / total, components.scores(len(components.energies))
    squares: Array = host(scores * scores) / total
    found = {}
    for name, (_, gradient) in SUMMARIES.items():
        slope = gradient(p)
        found[name] = Z95 * float(np.linalg.norm(squares @ (slope - slope @ p)))
    return found

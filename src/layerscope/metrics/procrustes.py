"""How different are the shapes of two layers, once one is rotated to fit the other as well as it
can? The answer is an angle in radians. It is a distance: 0 means the same shape, and unrelated
layers lie near the chance level.

For centred layers X and Y, the Procrustes angle (Williams et al., 2021) is

    arccos(nuclear norm of X^T Y / (|X| |Y|)).

The chance level is the value after one layer's rows are shuffled. The interval is estimated with
the influence function. When the angle is near its chance level, the interval is narrowed by a
factor that was calibrated in simulations.
"""

import math
from itertools import combinations

import numpy as np

from layerscope.metrics.interface.declaration import Metric, pair_figures
from layerscope.metrics.interface.pairs import PairTable, per_pair
from layerscope.metrics.interface.view import View
from layerscope.numerics.arrays import (
    Array,
    beside,
    centred,
    host,
    namespace,
    require_samples,
    row_dots,
    single,
)
from layerscope.numerics.intervals import Z95, Pairs
from layerscope.numerics.parallel import side_by_side
from layerscope.numerics.principal import narrowed, singular_values

METRIC = Metric(__name__, "pairs", pair_figures("procrustes", "Procrustes angle"))

NOISE_SHARE = 4 / math.pi**2
"""For unrelated layers, about this share of the variance that influence predicts is real. The
share rises to 1 above chance, at a rate set by simulation."""


def measure(view: View) -> PairTable:
    def compare(layers: list[Array]) -> list[Pairs]:
        places = list(combinations(range(len(layers)), 2))

        def of_pair(place: tuple[int, int]) -> tuple[float, float, float]:
            x, y = sorted((layers[i] for i in place), key=lambda layer: layer.shape[1])
            return with_interval(x, y) if view.intervals else (cosine(x, y), math.nan, math.nan)

        found = np.stack(
            [np.eye(len(layers)), np.zeros((len(layers),) * 2), np.full((len(layers),) * 2, np.nan)]
        )
        for (a, b), numbers in zip(places, side_by_side(of_pair, places, layers[0]), strict=True):
            found[:, a, b] = found[:, b, a] = numbers
        angle, chance = np.arccos(found[[0, 2]].clip(0, 1))
        return [Pairs(angle, found[1] / np.sin(angle).clip(1e-4), chance, within=(0, math.pi / 2))]

    return per_pair(view, ["procrustes"], prepare, compare, held=lambda n, d: 8 * n * min(n, d))


def prepare(x: Array) -> Array:
    require_samples(len(x), 3, "the Procrustes angle")
    y = narrowed(centred(x))
    return y / namespace(y).linalg.norm(y)


def cosine(x: Array, y: Array) -> float:
    return float(singular_values(x.T @ y).sum())


def with_interval(x: Array, y: Array) -> tuple[float, float, float]:
    """The cosine, its margin from each sample's influence, and its chance level."""
    xp, cross = namespace(x), x.T @ y
    squares, vectors = xp.linalg.eigh(cross @ cross.T)
    singular = squares.clip(0) ** 0.5
    value = float(singular.sum())
    x, y, cross, vectors = map(single, (x, y, cross, vectors))
    inverse = single(1 / singular.clip(1e-5 * value + 1e-30))
    rotation = (vectors * inverse) @ (vectors.T @ cross)
    influence = host(row_dots(x @ rotation, y) - value / 2 * (row_dots(x, x) + row_dots(y, y)))
    chance = cosine(x, y[beside(y, np.random.default_rng(0).permutation(len(y)))])
    real = 1 - (1 - NOISE_SHARE) * min(chance / max(value, 1e-30), 1) ** 6
    return value, Z95 * math.sqrt(real * len(x) * influence.var()), chance

"""How different are the shapes of two layers, once one is rotated to fit the other as well as it
can? The answer is an angle in radians. It is a distance: 0 means the same shape, and unrelated
layers lie near the chance level.

For centred layers X and Y, the Procrustes angle (Williams et al., 2021) is

    arccos(nuclear norm of X^T Y / (|X| |Y|)).

The chance level is the value after one layer's rows are shuffled. The interval comes from the
jackknife with the rotation held fixed.
"""

import math
from itertools import combinations_with_replacement

import numpy as np

from layerscope.metrics.interface.declaration import Metric, pair_figures
from layerscope.metrics.interface.pairs import PairTable, per_pair
from layerscope.metrics.interface.view import View
from layerscope.numerics.arrays import (
    Array,
    beside,
    centred,
    double,
    host,
    namespace,
    require_samples,
    row_dots,
    single,
)
from layerscope.numerics.intervals import NEARLY_ONE, Margin, Pairs, from_influence, triangle_places
from layerscope.numerics.parallel import side_by_side
from layerscope.numerics.principal import narrowed, singular_values

METRIC = Metric(__name__, "pairs", pair_figures("procrustes", "Procrustes angle"))

NOISE_SCALE = 2 / math.pi
"""The nuclear norm of a large square Gaussian matrix has this share of the standard deviation
that its gradient predicts (Johansson, 1998). It applies to a pair that is no closer than chance."""


def measure(view: View) -> PairTable:
    def compare(layers: list[Array]) -> list[Pairs]:
        size, count = len(layers), len(layers[0])

        def of_pair(place: tuple[int, int]) -> tuple[float, float, np.ndarray]:
            if place[0] == place[1]:
                return 1.0, math.nan, np.zeros(count)
            x, y = sorted((layers[i] for i in place), key=lambda layer: layer.shape[1])
            return with_influence(x, y) if view.intervals else (cosine(x, y), math.nan, np.zeros(0))

        found = side_by_side(of_pair, combinations_with_replacement(range(size), 2), layers[0])
        values, chances, influences = zip(*found, strict=True)
        angles, levels = np.arccos(np.clip([values, chances], 0, 1))[:, triangle_places(size)]
        margin = Margin()
        if view.intervals:
            margin = from_influence(np.transpose(influences)).at(triangle_places(size))
            below, above, _, _ = margin = margin.of_logarithm(angles)
            scale = np.where(levels < angles + above, NOISE_SCALE, 1)
            margin = margin._replace(below=scale * below, above=scale * above)
        return [Pairs(angles, margin, levels, within=(0, math.pi / 2))]

    return per_pair(view, ["procrustes"], prepare, compare, held=lambda n, d: 8 * n * min(n, d))


def prepare(x: Array) -> Array:
    require_samples(len(x), 3, "the Procrustes angle")
    y = narrowed(centred(x))
    return y / namespace(y).linalg.norm(y)


def cosine(x: Array, y: Array) -> float:
    return float(singular_values(x.T @ y).sum())


def with_influence(x: Array, y: Array) -> tuple[float, float, np.ndarray]:
    """The cosine, its chance level, and how far each sample raises the angle's logarithm."""
    xp, cross = namespace(x), x.T @ y
    squares, vectors = xp.linalg.eigh(cross @ cross.T)
    singular = squares.clip(0) ** 0.5
    value = float(singular.sum())
    x, y, cross, vectors = map(single, (x, y, cross, vectors))
    inverse = single(1 / singular.clip(1e-5 * value + 1e-30))
    rotation = (vectors * inverse) @ (vectors.T @ cross)
    in_x, in_y, shared = (host(double(row_dots(*ab))) for ab in ((x, x), (y, y), (x @ rotation, y)))
    without = (value - shared) / np.sqrt(((1 - in_x) * (1 - in_y)).clip(1e-12))
    chance = cosine(x, y[beside(y, np.random.default_rng(0).permutation(len(y)))])
    return value, chance, -np.log(np.arccos(without.clip(0, NEARLY_ONE)))

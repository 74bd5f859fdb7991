"""The Procrustes angle (Williams et al., 2021), in radians: a distance, so 0 is the same shape.

For centred layers X and Y it is arccos(|X^T Y|_* / (|X|_F |Y|_F)), the angle that remains after
the best rotation or reflection. Chance reorders one layer's samples.
"""

import math
from collections.abc import Iterator
from itertools import combinations_with_replacement

import numpy as np

from layerscope.measuring import Pairs, Row, View, per_pair
from layerscope.numerics.arrays import Array, beside, centred, host, namespace, require_samples
from layerscope.numerics.intervals import split_half_margin
from layerscope.numerics.principal import narrowed, singular_values


def measure(view: View) -> Iterator[Row]:
    def compare(layers: list[Array]) -> list[Pairs]:
        value, count = angles(layers, layers), len(layers[0])
        np.fill_diagonal(value, 0)
        if not view.intervals or count < 8:
            return [Pairs(value)]

        def of_part(rows: np.ndarray) -> np.ndarray:
            parts = [x[beside(x, rows)] for x in layers]
            parts = [x - x.mean(axis=0) for x in parts]
            return angles(parts, parts)

        order = beside(layers[0], np.random.default_rng(0).permutation(count))
        chance = angles(layers, [x[order] for x in layers])
        return [Pairs(value, split_half_margin(of_part, count), chance, within=(0, math.pi / 2))]

    return per_pair(view.layers, ["procrustes"], prepare, compare)


def prepare(x: Array) -> Array:
    require_samples(len(x), 3, "the Procrustes angle")
    return narrowed(centred(x))


def angles(first: list[Array], second: list[Array]) -> np.ndarray:
    xp, cosines = namespace(first[0]), np.ones((len(first), len(first)))
    norms = [float(host(xp.linalg.norm(x))) or math.nan for x in first]
    for a, b in combinations_with_replacement(range(len(first)), 2):
        if first[a] is not second[b]:
            cross = first[a].T @ second[b]
            nuclear = singular_values(cross if len(cross) <= len(cross.T) else cross.T).sum()
            cosines[a, b] = cosines[b, a] = nuclear / (norms[a] * norms[b])
    return np.arccos(cosines.clip(0, 1))

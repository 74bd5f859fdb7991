"""Mutual k-nearest neighbours (Huh et al., 2024), with Euclidean distances.

The share of a sample's k nearest neighbours in one layer that are also among its k nearest in
the other, averaged over samples. Chance is k / (N - 1).
"""

from itertools import combinations

import numpy as np

from layerscope.measuring import View
from layerscope.numerics.dimension import linked_error
from layerscope.numerics.intervals import Z95
from layerscope.numerics.neighbours import nearest
from layerscope.pairs import Pairs, PairTable, per_pair


def measure(view: View, neighbours: int) -> PairTable:
    return per_pair(
        view,
        ["mutual_knn"],
        lambda x: nearest(x, neighbours)[1],
        compare,
        held=lambda n, _: 8 * n * neighbours,
    )


def compare(indices: list[np.ndarray]) -> list[Pairs]:
    count, k = indices[0].shape
    value, margin = np.eye(len(indices)), np.zeros((len(indices), len(indices)))
    for a, b in combinations(range(len(indices)), 2):
        both = np.sort(np.hstack([indices[a], indices[b]]), axis=1)
        shared = (both[:, 1:] == both[:, :-1]).sum(axis=1) / k
        value[a, b] = value[b, a] = shared.mean()
        margin[a, b] = margin[b, a] = Z95 * linked_error(shared, indices[a])
    return [Pairs(value, margin, k / (count - 1))]

"""Does a sample have the same nearest neighbours in two layers? The value is the share of its k
neighbours that both layers agree on, averaged over samples. The chance level is k / (N - 1).

The measure is from Huh et al. (2024). They use cosine distance, and we use Euclidean distance.
Distances that differ by less than float32's rounding count as ties. The interval accounts for the
correlation between neighbouring samples.
"""

from itertools import combinations

import numpy as np

from layerscope.metrics.interface.declaration import Metric, NeighbourSettings, pair_figures
from layerscope.metrics.interface.pairs import PairTable, per_pair
from layerscope.metrics.interface.view import View
from layerscope.numerics.dimension import linked_error
from layerscope.numerics.intervals import Z95, Pairs
from layerscope.numerics.neighbours import nearest

METRIC = Metric(
    __name__,
    "pairs",
    pair_figures("mutual_knn", "Mutual k-NN"),
    NeighbourSettings,
    within={"mutual_knn": (0, 1)},
)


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

"""Does a sample have the same nearest neighbours in two layers? The value is the share of its k
neighbours that both layers agree on, averaged over samples. The chance level is k / (N - 1).

The measure is from Huh et al. (2024). They use cosine distance, and we use Euclidean distance.
Distances that differ by less than float32's rounding count as ties.
"""

from itertools import combinations

import numpy as np

from layerscope.metrics.interface.declaration import Metric, NeighbourSettings, pair_figures
from layerscope.metrics.interface.pairs import PairTable, per_pair
from layerscope.metrics.interface.view import View
from layerscope.numerics.arrays import Array
from layerscope.numerics.intervals import Margin, Pairs, from_quarters
from layerscope.numerics.neighbours import among, nearest, with_spares

METRIC = Metric(
    __name__,
    "pairs",
    pair_figures("mutual_knn", "Mutual k-NN"),
    NeighbourSettings,
    within={"mutual_knn": (0, 1)},
)


def measure(view: View, neighbours: int) -> PairTable:
    def search(x: Array) -> np.ndarray:
        return nearest(x, with_spares(neighbours, len(x)) if view.intervals else neighbours)[1]

    def compare(indices: list[np.ndarray]) -> list[Pairs]:
        def on_part(rows: np.ndarray) -> np.ndarray:
            return agreement([index[among(rows, index, neighbours)] for index in indices])

        count, value = len(indices[0]), agreement([index[:, :neighbours] for index in indices])
        margin = from_quarters(on_part, count) if view.intervals else Margin()
        return [Pairs(value, margin, neighbours / (count - 1))]

    return per_pair(view, ["mutual_knn"], search, compare, lambda n, _: 24 * n * neighbours)


def agreement(indices: list[np.ndarray]) -> np.ndarray:
    """The share of common neighbours, for every two layers' lists of them."""
    shares = np.eye(len(indices))
    for a, b in combinations(range(len(indices)), 2):
        both = np.sort(np.hstack([indices[a], indices[b]]).astype(np.int32), axis=1)
        common = np.count_nonzero(both[:, 1:] == both[:, :-1])
        shares[a, b] = shares[b, a] = common / indices[a].size
    return shares

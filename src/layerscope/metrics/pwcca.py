"""How well can one layer's high-variance directions be recovered linearly from another layer? PWCCA
is 1 if they can be recovered exactly. Unlike SVCCA, it counts a direction by its importance in
`layer_a`, so it is not symmetric.

This is projection-weighted CCA (Morcos et al., 2018), on the subspaces that `svcca` keeps. Each
canonical correlation is weighted by `sum_j |h . x_j|`, for its canonical variate h and the columns
`x_j` of `layer_a`. The chance level is the value after the other layer's rows are shuffled.
"""

from dataclasses import replace

import numpy as np

from layerscope.metrics.interface.declaration import Metric, SubspaceSettings, pair_figures
from layerscope.metrics.interface.pairs import PairTable, per_pair
from layerscope.metrics.interface.view import View
from layerscope.numerics.arrays import beside, host, namespace
from layerscope.numerics.intervals import Pairs
from layerscope.numerics.principal import cross_products
from layerscope.numerics.subspaces import Subspace, Truncation

METRIC = Metric(
    __name__, "pairs", pair_figures("pwcca", "PWCCA"), SubspaceSettings, within={"pwcca": (0, 1)}
)


def measure(view: View, variance: float, max_components: int | None) -> PairTable:
    cut = Truncation(variance, max_components, view.intervals, keep_features=True)

    def compare(spaces: list[Subspace]) -> list[Pairs]:
        return [cut.pairs(spaces, weighted_correlations, chances)]

    return per_pair(view, ["pwcca"], cut.subspace, compare, cut.held)


def weighted_correlations(
    spaces: list[Subspace], others: list[Subspace] | None = None
) -> np.ndarray:
    count, sizes = len(spaces), np.array([space.basis.shape[1] for space in spaces])
    cross = cross_products([space.basis for space in spaces + (others or [])])
    values = np.zeros((count, count))
    for a, space in enumerate(spaces):
        own = cross[a, -count:, : sizes[a]]
        squares, variates = namespace(own).linalg.eigh(own @ own.mT)
        weights = host(abs(variates.mT @ space.features[: sizes[a]]).sum(axis=-1))
        weights = weights * (np.arange(sizes[a], 0, -1) <= sizes[:, None])  # only min(k1, k2) exist
        values[a] = (weights * np.sqrt(host(squares).clip(0, 1))).sum(axis=1) / weights.sum(
            axis=1
        ).clip(1e-300)
    return values


def chances(spaces: list[Subspace]) -> np.ndarray:
    rng, first = np.random.default_rng(0), spaces[0].basis
    orders = (beside(first, rng.permutation(len(first))) for _ in range(4))
    return np.mean(
        [
            weighted_correlations(spaces, [replace(s, basis=s.basis[order]) for s in spaces])
            for order in orders
        ],
        axis=0,
    )

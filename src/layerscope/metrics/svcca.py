"""Do two layers contain the same main directions, however much variance each gives them? SVCCA is 1
if they do. Its chance level grows with the number of directions kept and falls with the number of
samples.

This is singular vector canonical correlation analysis (Raghu et al., 2017). Each layer is centred
and reduced to the k principal components that explain `variance` of it, at most `max_components`.
The value is the mean of the min(k1, k2) canonical correlations between the two subspaces. The code
of the TGO-II paper also cuts both sides to the smaller k, which we do not.

If k1 + k2 exceeds N - 1, some correlations are 1 by construction, and the value is undefined. The
chance level is the mean for two random subspaces of the same sizes.
"""

from functools import cache

import numpy as np

from layerscope.metrics.interface.declaration import Metric, SubspaceSettings, pair_figures
from layerscope.metrics.interface.pairs import PairTable, per_pair
from layerscope.metrics.interface.view import View
from layerscope.numerics.intervals import Pairs
from layerscope.numerics.principal import cross_products, singular_values
from layerscope.numerics.subspaces import Subspace, Truncation

METRIC = Metric(
    __name__, "pairs", pair_figures("svcca", "SVCCA"), SubspaceSettings, within={"svcca": (0, 1)}
)


def measure(view: View, variance: float, max_components: int | None) -> PairTable:
    cut = Truncation(variance, max_components, view.intervals)

    def compare(spaces: list[Subspace]) -> list[Pairs]:
        return [cut.pairs(spaces, mean_correlations, chances)]

    return per_pair(view, ["svcca"], cut.subspace, compare, cut.held)


def mean_correlations(spaces: list[Subspace]) -> np.ndarray:
    sizes = np.array([space.basis.shape[1] for space in spaces])
    a, b = np.triu_indices(len(spaces), 1)
    cross = cross_products([space.basis for space in spaces])[a.tolist(), b.tolist()]
    means = np.eye(len(spaces))
    means[a, b] = means[b, a] = singular_values(cross).sum(axis=-1) / np.minimum(sizes[a], sizes[b])
    return means.clip(0, 1)


def chances(spaces: list[Subspace]) -> np.ndarray:
    count, sizes = len(spaces[0].basis), [space.basis.shape[1] for space in spaces]
    return np.array([[chance(count, *sorted((a, b))) for b in sizes] for a in sizes])


@cache
def chance(count: int, fewer: int, more: int) -> float:
    """Simulated without the samples: the squared correlations of random subspaces are the
    eigenvalues of A (A + B)^-1, for Wishart matrices with `more` and N - 1 - `more` degrees."""
    if fewer + more >= count:
        return np.nan
    rng, draws = np.random.default_rng(0), max(2, 4000 // fewer**2)

    def wishart(degrees: int) -> np.ndarray:
        root = np.tril(rng.standard_normal((draws, fewer, fewer)), -1)
        root[:, range(fewer), range(fewer)] = np.sqrt(
            rng.chisquare(degrees - np.arange(fewer), (draws, fewer))
        )
        return root

    inside, outside = wishart(more), wishart(count - 1 - more)
    whole = np.linalg.cholesky(inside @ inside.mT + outside @ outside.mT)
    return float(singular_values(np.linalg.solve(whole, inside)).mean())

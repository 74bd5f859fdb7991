"""Do two layers rank the pairs of samples in the same order of similarity? RSA is 1 if they do, 0
by chance, and negative if the orders are opposed.

This is representational similarity analysis (Kriegeskorte et al., 2008). In each layer, the
dissimilarity of two samples is 1 minus the Pearson correlation of their vectors. The value is the
Spearman correlation between the two layers' dissimilarities.
"""

import numpy as np

from layerscope.errors import Undefined
from layerscope.metrics.interface.declaration import KernelSettings, Metric, pair_figures
from layerscope.metrics.interface.pairs import PairTable, per_pair
from layerscope.metrics.interface.view import View
from layerscope.numerics import kernels
from layerscope.numerics.arrays import (
    Array,
    beside,
    host,
    magnitude,
    require_samples,
    row_dots,
    subset,
    uncentred,
)
from layerscope.numerics.intervals import Pairs
from layerscope.numerics.kernel_jackknife import dense_products

METRIC = Metric(
    __name__, "pairs", pair_figures("rsa", "RSA"), KernelSettings, within={"rsa": (-1, 1)}
)


def measure(view: View, max_samples: int) -> PairTable:
    return per_pair(
        view,
        ["rsa"],
        lambda x: ranks(subset(x, max_samples)),
        compare,
        held=lambda n, _: 4 * min(n, max_samples) ** 2,
    )


def ranks(x: Array) -> Array:
    """The centred ranks of the dissimilarities, as a symmetric matrix with an empty diagonal."""
    require_samples(len(x), 4, "RSA")
    magnitude(x - x[0])
    y = uncentred(x)
    y -= y.mean(axis=1, keepdims=True)
    lengths = row_dots(y, y) ** 0.5
    if float(lengths.min()) == 0:
        raise Undefined("a sample's features are all equal, so it correlates with nothing")
    y /= lengths[:, None]
    upper, matrix = ~np.tri(len(x), dtype=bool), np.zeros((len(x), len(x)), np.float32)
    # Rounding keeps repeated rows tied. Ties share their mean rank, as in SciPy's `rankdata`, which
    # takes over twice as long.
    _, place, ties = np.unique(
        -host(y @ y.T)[upper].round(13), return_inverse=True, return_counts=True
    )
    ranked = (ties.cumsum() - (ties - 1) / 2)[place]
    if np.ptp(ranked) == 0:
        raise Undefined("all samples are equally dissimilar")
    matrix[upper] = ranked / ranked.mean() - 1
    return beside(x, matrix + matrix.T)


def compare(matrices: list[Array]) -> list[Pairs]:
    products, margin = dense_products(matrices)
    return [Pairs(kernels.cosines(products), margin, 0.0, within=(-1, 1))]

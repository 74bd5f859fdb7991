"""Do two layers agree on which samples are close together? This is CKA with a Gaussian kernel, so
it also sees relations that are not linear. It is 1 for full agreement, and near its chance level
for none.

The kernel is `exp(-|x_i - x_j|^2 / (2 sigma^2))`. Sigma is `bandwidth` times the median of all N x
N distances, as in the notebook of Kornblith et al. (2019). The chance level is the exact mean over
all orders of one layer's rows.
"""

import numpy as np
from pydantic import Field

from layerscope.errors import Undefined
from layerscope.metrics.interface.declaration import KernelSettings, Metric, pair_figures
from layerscope.metrics.interface.pairs import PairTable, per_pair
from layerscope.metrics.interface.view import View
from layerscope.numerics import kernels
from layerscope.numerics.arrays import (
    Array,
    centred,
    double,
    host,
    namespace,
    require_samples,
    single,
    subset,
)
from layerscope.numerics.intervals import Pairs
from layerscope.numerics.kernel_jackknife import dense_products


class Settings(KernelSettings):
    bandwidth: float = Field(1.0, gt=0)
    """The kernel's sigma, as a multiple of the median distance between samples."""


METRIC = Metric(
    __name__, "pairs", pair_figures("rbf_cka", "RBF CKA"), Settings, within={"rbf_cka": (0, 1)}
)


def measure(view: View, max_samples: int, bandwidth: float) -> PairTable:
    return per_pair(
        view,
        ["rbf_cka"],
        lambda x: kernel(subset(x, max_samples), bandwidth),
        compare,
        held=lambda n, _: 4 * min(n, max_samples) ** 2,
    )


def kernel(x: Array, bandwidth: float) -> Array:
    require_samples(len(x), 3, "CKA")
    xp, y = namespace(x), centred(x)
    k = y @ y.T  # in place from here: first minus half the squared distances, then the kernel
    halves = k.diagonal() / 2
    k -= halves
    k -= halves[:, None]
    median = -_median(host(k))
    if median <= -1e-12 * float(k.min()):
        raise Undefined("most samples are equal, so the median distance is zero")
    k /= 2 * bandwidth**2 * median
    means = xp.exp(k, out=k).mean(axis=0)
    k -= means
    k -= (means - means.mean())[:, None]
    return single(k)


def _median(values: np.ndarray) -> float:
    """`np.median` partitions at several places, which NumPy does without its vector routine."""
    middle = values.size // 2
    ordered = np.partition(values, middle, axis=None)
    return float(ordered[middle] + ordered[: values.size - middle].max()) / 2


def compare(centred_kernels: list[Array]) -> list[Pairs]:
    products, margin = dense_products(centred_kernels)
    traces = np.array([float(double(k.diagonal()).sum()) for k in centred_kernels])
    chance = kernels.permutation_mean(traces, products, len(centred_kernels[0]))
    return [Pairs(kernels.cosines(products), margin, chance)]

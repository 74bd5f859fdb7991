"""Do two layers arrange the samples in the same way? Linear CKA is 1 if one layer is a rotated or
rescaled copy of the other, and near its chance level if they are unrelated. The chance level is
well above 0 when there are few samples or many features, so read each value against it.

This is centred kernel alignment (Kornblith et al., 2019). For layers X and Y with centred columns,
and their Gram matrices K and L,

    cka = tr(K L) / sqrt(tr(K K) tr(L L)).

The statistic `cka_debiased` replaces each trace with the unbiased estimator of HSIC. Its chance
level is 0, and it can be negative. The chance level of `cka` is its exact mean over all orders of
one layer's rows, and its interval is estimated with the influence function.
"""

from functools import partial

import numpy as np

from layerscope.metrics.interface.declaration import Metric, pair_figures
from layerscope.metrics.interface.pairs import PairTable, per_pair
from layerscope.metrics.interface.view import View
from layerscope.numerics import kernels
from layerscope.numerics.arrays import (
    Array,
    beside,
    centred,
    double,
    host,
    require_samples,
    row_dots,
)
from layerscope.numerics.intervals import Estimate, Pairs

METRIC = Metric(__name__, "pairs", pair_figures("cka", "CKA"), within={"cka": (0, 1)})

INTERVAL_ROWS = 1024


def measure(view: View) -> PairTable:
    both = partial(compare, intervals=view.intervals)
    return per_pair(view, ["cka", "cka_debiased"], prepare, both, held=lambda n, d: 4 * n * d)


def estimate(x: Array, y: Array, intervals: bool) -> Estimate:
    return Estimate(*compare([prepare(x), prepare(y)], intervals)[0].numbers[0, 1].tolist())


def prepare(x: Array) -> Array:
    require_samples(len(x), 3, "CKA")
    return centred(x, "float32")


def compare(layers: list[Array], intervals: bool = False) -> tuple[Pairs, Pairs]:
    """CKA and debiased CKA between every two of these centred layers."""
    count = len(layers[0])
    diagonals = np.stack([host(double(row_dots(x, x))) for x in layers])
    products, margin = (
        _with_margin(layers) if intervals else (kernels.linear_products(layers), np.nan)
    )
    chance = kernels.permutation_mean(diagonals.sum(axis=1), products, count)
    plain = Pairs(kernels.cosines(products).clip(0, 1), margin, chance)
    return plain, _debiased(products, diagonals)


def _with_margin(layers: list[Array]) -> tuple[np.ndarray, np.ndarray]:
    count = len(layers[0])
    sampled = np.random.default_rng(0).permutation(count)[:INTERVAL_ROWS]
    parts = np.array_split(sampled, -(-len(sampled) // kernels.strip_height(layers)))
    strips = ((rows, kernels.linear_strip(layers, beside(layers[0], rows))) for rows in parts)
    known = kernels.linear_products(layers) if count > INTERVAL_ROWS else None
    return kernels.products_with_margin(strips, count, known)


def _debiased(products: np.ndarray, diagonals: np.ndarray) -> Pairs:
    count, traces = diagonals.shape[1], diagonals.sum(axis=1)
    hsic = (
        products
        - count / (count - 2) * diagonals @ diagonals.T
        + np.outer(traces, traces) / ((count - 1) * (count - 2))
    )
    flat = (np.diag(hsic) < 1e-6 * np.diag(products)) | (count < 4)
    hsic[flat, flat] = np.nan
    why = "debiased CKA needs at least 4 samples that are not all equally far apart"
    notes = dict.fromkeys(zip(*np.nonzero(flat[:, None] | flat), strict=True), why)
    return Pairs(kernels.cosines(hsic), chance=0.0, notes=notes)

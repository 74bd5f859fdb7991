"""Do two layers arrange the samples in the same way? Linear CKA is 1 if one layer is a rotated or
rescaled copy of the other, and near its chance level if they are unrelated. The chance level is
well above 0 when there are few samples or many features, so read each value against it.

This is centred kernel alignment (Kornblith et al., 2019). For layers X and Y with centred columns,
and their Gram matrices K and L,

    cka = tr(K L) / sqrt(tr(K K) tr(L L)).

The statistic `cka_debiased` replaces each trace with the unbiased estimator of HSIC. Its chance
level is 0, and it can be negative. The chance level of `cka` is its exact mean over all orders of
one layer's rows, and both intervals come from the jackknife. The bias of `cka` differs from layer
to layer, so use `cka_debiased` to say which of two pairs is more alike.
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
from layerscope.numerics.intervals import FEWEST, TOO_FEW, Estimate, Margin, Pairs
from layerscope.numerics.kernel_jackknife import KernelJackknife

METRIC = Metric(
    __name__,
    "pairs",
    (*pair_figures("cka", "CKA"), pair_figures("cka_debiased", "Debiased CKA")[0]),
    within={"cka": (0, 1), "cka_debiased": (-1, 1)},
)

INTERVAL_ROWS = 1024
LONGEST_ROWS = 128


def measure(view: View) -> PairTable:
    both = partial(compare, intervals=view.intervals)
    return per_pair(view, ["cka", "cka_debiased"], prepare, both, held=lambda n, d: 4 * n * d)


def estimate(x: Array, y: Array, intervals: bool) -> Estimate:
    return compare([prepare(x), prepare(y)], intervals)[0].estimate(0, 1)


def prepare(x: Array) -> Array:
    require_samples(len(x), 3, "CKA")
    return centred(x, "float32")


def compare(layers: list[Array], intervals: bool = False) -> tuple[Pairs, Pairs]:
    """CKA and debiased CKA between every two of these centred layers."""
    count = len(layers[0])
    diagonals = np.stack([host(double(row_dots(x, x))) for x in layers])
    if intervals and count >= FEWEST:
        rows, weights = _rows_for_intervals(diagonals)
        plain, unbiased = _jackknives(layers, diagonals, rows)
        products = plain.products if len(rows) == count else kernels.linear_products(layers)
        hsic = _unbiased_products(products, diagonals)
        margins = plain.margin(products, weights), unbiased.margin(hsic, weights)
    else:
        products = kernels.linear_products(layers)
        hsic = _unbiased_products(products, diagonals)
        margins = (Margin(note=TOO_FEW if intervals else ""),) * 2
    chance = kernels.permutation_mean(diagonals.sum(axis=1), products, count)
    flat = np.isnan(np.diag(hsic))
    why = "debiased CKA needs at least 4 samples that are not all equally far apart"
    notes = dict.fromkeys(zip(*np.nonzero(flat[:, None] | flat), strict=True), why)
    return (
        Pairs(kernels.cosines(products).clip(0, 1), margins[0], chance),
        Pairs(kernels.cosines(hsic).clip(-1, 1), margins[1], 0.0, notes, (-1, 1)),
    )


def _unbiased_products(products: np.ndarray, diagonals: np.ndarray) -> np.ndarray:
    """The unbiased estimator of HSIC, up to a factor. A layer without one has NaN with itself."""
    count, traces = diagonals.shape[1], diagonals.sum(axis=1)
    hsic = (
        products
        - count / (count - 2) * diagonals @ diagonals.T
        + np.outer(traces, traces) / ((count - 1) * (count - 2))
    )
    flat = (np.diag(hsic) < 1e-6 * np.diag(products)) | (count < 4)
    hsic[flat, flat] = np.nan
    return hsic


def _rows_for_intervals(diagonals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which samples are left out in turn, and how many samples each of them stands for.

    Of many samples, these are a random part and the longest ones, which matter most.
    """
    count = diagonals.shape[1]
    rows = np.random.default_rng(0).permutation(count)
    if count <= INTERVAL_ROWS:
        return rows, np.ones(count)
    shares = (diagonals / diagonals.sum(axis=1, keepdims=True)).max(axis=0)
    longest = np.argsort(shares)[-LONGEST_ROWS:]
    others = rows[~np.isin(rows, longest)][: INTERVAL_ROWS - LONGEST_ROWS]
    weights = np.full(len(others), (count - LONGEST_ROWS) / len(others))
    return np.concatenate([others, longest]), np.concatenate([weights, np.ones(LONGEST_ROWS)])


def _jackknives(
    layers: list[Array], diagonals: np.ndarray, chosen: np.ndarray
) -> tuple[KernelJackknife, KernelJackknife]:
    """Of the Gram matrices, and of those centred without their diagonal, as unbiased HSIC does."""
    count, like = diagonals.shape[1], layers[0]
    shifts = (diagonals - diagonals.sum(axis=1, keepdims=True) / (2 * count - 2)) / (count - 2)
    shifts = beside(like, shifts.astype(np.float32))
    plain, unbiased = KernelJackknife(count), KernelJackknife(count)
    for rows in np.array_split(chosen, -(-len(chosen) // kernels.strip_height(layers))):
        strip = kernels.linear_strip(layers, beside(like, rows))
        plain.add(rows, strip)
        strip += shifts[:, None, :]
        strip += shifts[:, beside(like, rows), None]
        strip[:, list(range(len(rows))), rows.tolist()] = 0
        unbiased.add(rows, strip)
        del strip  # before the next is made beside it
    return plain, unbiased

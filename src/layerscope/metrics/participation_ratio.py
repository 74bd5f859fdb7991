"""Effective dimension: (sum s^2)^2 / sum s^4 over a layer's singular values s.

For G = X^T X that is tr(G)^2 / |G|^2, which takes no decomposition. Labels play no part in it,
so chance shuffles each feature on its own: that keeps tr(G), and |G|^2 has an exact mean.
"""

from collections.abc import Iterator

import numpy as np

from layerscope.measuring import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, host, namespace, row_dots, single
from layerscope.numerics.forms import SUFFIXES, Form, in_forms
from layerscope.numerics.intervals import Z95, Estimate
from layerscope.numerics.principal import is_wide, small_side

NAME = "participation_ratio"


def measure(view: View) -> Iterator[Row]:
    def rows(x: Array) -> Iterator[Row]:
        return (row(NAME + suffix, found) for suffix, found in in_forms(x, estimate).items())

    return per_layer(view.layers, [NAME + suffix for suffix in SUFFIXES], rows)


def ratio(gram: Array) -> float:
    return float(gram.trace() ** 2 / (gram * gram).sum())


def estimate(form: Form) -> Estimate:
    gram = small_side(form.x)
    value, x, gram = ratio(gram), single(form.x), single(gram / gram.trace())
    # Each sample's part in tr(G) and in |G|^2 gives its influence on the ratio.
    in_trace = host(row_dots(x, x))
    in_square = host(row_dots(gram, gram) if is_wide(x) else row_dots(x @ gram, x))
    influence = 2 * value * (in_trace / in_trace.sum() - in_square / in_square.sum())
    margin = Z95 * float(np.linalg.norm(influence))
    return Estimate.around(value, margin, chance(form.x), form.note, (1, len(x)))


def chance(x: Array) -> float:
    """Two shuffled features meet through their means, and by luck through their spreads."""

    def between_features(each: np.ndarray) -> float:
        return float(each.sum() ** 2 - each @ each)

    whole = host(namespace(x).einsum("ij,ij->j", x, x))
    of_mean = host(x.sum(axis=0)) ** 2 / len(x)
    by_luck = between_features(whole - of_mean) / (len(x) - 1)
    return float(whole.sum() ** 2 / (whole @ whole + between_features(of_mean) + by_luck))

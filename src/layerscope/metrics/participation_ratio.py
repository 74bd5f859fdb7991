"""How many directions does a layer effectively use? The participation ratio is 1 if the samples lie
on a line, and k if they spread evenly over k directions. One outlier or a large mean can pull it
down to 1, so there are three variants:

    participation_ratio          centred, without outliers
    participation_ratio_trimmed  uncentred, without outliers
    participation_ratio_raw      uncentred, with all samples

An outlier is a sample more than ten times as long as the median one. The ratio is `(sum s^2)^2 /
sum s^4` over the singular values s. The chance level is the value after every feature is shuffled
across samples, computed in closed form.
"""

from collections.abc import Iterator

import numpy as np

from layerscope.metrics.interface.declaration import Metric, of_statistic
from layerscope.metrics.interface.view import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, double, host, namespace, row_dots, single
from layerscope.numerics.intervals import Estimate, Margin, from_influence
from layerscope.numerics.principal import is_wide, small_side
from layerscope.numerics.variants import (
    DOUBTFUL,
    SUFFIXES,
    Variant,
    has_doubtful_outliers,
    in_variants,
)

METRIC = Metric(
    __name__,
    "layers",
    (
        of_statistic(
            "effective_dimension",
            "in_context.variants",
            "Participation ratio by layer: uncentred, uncentred without outliers, and centred "
            "without outliers.",
            "participation_ratio",
            "Participation ratio",
            uses=("controls",),
        ),
    ),
)

NAME = "participation_ratio"


def measure(view: View) -> Iterator[Row]:
    def rows(x: Array) -> Iterator[Row]:
        variants = in_variants(x, lambda variant: estimate(variant, len(x)))
        if has_doubtful_outliers(x):
            for suffix in SUFFIXES[:2]:
                value, _, _, level, note, _ = variants[suffix]
                variants[suffix] = Estimate.around(value, Margin(note=DOUBTFUL), level, note)
        return (row(NAME + suffix, found) for suffix, found in variants.items())

    return per_layer(view.layers, [NAME + suffix for suffix in SUFFIXES], rows)


def ratio(gram: Array) -> float:
    """The participation ratio from G = X^T X, as tr(G)^2 / |G|^2. It needs no decomposition."""
    return float(gram.trace() ** 2 / (gram * gram).sum())


def estimate(variant: Variant, samples: int) -> Estimate:
    gram = small_side(variant.x)
    value, x, gram = ratio(gram), single(variant.x), single(gram / gram.trace())
    in_trace = host(double(row_dots(x, x)))
    in_trace /= in_trace.sum()
    in_square = host(double(row_dots(gram, gram) if is_wide(x) else row_dots(x @ gram, x)))
    in_square /= in_square.sum()
    # Each sample's part in tr(G) and in |G|^2 gives the ratio without that sample.
    without = (1 - in_trace) ** 2 / (1 - 2 * in_square + value * in_trace**2).clip(1e-12)
    influence = np.zeros(samples)
    influence[variant.rows] = -np.log(without.clip(1e-12))
    margin = from_influence(influence).of_logarithm(value)
    return Estimate.around(value, margin, chance(variant.x), variant.note, (1, len(x)))


def chance(x: Array) -> float:
    """Shuffling keeps tr(G). The mean of |G|^2 is exact: two shuffled features have a product
    from their means, and a random one from their variances."""

    def between_features(each: np.ndarray) -> float:
        return float(each.sum() ** 2 - each @ each)

    whole = host(namespace(x).einsum("ij,ij->j", x, x))
    of_mean = host(x.sum(axis=0)) ** 2 / len(x)
    by_luck = between_features(whole - of_mean) / (len(x) - 1)
    return float(whole.sum() ** 2 / (whole @ whole + between_features(of_mean) + by_luck))

"""How well is a layer organised by class? Higher values mean classes that are better separated,
except for `nc1`, which falls to 0 as each class collapses to its mean, and `class_dimension`.

With S_w and S_b the covariances within and between the C classes:

    probe              the accuracy of a linear probe, as in the metric `probe`
    purity             the share of a sample's nearest neighbours that have its label
    label_alignment    linear CKA with the one-hot labels
    fisher_ratio       the between-class variance over the within-class variance, tr S_b / tr S_w
    centroid_distance  the mean distance between class means, over the layer's RMS radius
    nc1                tr(S_w S_b^+) / C (Papyan et al., 2020), with classes weighted equally in S_b
    class_dimension    the mean TwoNN dimension of the classes with at least ten distinct samples

These follow section 7.1 of TGO-II. Repeated samples count once, and each chance level is the value
with shuffled labels.
"""

import math
from collections.abc import Iterator

import numpy as np
from pydantic import Field
from scipy.spatial.distance import pdist

from layerscope.errors import Undefined
from layerscope.metrics import cka, probe, twonn
from layerscope.metrics.interface.declaration import (
    Metric,
    NeighbourSettings,
    by_checkpoint,
    by_layer,
)
from layerscope.metrics.interface.view import Row, View, attempt, row
from layerscope.numerics.arrays import Array, beside, centred, host
from layerscope.numerics.intervals import Estimate, Margin, from_quarters, mean_of
from layerscope.numerics.neighbours import among, distinct_rows, nearest, with_spares


class Settings(NeighbourSettings):
    penalty: float = Field(0.1, gt=0)
    """The probe's ridge penalty, as in `probe`."""


METRIC = Metric(
    __name__,
    "layers",
    (
        by_layer(
            "semantic_by_layer",
            probe="Probe accuracy",
            purity="Neighbour purity",
            label_alignment="CKA with the labels",
            fisher_ratio="Fisher ratio",
            centroid_distance="Centroid distance",
            nc1="Neural collapse NC1",
            class_dimension="Dimension within classes",
        ),
        by_checkpoint("semantic_by_epoch", probe="Probe accuracy", fisher_ratio="Fisher ratio"),
    ),
    Settings,
    checks=("labels",),
    within=dict.fromkeys(("probe", "purity", "label_alignment"), (0, 1)),
)

SCATTER = ("fisher_ratio", "centroid_distance", "nc1")
STATISTICS = ("probe", "purity", "label_alignment", *SCATTER, "class_dimension")
PERMUTATIONS = 4


def measure(view: View, neighbours: int, penalty: float) -> Iterator[Row]:
    def rows(x: Array, classes: np.ndarray, groups: np.ndarray | None) -> Iterator[Row]:
        y, rng = host(centred(x)), np.random.default_rng(0)
        shuffled = [rng.permutation(classes) for _ in range(PERMUTATIONS * view.intervals)]
        try:
            yield probe.probed(x, classes, len(shuffled), penalty, groups, view.intervals)
        except Undefined as reason:
            yield row("probe", Estimate(math.nan, note=str(reason)))
        yield row("purity", attempt(purity, x, classes, neighbours, view.intervals))
        yield row("label_alignment", attempt(alignment, x, classes, view.intervals))
        values, margins, chances = scatter(y, classes), Margin(), np.full(len(SCATTER), np.nan)
        if view.intervals:
            margins = from_quarters(
                lambda part: np.log(scatter(y[part], classes[part]).clip(1e-300)), len(y)
            ).of_logarithm(values)
            chances = np.mean([scatter(y, other) for other in shuffled], axis=0)
        for i, (name, value) in enumerate(zip(SCATTER, values, strict=True)):
            note = "nothing varies within a class" if math.isnan(value) else ""
            yield row(name, Estimate.around(value, margins.at(i), chances[i], note, (0, math.inf)))
        yield row("class_dimension", attempt(class_dimension, x, classes, shuffled[:1]))

    return probe.without_repeats(view, STATISTICS, rows)


def purity(x: Array, classes: np.ndarray, neighbours: int, intervals: bool) -> Estimate:
    index = nearest(x, with_spares(neighbours, len(x)) if intervals else neighbours)[1]
    same, sizes, margin = classes[index] == classes[:, None], np.bincount(classes), Margin()
    if intervals:
        margin = from_quarters(lambda rows: same[among(rows, index, neighbours)].mean(), len(x))
    chance = float(sizes @ (sizes - 1)) / (len(x) * (len(x) - 1))
    return Estimate.around(same[:, :neighbours].mean(), margin, chance, within=(0, 1))


def alignment(x: Array, classes: np.ndarray, intervals: bool) -> Estimate:
    one_hot = beside(x, np.eye(classes.max() + 1, dtype=np.float32)[classes])
    return cka.estimate(x, one_hot, intervals)


def scatter(x: np.ndarray, classes: np.ndarray) -> np.ndarray:
    _, classes, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return np.full(3, np.nan)
    x = x - x.mean(axis=0)
    means = (
        np.add.reduceat(x[np.argsort(classes, kind="stable")], np.cumsum(sizes) - sizes)
        / sizes[:, None]
    )
    residuals = x - means[classes]
    within = np.vdot(residuals, residuals)
    between = sizes @ (means * means).sum(axis=1)
    # S_b is M^T M / C for the centred class means M, so tr(S_w S_b^+) / C is |R M^+|^2 / N.
    projected = residuals @ np.linalg.pinv(means - means.mean(axis=0), rtol=1e-9)
    fisher = between / within if within > 1e-20 * between else np.nan
    distance = pdist(means).mean() / math.sqrt((within + between) / len(x) or math.nan)
    return np.array([fisher, distance, np.vdot(projected, projected) / len(x)])


def class_dimension(x: Array, classes: np.ndarray, shuffled: list[np.ndarray]) -> Estimate:
    def dimensions(labels: np.ndarray) -> np.ndarray:
        groups = (distinct_rows(x[beside(x, labels == c)]) for c in np.unique(labels))
        found = np.array(
            [attempt(twonn.estimate, group).value for group in groups if len(group) >= 10]
        )
        return found[~np.isnan(found)]

    own = dimensions(classes)
    if not len(own):
        raise Undefined("no class has ten distinct samples")
    by_chance = np.concatenate([[], *map(dimensions, shuffled)])
    return mean_of(own, by_chance.mean() if len(by_chance) else math.nan)

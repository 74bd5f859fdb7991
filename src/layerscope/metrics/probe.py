"""A linear probe: the five-fold cross-validated accuracy of a ridge classifier.

Features are z-scored and the penalty is `penalty` times N. Each fold's normal equations are the
whole sample's minus the fold's, and one solve serves the true labels and every permutation.
"""

from collections.abc import Iterator

import numpy as np

from layerscope.measuring import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, beside, host, namespace, require_samples, standardized
from layerscope.numerics.intervals import Estimate, proportion
from layerscope.numerics.principal import narrowed

FOLDS = 5


def measure(view: View, permutations: int, penalty: float) -> Iterator[Row]:
    def rows(x: Array) -> Iterator[Row]:
        yield row("probe", accuracy(x, view.classes, permutations, penalty))

    return per_layer(view.layers, ["probe"], rows)


def folds(classes: np.ndarray) -> np.ndarray:
    """Each sample's fold. Every class is dealt evenly, in a seeded order."""
    order = np.lexsort((np.random.default_rng(0).random(len(classes)), classes))
    return np.argsort(order) % FOLDS


def accuracy(x: Array, classes: np.ndarray, permutations: int, penalty: float) -> Estimate:
    require_samples(len(x), 2 * FOLDS, "a cross-validated probe")
    xp, z, fold = namespace(x), narrowed(standardized(x)), folds(classes)
    rng, labellings = np.random.default_rng(0), np.tile(classes, (permutations + 1, 1))
    held = [np.flatnonzero(fold == f) for f in range(FOLDS)]
    for rows in held:  # permuting within folds keeps them stratified
        labellings[1:, rows] = rng.permuted(labellings[1:, rows], axis=1)
    parts = [z[beside(z, rows)] for rows in held]
    one_hot = np.eye(classes.max() + 1)
    targets = [beside(z, one_hot[labellings[:, rows].T].reshape(len(rows), -1)) for rows in held]
    sums = [
        (a.T @ a, a.T @ y, a.sum(axis=0), y.sum(axis=0))
        for a, y in zip(parts, targets, strict=True)
    ]
    totals = [sum(terms) for terms in zip(*sums, strict=True)]
    ridge = beside(z, penalty * len(z) * np.eye(z.shape[1]))
    right = np.zeros(len(labellings))
    for rows, part, own in zip(held, parts, sums, strict=True):
        xx, xy, x_sum, y_sum = (total - term for total, term in zip(totals, own, strict=True))
        mean = x_sum / (len(z) - len(rows))
        weights = xp.linalg.solve(xx - xp.outer(mean, x_sum) + ridge, xy - xp.outer(mean, y_sum))
        scores = host((part - mean) @ weights + y_sum / (len(z) - len(rows)))
        right += (
            labellings[:, rows] == scores.reshape(len(rows), len(labellings), -1).argmax(axis=2).T
        ).sum(axis=1)
    return proportion(
        right[0] / len(z), len(z), right[1:].mean() / len(z) if permutations else np.nan
    )

"""A linear probe: the five-fold cross-validated accuracy of a ridge classifier.

Features are z-scored and the penalty is `penalty` times N. Each fold's normal equations are the
whole sample's minus the fold's, and one solve serves the true labels and every permutation.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from layerscope.measuring import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, beside, host, namespace, require_samples, standardized
from layerscope.numerics.intervals import Estimate, proportion
from layerscope.numerics.neighbours import first_equal
from layerscope.numerics.principal import narrowed

FOLDS = 5


def measure(view: View, permutations: int, penalty: float) -> Iterator[Row]:
    def rows(x: Array, classes: np.ndarray) -> Iterator[Row]:
        yield row("probe", accuracy(x, classes, permutations, penalty))

    return without_repeats(view, ["probe"], rows)


def without_repeats(
    view: View, statistics: Sequence[str], compute: Callable[[Array, np.ndarray], Iterable[Row]]
) -> Iterator[Row]:
    """`per_layer`, counting once the samples that are the same in every layer.

    A copy would give its twin's label away. Rows that only some layers repeat are real: in an
    embedding, equal tokens are equal.
    """
    twins = []
    for name in reversed(list(view.layers)):
        twins.append(first_equal(view.layers[name]))
        kept = np.sort(np.unique(np.column_stack(twins), axis=0, return_index=True)[1])
        if not (repeats := len(twins[0]) - len(kept)):
            break

    def rows(x: Array) -> Iterable[Row]:
        if not repeats or len(kept) == 1:  # constant layers have a reason of their own
            return compute(x, view.classes)
        found = compute(x[beside(x, kept)], view.classes[kept])
        note = f"{repeats} repeated samples dropped"
        return (each | {"note": each["note"] or note} for each in found)

    return per_layer(view.layers, statistics, rows)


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

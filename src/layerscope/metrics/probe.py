"""Can the labels be read from a layer with a linear classifier? The value is that classifier's
accuracy on samples that it was not fitted to. Accuracy near the chance level means that they
cannot.

The probe is a ridge classifier on z-scored features, with a penalty of `penalty` times N, scored by
five-fold cross-validation. Duplicate samples, whose activations are identical in every layer, count
once, so that labels do not leak between folds. The chance level is the accuracy with shuffled
labels, and the interval is the Wilson score interval.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from layerscope.metrics.interface.declaration import Metric, ProbeSettings, of_statistic
from layerscope.metrics.interface.view import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, beside, host, namespace, require_samples, standardized
from layerscope.numerics.intervals import Estimate, proportion
from layerscope.numerics.neighbours import first_equal
from layerscope.numerics.principal import narrowed

METRIC = Metric(
    __name__,
    "layers",
    (
        of_statistic(
            "probe",
            "in_context.controlled",
            "Cross-validated accuracy of a linear probe, by layer.",
            "probe",
            "Probe accuracy",
            uses=("controls",),
        ),
    ),
    ProbeSettings,
    checks=("labels",),
    within={"probe": (0, 1)},
)

FOLDS = 5
BLOCK = 2**22
"""The most targets, weights or scores held at once, which many classes would make huge."""


def measure(view: View, permutations: int, penalty: float) -> Iterator[Row]:
    def rows(x: Array, classes: np.ndarray, groups: np.ndarray | None) -> Iterator[Row]:
        yield row("probe", accuracy(x, classes, permutations, penalty, groups))

    return without_repeats(view, ["probe"], rows)


def without_repeats(
    view: View, statistics: Sequence[str], compute: Callable[..., Iterable[Row]]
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
            return compute(x, view.classes, view.groups)
        found = compute(
            x[beside(x, kept)],
            view.classes[kept],
            None if view.groups is None else view.groups[kept],
        )
        note = f"{repeats} repeated samples dropped"
        return (each | {"note": each["note"] or note} for each in found)

    return per_layer(view.layers, statistics, rows)


def folds(classes: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Assign each sample to a stratified cross-validation fold, with a fixed seed.

    The tokens of one text stay together, or the probe could score by recognising the text.
    """
    if groups is not None:
        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
        require_samples(len(first), 2 * FOLDS, "a cross-validated probe of their tokens")
        return folds(classes[first])[group]
    order = np.lexsort((np.random.default_rng(0).random(len(classes)), classes))
    return np.argsort(order) % FOLDS


def accuracy(
    x: Array,
    classes: np.ndarray,
    permutations: int,
    penalty: float,
    groups: np.ndarray | None = None,
) -> Estimate:
    """Each fold's normal equations are those of all samples minus the fold's own. One solve serves
    the true labels and many permutations of them."""
    require_samples(len(x), 2 * FOLDS, "a cross-validated probe")
    xp, z, fold = namespace(x), narrowed(standardized(x)), folds(classes, groups)
    rng, labellings = np.random.default_rng(0), np.tile(classes, (permutations + 1, 1))
    held = [np.flatnonzero(fold == f) for f in range(FOLDS)]
    for rows in held:  # permuting within folds keeps them stratified
        labellings[1:, rows] = rng.permuted(labellings[1:, rows], axis=1)
    parts = [z[beside(z, rows)] for rows in held]
    count = classes.max() + 1
    squares = [(part.T @ part, part.sum(axis=0)) for part in parts]
    all_xx, all_x = (sum(terms) for terms in zip(*squares, strict=True))
    ridge = beside(z, penalty * len(z) * np.eye(z.shape[1]))
    right = []
    for group in _slices(len(labellings), count * z.shape[1]):
        sums = [
            _class_sums(a, labellings[group, rows], count)
            for a, rows in zip(parts, held, strict=True)
        ]
        all_xy, all_y = (sum(terms) for terms in zip(*sums, strict=True))
        hits = 0
        for rows, part, (xx, x_sum), (xy, y_sum) in zip(held, parts, squares, sums, strict=True):
            rest = len(z) - len(rows)
            mean, y_sum = (all_x - x_sum) / rest, all_y - y_sum
            covariance = all_xx - xx - xp.outer(mean, all_x - x_sum) + ridge
            weights = xp.linalg.solve(covariance, all_xy - xy - xp.outer(mean, y_sum))
            for block in _slices(len(rows), weights.shape[1]):
                scores = (part[block] - mean) @ weights
                scores += y_sum / rest
                best = host(xp.argmax(scores.reshape(len(scores), -1, count), 2))
                hits += (labellings[group, rows[block]] == best.T).sum(axis=1)
        right.append(hits)
    true, *shuffled = np.concatenate(right) / len(z)
    return proportion(true, len(z), np.mean(shuffled) if permutations else np.nan)


def _slices(length: int, numbers_each: int) -> list[slice]:
    step = max(BLOCK // numbers_each, 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def _class_sums(x: Array, labellings: np.ndarray, count: int) -> tuple[Array, Array]:
    """X^T Y and the column sums of Y, where Y holds each labelling's one-hot columns in turn."""
    columns, width = labellings.T + count * np.arange(len(labellings)), count * len(labellings)
    products = 0
    for block in _slices(len(x), width):
        one_hot = np.zeros((len(columns[block]), width))
        np.put_along_axis(one_hot, columns[block], 1, axis=1)
        products += x[block].T @ beside(x, one_hot)
    return products, beside(x, np.bincount(columns.ravel(), minlength=width).astype(float))

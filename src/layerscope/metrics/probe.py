"""Can the labels be read from a layer with a linear classifier? The value is that classifier's
accuracy on samples that it was not fitted to. Accuracy near the chance level means that they
cannot.

The probe is a ridge classifier on z-scored features, with a penalty of `penalty` times N, scored by
five-fold cross-validation. Duplicate samples, whose activations are identical in every layer, count
once, so that labels do not leak between folds. The chance level is the accuracy with shuffled
labels. The interval is the Wilson score interval, widened for the luck of the training folds.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from layerscope.metrics.interface.declaration import (
    Metric,
    ProbeSettings,
    by_checkpoint,
    of_statistic,
)
from layerscope.metrics.interface.folds import FOLDS, fold_columns
from layerscope.metrics.interface.view import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, beside, host, namespace, require_samples, standardized
from layerscope.numerics.intervals import Estimate, accuracy_of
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
        by_checkpoint("probe_by_epoch", probe="Probe accuracy"),
    ),
    ProbeSettings,
    checks=("labels",),
    within={"probe": (0, 1)},
)

BLOCK = 2**22
"""The most targets, weights or scores held at once, which many classes would make huge."""


def measure(view: View, permutations: int, penalty: float) -> Iterator[Row]:
    def rows(x: Array, classes: np.ndarray, groups: np.ndarray | None) -> Iterator[Row]:
        yield probed(x, classes, permutations, penalty, groups, view.intervals)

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


def probed(
    x: Array,
    classes: np.ndarray,
    permutations: int,
    penalty: float,
    groups: np.ndarray | None = None,
    intervals: bool = True,
) -> Row:
    require_samples(len(x), 2 * FOLDS, "a cross-validated probe")
    probe = CrossValidation(x, classes, penalty, groups)
    rng, labellings = np.random.default_rng(0), np.tile(classes, (permutations + 1, 1))
    for rows in probe.held:  # permuting within folds keeps them stratified
        labellings[1:, rows] = rng.permuted(labellings[1:, rows], axis=1)
    right = probe.right(labellings)
    chance = right[1:].mean() if permutations else np.nan
    if not intervals:
        return row("probe", Estimate(right[0].mean(), chance=chance))
    # Each sample is scored once, and also helps to fit the other folds' classifiers. What that adds
    # to the variance shows in how often two classifiers disagree that share no training sample.
    by_two = probe.right_by_two_folds(classes)
    first, second = (
        np.concatenate([by_two[(f + k) % FOLDS, f] for f in range(FOLDS)]) for k in (1, 3)
    )
    from_training = np.mean(first != second) / 2 / max(right[0].var(), 1e-12)
    found = accuracy_of(right[0], chance, inflation=1 + min(from_training, 1))

    def without(fold: int) -> float:
        """Each half of the other four folds, scored by the classifier of the other half."""
        steps = (1, 3), (1, 4), (3, 1), (3, 2)
        parts = (by_two[(fold + a) % FOLDS, (fold + b) % FOLDS] for a, b in steps)
        return float(np.concatenate([*parts]).mean())

    by_fold = (right[0, rows].mean() for rows in probe.held)
    return row("probe", found) | fold_columns(by_fold, map(without, range(FOLDS)))


class CrossValidation:
    """Ridge classifiers from the sums of each fold. One solve serves many labellings."""

    def __init__(
        self, x: Array, classes: np.ndarray, penalty: float, groups: np.ndarray | None
    ) -> None:
        z, fold = narrowed(standardized(x)), folds(classes, groups)
        self.held = [np.flatnonzero(fold == f) for f in range(FOLDS)]
        self._parts = [z[beside(z, rows)] for rows in self.held]
        self._squares = [(part.T @ part, part.sum(axis=0)) for part in self._parts]
        self._ridge = beside(z, penalty * len(z) * np.eye(z.shape[1]))
        self._classes = classes.max() + 1

    def right(self, labellings: np.ndarray) -> np.ndarray:
        """Whether each sample gets its label from the other folds: labellings x samples."""
        right = np.empty(labellings.shape, bool)
        for group in _slices(len(labellings), self._classes * len(self._ridge)):
            sums = self._label_sums(labellings[group])
            for f, rows in enumerate(self.held):
                [found] = self._predictions(sums, [g for g in range(FOLDS) if g != f], [f])
                right[group, rows] = found == labellings[group, rows]
        return right

    def right_by_two_folds(self, classes: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
        """At (f, g): whether the samples of fold g get their labels from fold f and the next."""
        right, sums = {}, self._label_sums(classes[None])
        for f in range(FOLDS):
            folds = [(f + step) % FOLDS for step in range(FOLDS)]
            for g, found in zip(
                folds[2:], self._predictions(sums, folds[:2], folds[2:]), strict=True
            ):
                right[f, g] = found[0] == classes[self.held[g]]
        return right

    def _label_sums(self, labellings: np.ndarray) -> list[tuple[Array, Array]]:
        return [
            _class_sums(part, labellings[:, rows], self._classes)
            for part, rows in zip(self._parts, self.held, strict=True)
        ]

    def _predictions(
        self, sums: list[tuple[Array, Array]], fitted: list[int], tested: list[int]
    ) -> list[np.ndarray]:
        """For each tested fold: labellings x its samples."""
        terms = zip(*((*self._squares[f], *sums[f]) for f in fitted), strict=True)
        xx, x_sum, xy, y_sum = map(sum, terms)
        xp, count = namespace(xx), sum(len(self.held[f]) for f in fitted)
        mean = x_sum / count
        covariance = xx - xp.outer(mean, x_sum) + self._ridge
        weights = xp.linalg.solve(covariance, xy - xp.outer(mean, y_sum))

        def best(rows: Array) -> np.ndarray:
            scores = (rows - mean) @ weights + y_sum / count
            return host(xp.argmax(scores.reshape(len(rows), -1, self._classes), 2)).T

        return [
            np.hstack([best(part[block]) for block in _slices(len(part), weights.shape[1])])
            for part in (self._parts[f] for f in tested)
        ]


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

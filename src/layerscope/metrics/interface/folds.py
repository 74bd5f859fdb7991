"""Columns that let the best of several rows be chosen on some samples and scored on others."""

from collections.abc import Iterable

import numpy as np

from layerscope.metrics.interface.view import Row

FOLDS = 5


def fold_columns(by_fold: Iterable[float], without_fold: Iterable[float]) -> Row:
    """The value on each fold of the samples, and the value that owes nothing to that fold."""
    columns = {"by_fold": by_fold, "without_fold": without_fold}
    return {name: " ".join(f"{x:.6g}" for x in values) for name, values in columns.items()}


def folds_of_mean(values: np.ndarray) -> Row:
    if len(values) < FOLDS:
        return {}
    inside = np.arange(len(values)) % FOLDS == np.arange(FOLDS)[:, None]
    return fold_columns((values[f].mean() for f in inside), (values[~f].mean() for f in inside))

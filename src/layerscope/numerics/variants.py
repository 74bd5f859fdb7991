"""The three variants of a layer on which participation ratio and separability are computed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from layerscope.numerics.arrays import (
    OUTLIER_LENGTH,
    Array,
    beside,
    centred,
    host,
    is_outlier,
    uncentred,
)

SUFFIXES = ("", "_trimmed", "_raw")
DOUBTFUL = "no interval: several samples lie at the limit for outliers"


class Variant(NamedTuple):
    x: Array
    rows: np.ndarray
    note: str = ""
    is_centred: bool = False


def has_doubtful_outliers(x: Array) -> bool:
    """Whether several samples lie so near the limit that other samples would move it past them."""
    lengths = np.linalg.norm(host(x), axis=1)
    limit = OUTLIER_LENGTH * np.median(lengths)
    return bool(np.count_nonzero(np.abs(lengths - limit) < limit / 5) > 1)


def in_variants[T](x: Array, compute: Callable[[Variant], T]) -> dict[str, T]:
    """Centred without outliers (the default), uncentred without them, and uncentred with them."""
    kept, whole = np.flatnonzero(~is_outlier(x)), np.arange(len(x))
    note = f"{len(x) - len(kept)} outlier(s) left out" if len(kept) < len(x) else ""
    usual = x[beside(x, kept)] if note else x
    default = compute(Variant(centred(usual), kept, note, is_centred=True))
    trimmed = compute(Variant(uncentred(usual), kept, note))
    raw = compute(Variant(uncentred(x), whole)) if note else trimmed
    return dict(zip(SUFFIXES, (default, trimmed, raw), strict=True))

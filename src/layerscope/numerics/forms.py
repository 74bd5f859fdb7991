"""The three forms in which the post's measures are reported."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from layerscope.numerics.arrays import Array, beside, centred, outsized, uncentred

T = TypeVar("T")
SUFFIXES = ("", "_trimmed", "_raw")


class Form(NamedTuple):
    x: Array
    rows: np.ndarray
    note: str = ""
    is_centred: bool = False


def in_forms(x: Array, compute: Callable[[Form], T]) -> dict[str, T]:
    """Centred without outsized rows (the default); only without them; and as the post has it."""
    kept, whole = np.flatnonzero(~outsized(x)), np.arange(len(x))
    note = f"{len(x) - len(kept)} outsized left out" if len(kept) < len(x) else ""
    usual = x[beside(x, kept)] if note else x
    default = compute(Form(centred(usual), kept, note, is_centred=True))
    trimmed = compute(Form(uncentred(usual), kept, note))
    raw = compute(Form(uncentred(x), whole)) if note else trimmed
    return dict(zip(SUFFIXES, (default, trimmed, raw), strict=True))

"""The three forms in which the post's measures are reported."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerscope.numerics.arrays import Array, beside, centred, outsized, uncentred

SUFFIXES = ("", "_trimmed", "_raw")


class Form(NamedTuple):
    suffix: str
    x: Array
    rows: np.ndarray
    note: str


def forms(x: Array) -> Iterator[Form]:
    """Centred without outsized rows (the default); only without them; and as the post has it."""
    kept = np.flatnonzero(~outsized(x))
    note = f"{len(x) - len(kept)} outsized left out" if len(kept) < len(x) else ""
    yield Form("", centred(x[beside(x, kept)]), kept, note)
    yield Form("_trimmed", uncentred(x[beside(x, kept)]), kept, note)
    yield Form("_raw", uncentred(x), np.arange(len(x)), "")

"""Coupling between token positions (TGO-II, sections 2.3 and 3).

The token covariance C (T x T) is taken per image and averaged; extraction accumulates it.
`coupling` is sum_{i != j} |C_ij| / sum |C_ij|. `coupling_residual` is the same after each
position's mean over images is subtracted, so a bias that tokens share does not count.
Chance takes each position from a different image.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from layerscope.errors import Undefined
from layerscope.measuring import Row, per_layer, row
from layerscope.numerics.intervals import Estimate

STATISTICS = ("coupling", "coupling_residual")


def measure_tokens(moments: Mapping[str, Mapping[str, np.ndarray]], center: str) -> Iterator[Row]:
    def rows(stored: Mapping[str, np.ndarray]) -> Iterator[Row]:
        if f"{center}/coupling" not in stored:
            raise Undefined("the layer has too many positions for a token covariance")
        for name in STATISTICS:
            value, margin, chance = stored[f"{center}/{name}"]
            note = "the tokens do not vary" if math.isnan(value) else ""
            yield row(name, Estimate.around(value, margin, chance, note, (0, 1)), center=center)

    if any(f"{center}/coupling" in stored for stored in moments.values()):
        yield from per_layer(moments, STATISTICS, rows)

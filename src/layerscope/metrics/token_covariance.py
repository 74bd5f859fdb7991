"""Do the tokens of an image vary together, or each on its own? Coupling is 0 if no two token
positions covary, and approaches 1 if all do. Read it against its chance level: with the TGO-II
paper's 1,000 images of 197 tokens and 384 features, independent tokens give 0.20. The covariance
is taken over features, so a bias vector that all tokens share can raise that to over 0.9.

The T x T covariance C between tokens is taken for each image, and averaged. `center: features`
subtracts each token's own mean, as in section 3 of the paper and in its code. `center: tokens`
subtracts the mean token, as in section 2.3, and coupling then cannot fall below 0.5.

    coupling           the share of sum |C_ij| that lies off the diagonal
    coupling_residual  the same after each position's mean over images is subtracted

The chance level is the expected coupling if each position came from a different image. The interval
is a jackknife over eight groups of images. The metric does not apply to texts.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np

from layerscope.errors import Undefined
from layerscope.metrics.interface.declaration import Figure, Metric, MetricSettings, layer_figures
from layerscope.metrics.interface.view import Row, per_layer, row
from layerscope.numerics.error_patterns import as_letters
from layerscope.numerics.intervals import Estimate, Margin


class Settings(MetricSettings):
    center: Literal["features", "tokens"] = "features"
    """Subtract from each token its mean over the features, or the mean over all tokens."""


METRIC = Metric(
    __name__,
    "tokens",
    (
        *layer_figures("coupling", coupling="Coupling", coupling_residual="Residual coupling"),
        Figure(
            "token_covariance_grid",
            "heatmaps.token_grid",
            "Token covariance of four layers at up to four checkpoints, each on its own scale.",
            reads="activations",
        ),
    ),
    Settings,
    needs=("image tokens",),
)

STATISTICS = ("coupling", "coupling_residual")


def measure(moments: Mapping[str, Mapping[str, np.ndarray]], center: str) -> Iterator[Row]:
    def rows(stored: Mapping[str, np.ndarray]) -> Iterator[Row]:
        if f"{center}/coupling" not in stored:
            raise Undefined("the layer has too many positions for a token covariance")
        for name in STATISTICS:
            value, margin, chance = stored[f"{center}/{name}"]
            note = "the tokens do not vary" if math.isnan(value) else ""
            left_out = stored.get(f"{center}/{name}_left_out", np.zeros(1))  # not in older files
            margins = Margin(margin, margin, as_letters(left_out.mean() - left_out))
            yield row(
                name,
                Estimate.around(value, margins, chance, note, (0, 1)),
                center=center,
            )

    if any(f"{center}/coupling" in stored for stored in moments.values()):
        yield from per_layer(moments, STATISTICS, rows)

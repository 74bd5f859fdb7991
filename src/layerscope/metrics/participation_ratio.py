"""Effective dimension: (sum s^2)^2 / sum s^4 over a layer's singular values s.

Labels play no part in it, so chance shuffles each feature on its own.
"""

from collections.abc import Iterator

from layerscope.measuring import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, shuffled_features
from layerscope.numerics.forms import SUFFIXES, forms
from layerscope.numerics.intervals import Estimate
from layerscope.numerics.principal import energies, principal
from layerscope.numerics.spectra import margins, summary

NAME = "participation_ratio"


def measure(view: View) -> Iterator[Row]:
    return per_layer(view.layers, [NAME + suffix for suffix in SUFFIXES], rows)


def rows(x: Array) -> Iterator[Row]:
    for form in forms(x):
        components = principal(form.x)
        value, chance = (
            summary(NAME, components.energies),
            summary(NAME, energies(shuffled_features(form.x))),
        )
        yield row(
            NAME + form.suffix,
            Estimate.around(value, margins(components)[NAME], chance, form.note, (1, len(x))),
        )

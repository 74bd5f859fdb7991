"""Does the structure in the activations come from the in-context examples? This repeats
`participation_ratio`, `separability` and `probe` on three altered prompts, which the column
`control` names. If a result still holds with an altered prompt, it does not depend on what was
altered.

    shuffled_order    the examples come in random order, so position says nothing about the label
    shuffled_labels   the prompt shows shuffled labels, and the metrics use the true ones
    arbitrary_labels  inputs get random labels and appear twice; the second occurrence is measured
"""

from collections.abc import Iterator
from itertools import chain

from layerscope.metrics import participation_ratio, probe, separability
from layerscope.metrics.interface.declaration import Metric, ProbeSettings
from layerscope.metrics.interface.view import Row, View

METRIC = Metric(__name__, "layers", (), ProbeSettings, needs=("task",))


def measure(view: View, permutations: int, penalty: float) -> Iterator[Row]:
    for name, control in view.controls.items():
        rows = chain(
            participation_ratio.measure(control),
            separability.measure(control, permutations),
            probe.measure(control, permutations, penalty),
        )
        yield from (each | {"control": name} for each in rows)

"""A task's three measures, repeated on each of its control prompts (see `data.tasks.controls`)."""

from collections.abc import Iterator
from itertools import chain

from layerscope.measuring import Row, View
from layerscope.metrics import participation_ratio, probe, separability


def measure(view: View, permutations: int, penalty: float) -> Iterator[Row]:
    for name, control in view.controls.items():
        rows = chain(
            participation_ratio.measure(control),
            separability.measure(control, permutations),
            probe.measure(control, permutations, penalty),
        )
        yield from (each | {"control": name} for each in rows)

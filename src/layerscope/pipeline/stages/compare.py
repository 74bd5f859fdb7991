"""Every layer of one model against every layer of another, each at its last checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import combinations, product
from pathlib import Path
from typing import Any

from layerscope.errors import InputError
from layerscope.identity import LabelsDisagree, Mismatch, Pairing, match
from layerscope.metrics.interface.running import Measurement
from layerscope.metrics.interface.view import Row
from layerscope.settings.resources import room_for_layers
from layerscope.storage.activations import ActivationFile, Activations, open_activations
from layerscope.storage.tables import tidy, write_table


def compare(
    table: Path,
    metric: str,
    settings: dict[str, Any],
    intervals: bool,
    by_row: bool,
    held_out_only: bool,
    first: list[Path],
    second: list[Path],
    memory_mb: int | None = None,
) -> None:
    """With `held_out_only`, one run trained on some of the other's samples. Those are left out."""
    memory = room_for_layers(memory_mb)
    measurement = Measurement.built_in(metric, settings, intervals=intervals, memory=memory)

    def between(left: ActivationFile, right: ActivationFile) -> Iterator[Row]:
        a, b = left.activations, right.activations
        if held_out_only and a.identity.count != b.identity.count:
            a, b = _shared_with(a, b), _shared_with(b, a)
            print(f"{table}: comparing on the {a.identity.count} images that training held out.")
        pairing = _pairing(a, b, [each.path.parents[2].name for each in (left, right)], by_row)
        if pairing.note:
            print(f"{table}: {pairing.note}.")
        seeds = {"seed": left.keys["seed"], "seed_b": right.keys["seed"]}
        return (seeds | row for row in measurement.between(a, b.take(pairing.order), pairing.note))

    with ExitStack() as stack:
        ours, theirs = (
            [stack.enter_context(open_activations(file)) for file in side]
            for side in (first, second)
        )
        pairs = combinations(ours, 2) if first == second else product(ours, theirs)
        write_table(table, tidy(each for a, b in pairs for each in between(a, b)))


def _shared_with(own: Activations, other: Activations) -> Activations:
    theirs = set(other.identity.names)
    return own.take([i for i, name in enumerate(own.identity.names) if name in theirs])


def _pairing(a: Activations, b: Activations, names: list[str], by_row: bool) -> Pairing:
    try:
        return match(a.identity, b.identity, "the runs {} and {}".format(*names), by_row)
    except LabelsDisagree:
        raise
    except Mismatch as error:
        advice = (
            "Unless both are drawn from text files, `samples` must take all of the data."
            if by_row
            else "They need the same data, `samples` and `probe_seed`. To pair different inputs "
            f"line by line, write `compare: [{{runs: [{', '.join(names)}], match: row}}]`."
        )
        raise InputError(f"{error} {advice}") from None

"""The two runs of a comparison, and how their samples are paired."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

from layerscope.errors import InputError
from layerscope.identity import Identity, LabelsDisagree, Mismatch, match
from layerscope.storage.activations import Activations, open_activations


class Matched(NamedTuple):
    """The rows that each side contributes, in order. `None` means all, as they stand."""

    first: list[int] | None
    second: list[int] | None
    note: str


@dataclass(frozen=True)
class Sides:
    names: tuple[str, str]
    by_row: bool
    held_out_only: bool
    """Whether one run trained on some of the other's samples. Those are left out."""
    first: list[Path]
    second: list[Path]
    """Each seed's last checkpoint."""

    def matched(self, a: Identity, b: Identity) -> Matched:
        ours = theirs = None
        if self.held_out_only and a.count != b.count:
            ours, theirs = _shared_with(a, b), _shared_with(b, a)
            a, b = a.take(ours), b.take(theirs)
        try:
            pairing = match(a, b, "the runs {} and {}".format(*self.names), self.by_row)
        except LabelsDisagree:
            raise
        except Mismatch as error:
            raise InputError(f"{error} {self._advice()}") from None
        order = pairing.order
        if theirs is not None:
            order = [theirs[i] for i in order] if order else theirs
        return Matched(ours, order, pairing.note)

    def _advice(self) -> str:
        if self.by_row:
            return "Unless both are drawn from text files, `samples` must take all of the data."
        return (
            "They need the same data, `samples` and `probe_seed`. To pair different inputs line by "
            f"line, write `compare: [{{runs: [{', '.join(self.names)}], match: row}}]`."
        )

    def paired(
        self, folder: Path
    ) -> Iterator[tuple[dict[str, int], Activations, Activations, str]]:
        """For every two seeds: their numbers, their activations row by row, and a note."""
        with ExitStack() as stack:
            ours, theirs = (
                [stack.enter_context(open_activations(file)) for file in side]
                for side in (self.first, self.second)
            )
            for a, b in (
                combinations(ours, 2) if self.first == self.second else product(ours, theirs)
            ):
                rows = self.matched(a.identity, b.identity)
                if held := len(rows.first or ()):
                    print(f"{folder}: comparing on the {held} images that training held out.")
                if rows.note:
                    print(f"{folder}: {rows.note}.")
                seeds = {"seed": a.keys["seed"], "seed_b": b.keys["seed"]}
                yield (
                    seeds,
                    a.activations.take(rows.first),
                    b.activations.take(rows.second),
                    rows.note,
                )


def _shared_with(own: Identity, other: Identity) -> list[int]:
    theirs = set(other.names)
    return [i for i, name in enumerate(own.names) if name in theirs]

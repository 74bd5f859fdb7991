"""Which input each row came from, and the one function that pairs two sets of rows."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from layerscope.errors import InputError

type PairedBy = Literal["input", "name", "row"]


def input_hash(*parts: Any) -> int:
    """A hash of texts, and of anything that offers its bytes, such as a contiguous array."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return int.from_bytes(hashed.digest()[:8]) >> 1


@dataclass(frozen=True)
class Identity:
    """All that is known of where N rows came from. What is not known is `None`."""

    count: int
    ids: Sequence[str] | None = None
    """File names, indices into a dataset, or the user's own ids."""
    hashes: Sequence[int] | None = None
    """A hash of each input."""
    labels: Sequence[str] | None = None
    """The labels that came with the rows. They can show that an order is wrong."""
    source_rows: Sequence[int] | None = None
    """For drawn samples: each sample's line in its file, or its place among the sorted files."""
    source_size: int | None = None
    """How many samples the data has in all."""
    groups: Sequence[int] | None = None
    """If the rows are tokens: the sample of each. Rows of one sample are not independent."""

    @property
    def names(self) -> list[str]:
        """The ids, or else the rows' numbers."""
        return list(map(str, range(self.count)) if self.ids is None else self.ids)

    def take(self, rows: Sequence[int]) -> Identity:
        columns = ("ids", "hashes", "labels", "source_rows", "groups")
        known = {name: values for name in columns if (values := getattr(self, name)) is not None}
        taken: dict[str, Any] = {name: [each[i] for i in rows] for name, each in known.items()}
        return replace(self, count=len(rows), **taken)

    def of_tokens(self, samples: Sequence[int], positions: Sequence[int]) -> Identity:
        """The identity of rows that are the tokens at these positions of these samples."""
        own, names = self.take(samples), self.names
        ids = [f"{names[i]}@{position}" for i, position in zip(samples, positions, strict=True)]
        hashes = own.hashes and [
            input_hash(f"{value} {position}")
            for value, position in zip(own.hashes, positions, strict=True)
        ]
        return Identity(len(ids), ids, hashes, own.labels, groups=samples)


@dataclass(frozen=True)
class Pairing:
    order: list[int] | None
    """The second side's rows in the order of the first's. `None` if they already are."""
    paired_by: PairedBy
    inputs_differ: bool = False

    @property
    def note(self) -> str:
        if self.inputs_differ:
            return f"the inputs differ and were paired by {self.paired_by}"
        return "the samples were paired by row" if self.paired_by == "row" else ""


class Mismatch(InputError):
    """Two sets of rows cannot be paired."""


class LabelsDisagree(Mismatch):
    """However the rows were to be paired, their labels show that it would be wrong."""


def match(first: Identity, second: Identity, sides: str, by_row: bool = False) -> Pairing:
    """Pair rows by their inputs, else by their ids, else in the order in which they stand.

    `by_row` pairs the n-th sample of one source with the n-th of the other, whatever they are.
    `sides` names the two in an error.
    """

    def refuse(cause: str) -> Mismatch:
        return Mismatch(f"the samples of {sides} {cause}.")

    if first.count != second.count:
        raise refuse(f"differ in count ({first.count} and {second.count})")
    a, b = first.hashes, second.hashes
    paired_by: PairedBy
    if by_row:
        order, paired_by = _by_source_row(first, second), "row"
        if order is None:
            raise refuse("are not the same rows of their data, which must align line by line")
    elif a and b and Counter(a) == Counter(b):
        return Pairing(None if a == b else _by_input(first, second), "input")
    else:
        named = first.ids is not None and second.ids is not None
        order, paired_by = _by_name(first.names, second.names, named), "name" if named else "row"
        if order is None:
            raise refuse(f"differ in identity or order: {_first_difference(first, second)}")
    second = second.take(order)
    if not by_row and _misplaces_an_input(first.hashes, second.hashes):
        raise refuse(
            f"differ in identity or order: some are the same, but under another {paired_by}"
        )
    differ = bool(first.hashes and second.hashes and first.hashes != second.hashes)
    only_numbered = paired_by == "row" or first.names == Identity(first.count).names
    if (differ or only_numbered) and labels_disagree(first.labels, second.labels):
        raise LabelsDisagree(
            f"the samples of {sides} have different labels, so they seem to differ in order. Save "
            "them in one order, from a loader that does not shuffle, or with their ids."
        )
    return Pairing(None if order == sorted(order) else order, paired_by, differ)


def _order(first: Sequence[Hashable], second: Sequence[Hashable]) -> list[int] | None:
    """Where each of `first` stands in `second`, if they are the same distinct values."""
    places = {value: i for i, value in enumerate(second)}
    same = len(places) == len(second) and places.keys() == set(first)
    return [places[value] for value in first] if same else None


def _by_name(first: list[str], second: list[str], named: bool) -> list[int] | None:
    if first == second:
        return list(range(len(first)))
    return _order(first, second) if named else None


def _by_input(first: Identity, second: Identity) -> list[int]:
    """Repeats of an input are interchangeable, but those with the same label and id go together."""
    labelled = first.labels and second.labels

    def ranked(side: Identity) -> list[int]:
        labels = side.labels if labelled else side.names
        keys = list(zip(side.hashes or (), labels or (), side.names, strict=True))
        return sorted(range(side.count), key=keys.__getitem__)

    return [row for _, row in sorted(zip(ranked(first), ranked(second), strict=True))]


def _by_source_row(first: Identity, second: Identity) -> list[int] | None:
    if len({side.source_size or side.count for side in (first, second)}) > 1:
        return None
    a, b = (side.source_rows or range(side.count) for side in (first, second))
    return _order(a, b)


def _first_difference(first: Identity, second: Identity) -> str:
    if first.ids is None or second.ids is None:
        return "only one side has ids"
    if extra := set(first.ids) ^ set(second.ids):
        return f"only one side has {min(extra)!r}"
    return f"the id {Counter(first.ids).most_common(1)[0][0]!r} appears more than once"


def _misplaces_an_input(first: Sequence[int] | None, second: Sequence[int] | None) -> bool:
    """Whether an input that each side has once is paired with another."""
    if not (first and second):
        return False
    here, there = Counter(first), Counter(second)
    return any(a != b and here[a] == there[a] == 1 for a, b in zip(first, second, strict=True))


def labels_disagree(first: Sequence[str] | None, second: Sequence[str] | None) -> bool:
    """Two sides may have other names for their classes, but must group their rows alike."""
    if not (first and second):
        return False
    if set(first) == set(second):
        return list(first) != list(second)
    return not len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))

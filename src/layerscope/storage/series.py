"""A run's checkpoints, and the order that their names imply."""

import glob
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from layerscope.errors import InputError

UNITS = {
    "step": r"(?:(?<![a-z])(?:steps?|iter(?:ation)?|it)[-_= ]?|checkpoint-(?!\d+\.))(\d+)",
    "epoch": r"(?<![a-z])(?:epochs?|ep)[-_= ]?(\d+)",
}
WHOLE_NUMBER = r"([a-z]*)(?<!\d)(?<!\d\.)(\d+)(?!\d|\.\d)"
"""With the word that it ends. The parts of a decimal, such as a loss, are not whole numbers."""
type Numbering = tuple[dict[str, int], str | None]
"""The number of each name that has one, and their unit."""


@dataclass(frozen=True)
class Checkpoint:
    number: int | None = None
    """Empty for a lone model."""
    unit: str | None = None
    path: str | None = None
    revision: str | None = None
    repository: str | None = None
    """The hub model, in a series of several."""
    commit: str | None = None
    """What `revision` or `repository` stood for when the run began."""
    trained_here: bool = False

    @property
    def name(self) -> str:
        if self.number is None:
            return "model"
        return f"{self.unit}_{self.number:0{3 if self.unit == 'epoch' else 6}d}"


def expand(patterns: str | list[str]) -> list[str]:
    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        path = str(Path(pattern).expanduser())
        matches = [path] if Path(path).exists() else sorted(glob.glob(path, recursive=True))  # noqa: PTH207
        if not matches:
            raise InputError(f"nothing matches {pattern!r}. Paths are relative to {Path.cwd()}.")
        found += matches
    return list(dict.fromkeys(found))


def number(names: list[str], in_order: bool) -> Numbering:
    """Each name's number, and the unit if the names say. Names with no number are left out.

    Names that the user listed `in_order` are all kept. If need be they are numbered 0, 1, 2.
    """
    shared = len(common_start([Path(name).parent.parts for name in names]))
    texts = {name: _plain("/".join(Path(name).parts[shared:])) for name in names}
    numberings = _by_unit(texts)
    if len(names) == 1:
        return numberings[0] if numberings else ({}, None)
    try:
        numbers, unit = _agreed(numberings or _by_place(texts), names)
    except InputError:
        if not in_order:
            raise
        numbers, unit = {}, None
    if in_order and list(numbers) != names:
        return {name: i for i, name in enumerate(names)}, None
    return numbers, unit


def _plain(name: str) -> str:
    """Without the digit of `.h5`, and with `2k` written out."""
    return re.sub(
        r"(\d+(?:\.\d+)?)([km])(?![a-z\d])",
        lambda found: str(round(float(found[1]) * {"k": 1e3, "m": 1e6}[found[2]])),
        re.sub(r"\.(h5|hdf5)$", "", name.lower()),
    )


def _never_varies(numbers: dict[str, int]) -> bool:
    """Such a number is part of the model's name, as in `resnet18_best.pt`."""
    return len(numbers) > 1 and len(set(numbers.values())) == 1


def _by_unit(texts: dict[str, str]) -> list[Numbering]:
    numberings: list[Numbering] = []
    for unit, pattern in UNITS.items():
        found = {name: re.findall(pattern, text) for name, text in texts.items()}
        numbers = {name: int(each[-1]) for name, each in found.items() if each}
        if numbers and not _never_varies(numbers):
            numberings.append((numbers, unit))
    return numberings


def _by_place(texts: dict[str, str]) -> list[Numbering]:
    """A numbering for each place among the names' whole numbers, the last first."""
    slots: dict[str | int, dict[str, int]] = defaultdict(dict)
    places = defaultdict(list)
    for name, text in texts.items():
        for place, (word, digits) in enumerate(re.findall(WHOLE_NUMBER, text)):
            slots[word or place][name] = int(digits)
            places[name].append((word or place, int(digits)))
    columns: dict[int, dict[str, int]] = defaultdict(dict)
    for name, found in places.items():
        telling = (value for slot, value in found if not _never_varies(slots[slot]))
        for column, value in enumerate(telling):
            columns[column][name] = value
    return [(numbers, None) for numbers in reversed(columns.values())]


def _agreed(numberings: list[Numbering], names: list[str]) -> Numbering:
    """The numbering that covers most names and tells them apart, if all such agree on the order."""
    most = max((len(numbers) for numbers, _ in numberings), default=0)
    fullest = [
        (dict(sorted(numbers.items(), key=lambda item: item[1])), unit)
        for numbers, unit in numberings
        if len(numbers) == most
    ]
    clear = [(numbers, unit) for numbers, unit in fullest if len(set(numbers.values())) == most]
    if clear and all(list(numbers) == list(clear[0][0]) for numbers, _ in clear):
        return clear[0]
    doubtful = [names[:2]]
    if clear:
        orders = (zip(clear[0][0], numbers, strict=True) for numbers, _ in clear)
        doubtful = [[a, b] for order in orders for a, b in order if a != b]
    elif fullest:
        numbers = fullest[0][0]
        doubtful = [[a, b] for a, b in pairwise(numbers) if numbers[a] == numbers[b]]
    raise InputError(
        "the names {!r} and {!r} do not give an order. Give each file its own number, such as "
        "`step_100`, narrow the pattern, or list the files in order.".format(*doubtful[0])
    )


def common_start[T](sequences: Sequence[Sequence[T]]) -> Sequence[T]:
    same = [len(set(column)) == 1 for column in zip(*sequences, strict=False)]
    return sequences[0][: [*same, False].index(False)]


def choose(numbers: list[int | None], wanted: str | list[int], metric: str) -> list[int | None]:
    """The checkpoints that a metric's `checkpoints` setting asks for."""
    if isinstance(wanted, str):
        return numbers if wanted == "all" else numbers[-1:]
    for missing in set(wanted) - set(numbers):
        raise InputError(f"{metric}.checkpoints: the run has no checkpoint {missing}.")
    return [each for each in numbers if each in wanted]

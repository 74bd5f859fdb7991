"""A run's checkpoints, and the order that their names imply."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from layerscope.errors import InputError

T = TypeVar("T")
UNITS = {
    "step": r"(?<![a-z])(?:steps?|iter(?:ation)?|it)[-_= ]?(\d+)|checkpoint-(\d+)(?![\d.])",
    "epoch": r"(?<![a-z])(?:epochs?|ep)[-_= ]?(\d+)",
}


@dataclass(frozen=True)
class Checkpoint:
    number: int | None = None
    """Empty for a lone model."""
    unit: str | None = None
    path: str | None = None
    revision: str | None = None
    stamp: str | None = None
    """Changes when a user's file does."""

    @property
    def trained_here(self) -> bool:
        return self.path is not None and self.stamp is None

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


def number(names: list[str], in_order: bool) -> tuple[dict[str, int], str | None]:
    """Each name's number, and the unit if the names say. Names with no number are left out.

    Names that the user listed `in_order` are all kept, and are counted if they must be.
    """
    best: tuple[dict[str, int], str | None] = {}, None
    readings: list[tuple[str | None, str, int]] = [(unit, UNITS[unit], -1) for unit in UNITS]
    if len(names) > 1:  # with no unit named, the last whole number that tells them apart
        readings += [(None, r"(?<![\d.])(\d+)(?!\d|\.\d)", -place) for place in (1, 2, 3)]
    shared = len(common_start([Path(name).parent.parts for name in names]))
    for unit, pattern, place in readings:
        if unit is None and best[1]:  # `resnet18_best.pt` is not number 18 among named epochs
            break
        numbers = {}
        for name in names:
            own = "/".join(Path(name).parts[shared:]).lower()
            matches = list(re.finditer(pattern, re.sub(r"\.(h5|hdf5)$", "", own)))
            if len(matches) >= -place:
                numbers[name] = int(next(filter(None, matches[place].groups())))
        if len(set(numbers.values())) == len(numbers) > len(best[0]):
            best = numbers, unit
    if len(names) == 1:
        return best
    if in_order and (
        len(best[0]) < len(names) or list(best[0].values()) != sorted(best[0].values())
    ):
        return {name: i for i, name in enumerate(names)}, None
    if not best[0]:
        raise InputError(
            f"the names {names[0]!r} and {names[1]!r} do not give an order. Give each file its own "
            "number, such as `step_100`, or list the files in order."
        )
    return dict(sorted(best[0].items(), key=lambda item: item[1])), best[1]


def common_start(sequences: Sequence[Sequence[T]]) -> Sequence[T]:
    same = [len(set(column)) == 1 for column in zip(*sequences, strict=False)]
    return sequences[0][: [*same, False].index(False)]


def choose(numbers: list[int | None], wanted: str | list[int], metric: str) -> list[int | None]:
    """The checkpoints that a metric's `checkpoints` setting asks for."""
    if isinstance(wanted, str):
        return numbers if wanted == "all" else numbers[-1:]
    for missing in set(wanted) - set(numbers):
        raise InputError(f"{metric}.checkpoints: the run has no checkpoint {missing}.")
    return [each for each in numbers if each in wanted]

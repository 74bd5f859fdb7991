"""The two ways in which a computation can fail: bad input, and a value that does not exist."""

from collections.abc import Iterable
from difflib import SequenceMatcher

CONSTANT = "the layer is the same for every sample"
OUTLIER = "left out as an outlier"
NO_LABELS = "the samples need two or more different labels"
NARROW = "the layer has too few directions to fit a slope"
"""Reasons for an undefined value that any run may have."""


class InputError(ValueError):
    """Something that the user can fix. The message names the cause and needs no traceback."""


class NotFinite(InputError):
    """A model's activations hold NaN or infinity."""


class Undefined(Exception):
    """The statistic has no value on this input. The message says why."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest valid one."""
    names = list(valid)

    def likeness(other: str) -> float:
        matcher = SequenceMatcher(None, str(name), other)
        return matcher.ratio() + matcher.quick_ratio()  # the second forgives swapped letters

    nearest = max(names, key=likeness, default="")
    choices = f" Valid: {', '.join(names)}." if 1 < len(names) <= 16 else ""
    unlike = choices and likeness(nearest) < 1  # the list then says more than a far guess
    hint = f" Did you mean {nearest!r}?" if names and not unlike else ""
    return InputError(f"unknown {kind} {name!r}.{hint}{choices}")

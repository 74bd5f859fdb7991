"""The two ways in which a computation declines: bad input, and a value that does not exist."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something the user can mend. The message names the cause and needs no traceback."""


class Undefined(Exception):
    """The statistic has no value on this input. The message says why."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest valid one."""
    names = list(valid)
    nearest = get_close_matches(str(name), names, n=1, cutoff=0)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = f" Valid: {', '.join(names)}." if 1 < len(names) <= 16 else ""
    return InputError(f"unknown {kind} {name!r}.{hint}{choices}")

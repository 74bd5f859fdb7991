"""Numbers, counts and lists as they are written in sentences."""

import math
from collections.abc import Sequence
from decimal import Decimal


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    rounded = round(value, 6) + 0.0  # adding zero turns -0.0 into 0.0
    return f"{Decimal(f'{rounded:.3g}'):f}"


def with_interval(value: float, low: float, high: float) -> str:
    if math.isnan(low):
        return f"{number(value)} (no interval)"
    if low == high:
        return number(value)
    return f"{number(value)} (95% interval {number(low)} to {number(high)})"


def counted(count: int, thing: str) -> str:
    """The thing's first word takes the plural."""
    first, space, rest = thing.partition(" ")
    return f"{count:,} {first}{'s' * (count != 1)}{space}{rest}"


def listed(names: Sequence[str], most: int = 4) -> str:
    shown = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def under(pooling: str) -> str:
    """The opening of a sentence. A metric of tokens or of the model has no pooling to name."""
    named = [name for name in pooling.split(" and ") if name not in ("", "tokens", "given")]
    return f"with {' and '.join(f'`{name}`' for name in named)} pooling, " if named else ""

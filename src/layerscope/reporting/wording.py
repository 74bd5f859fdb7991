"""Numbers and poolings as they are written in the sentences of findings and answers."""

import math

import numpy as np
import pandas as pd


def number(value: float, digits: int = 3) -> str:
    """Rounded to some significant digits, and never with an exponent."""
    rounded = round(value, 6) + 0.0  # adding zero turns -0.0 into 0.0
    return np.format_float_positional(rounded, digits, fractional=False, trim="-")


def with_interval(value: float, low: float, high: float) -> str:
    if math.isnan(low):
        return f"{number(value)} (no interval)"
    return f"{number(value)} (95% interval {number(low)} to {number(high)})"


def pooled(rows: pd.DataFrame) -> pd.Series:
    """Each row's layer with its pooling, unless the user's arrays came without one."""
    plain = rows["pooling"].isin(["", "given"])
    return rows["layer"].where(plain, rows["layer"] + " (" + rows["pooling"] + ")")


def under(pooling: str) -> str:
    """The opening of a sentence. A metric of tokens or of the model has no pooling to name."""
    named = [name for name in pooling.split(" and ") if name not in ("", "tokens", "given")]
    return f"with {' and '.join(f'`{name}`' for name in named)} pooling, " if named else ""

"""Is training collapsing? Whether a layer shrank to a point or a few directions, and stayed there.

A layer is down if its statistic lies clearly below a limit that its own earlier peak sets. Healthy
training often has such a dip early on, so a collapse must last, and show no recovery.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from layerscope.reporting.answers.candidates import NONE, Answer, answer
from layerscope.reporting.summaries import of, pooled
from layerscope.wording import listed, number, with_interval

QUESTION, TOO_EARLY = "collapse", "too early to tell"
LASTING = 3
"""At how many checkpoints in a row, up to the last, a layer must be down."""
RECOVERY = 1.25
"""A layer is recovering if it lies clearly above this multiple of its lowest value while down."""


class Kind(NamedTuple):
    statistic: str
    words: str
    limit: Callable[[np.ndarray], np.ndarray]
    """From the highest value so far."""


KINDS = (
    Kind("spread", "a point", lambda peak: np.minimum(peak / 10, 0.01)),
    Kind(
        "effective_rank", "a few directions", lambda peak: np.minimum(peak / 3, (peak / 10).clip(5))
    ),
)


class Fall(NamedTuple):
    name: str
    kind: Kind
    since: pd.Series
    """The first row of the stretch in which it is down."""
    last: pd.Series
    peak: float
    has_lasted: bool


def answers(table: pd.DataFrame) -> Iterator[Answer]:
    table = table[table["pooling"] != "tokens"]
    if of(table, "spread")["checkpoint"].nunique() < 2:
        return
    table = table.assign(name=pooled(table))
    if table["seed"].nunique() > 1:
        table["name"] += " in seed " + table["seed"].astype(str)
    falls = [
        fall
        for kind in KINDS
        for name, rows in of(table, kind.statistic).groupby("name", sort=False)
        if (fall := _fall(str(name), kind, rows))
    ]
    if not falls:
        detail = "No layer has shrunk to a point or to a few directions and stayed there."
        yield answer(QUESTION, NONE, detail)
        return
    falls = [fall for fall in falls if fall.has_lasted] or falls
    first = min(falls, key=lambda f: (f.since["checkpoint"], KINDS.index(f.kind), f.last["value"]))
    others = list(dict.fromkeys(fall.name for fall in falls if fall.name != first.name))
    numbers = first.last[["value", "low", "high"]].tolist()
    detail = (
        f"At {first.since['unit'] or 'checkpoint'} {first.since['checkpoint']}, {first.name} "
        f"shrank to {first.kind.words}. Its {first.kind.statistic.replace('_', ' ')} was "
        f"{number(first.peak)} at its highest, and is now {with_interval(*numbers)}."
    )
    if not first.has_lasted:
        detail += " Healthy training can have such a dip, and it is too early to tell."
        yield answer(QUESTION, TOO_EARLY, detail, *numbers)
        return
    detail += f" It is not alone: see also {listed(others)}." if others else ""
    yield answer(QUESTION, first.name, detail, *numbers, ties=others)


def _fall(name: str, kind: Kind, rows: pd.DataFrame) -> Fall | None:
    rows = rows.dropna(subset="value").sort_values("checkpoint")
    # One outlier can pull a rank down or push a spread up, whatever the other samples do.
    doubtful = rows["note"].str.contains("outlier")
    if kind.statistic != "spread":
        rows, doubtful = rows[~doubtful], doubtful[~doubtful]
    value = rows["value"].to_numpy(float)
    low, high = (rows[end].fillna(rows["value"]).to_numpy(float) for end in ("low", "high"))
    peak = np.maximum.accumulate(np.where(doubtful, 0, low))
    down = high < kind.limit(peak)
    if not down[-1:].any():
        return None
    start = int(np.flatnonzero(~down)[-1]) + 1
    if low[-1] > RECOVERY * value[start:].min() and value[-1] > kind.limit(peak[-1:])[0] / 10:
        return None
    has_lasted = down[start:].sum() >= LASTING
    return Fall(name, kind, rows.iloc[start], rows.iloc[-1], value[:start].max(), has_lasted)

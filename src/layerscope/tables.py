"""The tidy CSV tables: one row per value."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from layerscope.errors import InputError
from layerscope.files import atomic

KEYS = ["seed", "checkpoint", "unit", "pooling"]
LAYERS = ["layer", "layer_a", "layer_b"]
VALUES = ["statistic", "value", "low", "high", "chance", "note"]
TEXTS = [
    "unit",
    "pooling",
    *LAYERS,
    "statistic",
    "note",
    "pairing",
    "label",
    "sample_id",
    "control",
    "detail",
    "figure",
    "test",
]
# A spreadsheet would run these as formulas. It shows a leading apostrophe's text as it is.
FORMULA = re.compile(r"^(?='*[=+\-@\t\r])")


def tidy(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(list(rows))
    layers = [name for name in LAYERS if name in table] or ["layer"]
    extra = [name for name in table if name not in KEYS + LAYERS + VALUES]
    return table.reindex(columns=KEYS + layers + VALUES + extra).astype({"checkpoint": "Int64"})


def write_table(path: Path, table: pd.DataFrame) -> None:
    guarded = {name: _replaced(table[name], FORMULA, "'") for name in TEXTS if name in table}
    with atomic(path) as scratch:
        # The byte order mark makes Excel read UTF-8. Tables in plain ASCII do without it.
        text = table.assign(**guarded).to_csv(index=False, float_format="%.9g", lineterminator="\n")
        scratch.write_text(text, encoding="utf-8" if text.isascii() else "utf-8-sig", newline="")


def read_table(path: Path) -> pd.DataFrame:
    types: dict[str, Any] = dict.fromkeys(TEXTS, object) | {"checkpoint": "Int64"}
    table = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=[""], low_memory=False)
    guard = re.compile(r"^'(?='*[=+\-@\t\r])")
    return table.assign(
        **{name: _replaced(table[name].fillna(""), guard, "") for name in TEXTS if name in table}
    )


def require_one_run(rows: pd.DataFrame, whole: pd.DataFrame | None) -> None:
    """Refuse rows that were joined from several runs, which a figure would average as one.

    `whole` is the run's own table, which shows how many values belong in one place.
    """
    whole = rows[:0] if whole is None else whole
    names = [
        name
        for name in whole
        if name in rows and name not in [*VALUES[1:], "y", "share", "share_y"]
    ]

    def places(table: pd.DataFrame, columns: list[str]) -> Counter[Any]:
        return Counter(table[columns].astype(object).fillna("").itertuples(False, None))

    given, own = places(rows, names), places(whole, names)
    repeated = any(count > max(own[place], 1) for place, count in given.items())
    moments = [name for name in ("seed", "checkpoint", "unit") if name in names]
    known = places(whole, moments)
    mixed = len({moment in known for moment in places(rows, moments)}) > 1
    if repeated or mixed:
        raise InputError(
            "this table holds rows of several runs, and the figure would average them into one "
            "curve. Plot each run's rows on their own."
        )


def _replaced(column: pd.Series, pattern: re.Pattern[str], text: str) -> pd.Series:
    changes = {
        cell: pattern.sub(text, cell)
        for cell in column.unique()
        if isinstance(cell, str) and pattern.match(cell)
    }
    return column.map(lambda cell: changes.get(cell, cell)) if changes else column

"""The tidy CSV tables: one row per value."""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerscope.errors import InputError
from layerscope.storage.files import atomic

KEYS = ["seed", "checkpoint", "unit", "pooling"]
LAYERS = ["layer", "layer_a", "layer_b"]
VALUES = ["statistic", "value", "low", "high", "chance", "note", "error_pattern"]
TEXTS = [
    "unit",
    "pooling",
    *LAYERS,
    "statistic",
    "note",
    "error_pattern",
    "pairing",
    "label",
    "sample_id",
    "control",
    "detail",
    "figure",
    "other_figures",
    "test",
    "by_fold",
    "without_fold",
    "modules",
    "answer",
    "ties",
    "run_a",
    "run_b",
]
PLACES = [*KEYS, *LAYERS, "statistic", "seed_b", "checkpoint_b", "control", "rank", "head"]
PLACES += ["samples", "shots", "distance", "example", "row", "column", "x"]
"""The columns that tell one value of a run from another."""
SEVERAL_RUNS = (
    "this table holds rows of several runs, and the figure would average them into one curve. Add "
    "a column that names the run, and pass its name as `hue` to `layerscope.plot`."
)
# A spreadsheet would run these as formulas. It shows a leading apostrophe's text as it is.
FORMULA = re.compile(r"^(?='*[=+\-@\t\r])")


def tidy(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Column by column, which on a small table is several times as fast as pandas' own way."""
    rows = list(rows)
    given = dict.fromkeys(chain.from_iterable(rows))
    layers = [name for name in LAYERS if name in given] or ["layer"]

    def column(name: str) -> Any:
        cells = [row.get(name) for row in rows]
        if name in TEXTS:
            texts = np.array(
                ["" if cell is None or cell != cell else cell for cell in cells], object
            )
            return pd.Series(texts, dtype=object, copy=False)
        if name == "checkpoint":
            return pd.array(cells, "Int64")
        return np.array([np.nan if cell is None else cell for cell in cells])

    names = dict.fromkeys([*KEYS, *layers, *VALUES, *given])
    return pd.DataFrame({name: column(name) for name in names}, copy=False)


def with_texts(table: pd.DataFrame) -> pd.DataFrame:
    """A table that `pandas.read_csv` has read has NaN for empty texts, and numbers for some."""
    texts = (name for name in TEXTS if name in table)
    return table.assign(
        **{x: table[x].astype(object).fillna("").map(str).astype(object) for x in texts}
    )


def as_csv(table: pd.DataFrame, digits: int = 9) -> str:
    guarded = {name: _replaced(table[name], FORMULA, "'") for name in TEXTS if name in table}
    options: dict[str, Any] = {"float_format": f"%.{digits}g", "lineterminator": "\n"}
    return str(table.assign(**guarded).to_csv(index=False, **options))


def write_table(path: Path, table: pd.DataFrame) -> None:
    with atomic(path) as scratch:
        # The byte order mark makes Excel read UTF-8. Tables in plain ASCII do without it.
        text = as_csv(table)
        scratch.write_text(text, encoding="utf-8" if text.isascii() else "utf-8-sig", newline="")


def read_table(path: Path) -> pd.DataFrame:
    types: dict[str, Any] = dict.fromkeys(TEXTS, object) | {"checkpoint": "Int64"}
    table = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=[""], low_memory=False)
    guard = re.compile(r"^'(?='*[=+\-@\t\r])")
    return table.assign(
        **{name: _replaced(table[name].fillna(""), guard, "") for name in TEXTS if name in table}
    )


def require_one_run(table: pd.DataFrame) -> None:
    """Refuse rows that were joined from several runs, which a figure would average as one."""
    places = table[[name for name in PLACES if name in table]]
    if "y" in table:  # a scatter plot may well have two points for one sample
        places = places[table["y"].isna() & table["value"].notna()]
    if places[places["statistic"] != "hessian_density"].duplicated().any():
        raise InputError(SEVERAL_RUNS)


def _replaced(column: pd.Series, pattern: re.Pattern[str], text: str) -> pd.Series:
    changes = {
        cell: pattern.sub(text, cell)
        for cell in column.unique()
        if isinstance(cell, str) and pattern.match(cell)
    }
    return column.map(lambda cell: changes.get(cell, cell)) if changes else column

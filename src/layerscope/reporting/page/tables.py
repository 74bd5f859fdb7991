"""The tables that the report carries, for its explorer and for saving."""

import base64
import gzip
from collections.abc import Mapping
from typing import Any

import pandas as pd

from layerscope.layers import evenly
from layerscope.storage.tables import as_csv

MOST_ROWS = 150_000
"""In all tables together, which then take about 4 MB."""
LEFT_OUT = ["error_pattern", "by_fold", "without_fold"]


def compressed(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(), 4, mtime=0)).decode()


def packed(tables: Mapping[str, pd.DataFrame]) -> dict[str, dict[str, Any]]:
    """Small tables come whole. The others share the rows that are left, by losing checkpoints."""
    found, room = {}, MOST_ROWS
    for done, path in enumerate(sorted(tables, key=lambda path: len(tables[path]))):
        table, allowed = tables[path], room // (len(tables) - done)
        numbers = sorted(table.get("checkpoint", pd.Series()).dropna().unique(), reverse=True)
        kept = evenly(numbers, max(len(numbers) * max(allowed, 0) // len(table), 1))
        omission = ""
        if len(kept) < len(numbers):
            table = table[table["checkpoint"].isin(kept)]
            omission = f"This page holds {len(kept)} of the table's {len(numbers)} checkpoints."
        room -= len(table)
        text = as_csv(table.drop(columns=LEFT_OUT, errors="ignore"), digits=6)
        found[path] = {"csv": compressed(text), "omission": omission}
    return found

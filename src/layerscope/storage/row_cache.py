"""Rows kept per checkpoint, so that a table's job computes only what is new."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from layerscope.storage.files import read_json, write_json
from layerscope.storage.receipts import is_current, write_receipt

type Row = dict[str, Any]


class RowCache:
    def __init__(self, folder: Path) -> None:
        self.folder, self.computed, self.asked = folder, 0, 0

    def rows(self, name: str, key: str, compute: Callable[[], Iterable[Row]]) -> list[Row]:
        path = self.folder / f"{name}.json"
        self.asked += 1
        if is_current(path, key):
            return list(read_json(path))
        rows = list(compute())
        write_json(path, rows)
        write_receipt(path, key)
        self.computed += 1
        return rows

    def __str__(self) -> str:
        return f"measured {self.computed} of {self.asked}."

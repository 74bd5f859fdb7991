"""Rows kept per checkpoint, so that a table's job computes only what is new."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from layerscope.files import read_json, write_json
from layerscope.measuring import Row


class Memo:
    def __init__(self, table: Path) -> None:
        self.table, self.computed, self.asked = table, 0, 0

    def rows(self, name: str, key: str, compute: Callable[[], Iterable[Row]]) -> list[Row]:
        path = self.table.parents[1] / "cache" / self.table.stem / f"{name}.json"
        self.asked += 1
        with suppress(OSError, ValueError):
            if (stored := read_json(path))["key"] == key:
                return list(stored["rows"])
        rows = list(compute())
        write_json(path, {"key": key, "rows": rows})
        self.computed += 1
        return rows

    def __str__(self) -> str:
        return f"{self.table}: measured {self.computed} of {self.asked}."

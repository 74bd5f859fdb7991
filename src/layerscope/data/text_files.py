"""Users' tables and word lists, as editors and spreadsheets save them. Every cell stays text."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layerscope.errors import InputError, unknown
from layerscope.storage.files import read_text

type Record = tuple[int, dict[str, Any]]
"""A line number, and the cells there by their column's lower-case name."""
DELIMITERS = {".csv": ",\t;|", ".tsv": "\t,;"}
JSON_LINES = (".jsonl", ".ndjson", ".json")
TITLE_ROWS = 20

csv.field_size_limit(2**31 - 1)


@dataclass(frozen=True)
class Table:
    path: Path
    key: str
    """The column that was looked for."""
    records: list[Record]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for _, cells in self.records for name in cells))

    def cells(self, column: str) -> list[Any]:
        """The cells of one column. Each is a text, unless the file is JSON."""
        if not self.records:
            raise InputError(f"{self.path} has no rows.")
        if column not in self.columns:
            raise InputError(f"{self.path}: {unknown('column', column, self.columns)}")
        for line, cells in self.records:
            if not cells.get(column):
                raise InputError(
                    f"{self.path}, line {line}: `{column}` is empty. Fill it in, or remove the row."
                )
        return [cells[column] for _, cells in self.records]

    def texts(self, column: str) -> list[str]:
        for (line, _), cell in zip(self.records, cells := self.cells(column), strict=True):
            if not isinstance(cell, str):
                raise InputError(
                    f"{self.path}, line {line}: `{column}` must be one text or number."
                )
        return cells

    def labels(self, column: str | None) -> list[str] | None:
        """The column that is named, or else `label` if it is there and not wholly empty."""
        name = (column or "label").lower()
        wanted = column and name not in self.columns
        return self.texts(name) if wanted or any(row.get(name) for _, row in self.records) else None


def read_table(path: Path, keys: Sequence[str], label: str | None = None) -> Table | None:
    """The table whose header names one of `keys`, or `None` if the file has no such header."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet"):
        raise InputError(f"{path}: save this table as CSV UTF-8.")
    lines, keys = _lines(path), [key.lower() for key in keys]
    if suffix in JSON_LINES or _is_json_object(next(filter(str.strip, lines), "")):
        table = Table(path, keys[0], _json_records(path, lines))
        return Table(
            path, next((key for key in keys if key in table.columns), keys[0]), table.records
        )
    for start, delimiter, header in _possible_headers(path, lines, (label or "label").lower()):
        if key := next((key for key in keys if key in header), None):
            return Table(path, key, _delimited_records(path, lines, start, header, delimiter))
    return None


def require_table(path: Path, keys: Sequence[str], label: str | None = None) -> Table:
    if table := read_table(path, keys, label):
        return table
    raise InputError(
        f"{path}: no header names a `{keys[0]}` column; the file begins {read_text(path)[:60]!r}. "
        "Add a header, or set `data.column`."
    )


def is_table(path: Path, label: str | None = None) -> bool:
    """By its suffix, or because it has a header: one that names the labels, or one of single
    words over rows with as many cells."""
    name, lines = (label or "label").lower(), _lines(path)
    if label or path.suffix.lower() in DELIMITERS:
        return True
    for start, delimiter, header in _possible_headers(path, lines, name):
        rows = filter(str.strip, lines[start + 1 :][:TITLE_ROWS])
        regular = {len(_cells(row, delimiter)) for row in rows} == {len(header)}
        words = all(re.fullmatch(r"[^\W\d][\w-]*", cell) for cell in header)
        if len(header) > 1 and (name in header or (regular and words)):
            return True
    return False


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by their number from 0."""
    lines = {i: line.strip() for i, line in enumerate(_lines(path)) if line.strip()}
    if not lines:
        raise InputError(f"{path} is empty.")
    return lines


def read_headless(path: Path, advice: str) -> list[str]:
    """One entry per line, or the one column of a table that has no header."""
    if path.suffix.lower() not in DELIMITERS:
        return list(read_lines(path).values())
    lines = _lines(path)
    first = next(iter(read_lines(path).values()))
    delimiter = max(DELIMITERS[path.suffix.lower()], key=lambda each: len(_cells(first, each)))
    if len([cell for cell in _cells(first, delimiter) if cell]) > 1:
        raise InputError(f"{path} has several columns. Add {advice}; it begins {first[:60]!r}.")
    return Table(path, "", _delimited_records(path, lines, -1, [""], delimiter)).texts("")


def read_list(
    given: str | list[str], headers: Sequence[str], known: Collection[str] = (), hint: str = ""
) -> list[str]:
    """A list from the config, or from the file that it names.

    A table's column is the first of `headers` that it has. Without one, its first row could be a
    header or an entry, so it is refused unless that row is among the `known` entries.
    """
    if isinstance(given, list):
        return given
    path = Path(given).expanduser()
    spreadsheet = path.suffix.lower() in DELIMITERS
    # In plain lines, a word such as `name` may well be the first entry.
    table = read_table(path, headers if spreadsheet else headers[:1])
    if table and table.key not in known:
        return table.texts(table.key)
    advice = f"a header `{headers[0]}`{hint}"
    entries = read_headless(path, advice)
    if spreadsheet and entries[0] not in known:
        raise InputError(
            f"{path} begins with {entries[0]!r}, which may be a header or the first entry. Add "
            f"{advice}."
        )
    return entries


def _lines(path: Path) -> list[str]:
    return io.StringIO(read_text(path), newline=None).readlines()


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _json_records(path: Path, lines: list[str]) -> list[Record]:
    records = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                cells = json.loads(line, parse_int=str, parse_float=str).items()
            except ValueError, AttributeError:
                raise InputError(
                    f"{path}, line {number}: expected one JSON object per line."
                ) from None
            found = {
                name.strip().lower(): value
                if isinstance(value, list | dict)
                else str(value).strip()
                for name, value in cells
                if value is not None
            }
            records.append((number, found))
    return records


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells]


def _possible_headers(
    path: Path, lines: list[str], label: str
) -> Iterator[tuple[int, str, list[str]]]:
    """A row's number, a delimiter, and the names that the row then holds.

    Prose has commas too. So in a file of any other suffix, a header must have the column of
    labels, or stand first and be split by tabs or made of single words.
    """
    known = DELIMITERS.get(path.suffix.lower())
    first = next((i for i, line in enumerate(lines) if line.strip()), 0)
    for start, line in enumerate(lines[: first + TITLE_ROWS]):
        for delimiter in known or "\t,;|":
            header = _cells(line, delimiter)
            single_words = all(re.fullmatch(r"[\w-]*", name) for name in header)
            plausible = start == first and (delimiter == "\t" or single_words)
            if known or plausible or (label in header and len(header) > 1 and single_words):
                yield start, delimiter, header


def _delimited_records(
    path: Path, lines: list[str], start: int, header: list[str], delimiter: str
) -> list[Record]:
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path}: two columns are called `{twice[0]}`.")
    body = lines[start + 1 :]
    # Many tools write TSV with no quoting at all. Spreadsheets quote whole cells only.
    stray = re.compile(r'(?:^|\t)"(?:[^"\t]|"")*(?:"[^"\t\n]|\t)', re.MULTILINE)
    unquoted = delimiter == "\t" and stray.search("".join(body))
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    rows = csv.reader(
        (re.sub(r'" +$', '"', line) for line in body),
        delimiter=delimiter,
        quoting=quoting,
        skipinitialspace=True,
        strict=True,
    )
    records = []
    try:
        for cells in rows:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise csv.Error(
                    f"more cells than columns; a cell that holds {delimiter!r} needs quotes"
                )
            if any(cells) and [cell.lower() for cell in cells] != header:
                records.append((start + 1 + rows.line_num, dict(zip(header, cells, strict=False))))
    except csv.Error as error:
        raise InputError(f"{path}, line {start + 1 + rows.line_num}: {error}.") from None
    return records

"""Users' tables and word lists, as editors and spreadsheets save them. Every cell stays text."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from layerscope.errors import InputError, unknown
from layerscope.files import read_text

Record = tuple[int, dict[str, str]]
"""A line number, and the cells there by their column's lower-case name."""

csv.field_size_limit(2**31 - 1)


def read_lines(path: Path) -> list[str]:
    lines = [line.strip() for line in re.split(r"\r\n|\r|\n", read_text(path))]
    if not any(lines):
        raise InputError(f"{path} is empty.")
    return [line for line in lines if line]


def read_column(
    path: Path, column: str, label_column: str | None = None
) -> tuple[list[str], list[str] | None]:
    """A column's cells, and their labels if the file has a `label` column or the one named."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet"):
        raise InputError(f"{path}: save this table as CSV UTF-8.")
    text, key = read_text(path), column.lower()
    records: list[Record] | None
    if suffix in (".jsonl", ".ndjson", ".json"):
        records = _json_lines(path, text)
    else:
        records = _delimited(
            path, text, key, required=suffix in (".csv", ".tsv") or bool(label_column)
        )
    if records is None:
        return read_lines(path), None
    if not records:
        raise InputError(f"{path} has no rows.")
    label = (label_column or "label").lower()
    present = dict.fromkeys(name for _, cells in records for name in cells)
    for name in {key, label if label_column else key} - present.keys():
        raise InputError(f"{path}: {unknown('column', name, present)}")
    labelled = any(cells.get(label) for _, cells in records)
    for line, cells in records:
        for name in (key, label) if labelled else (key,):
            if not cells.get(name):
                raise InputError(
                    f"{path}, line {line}: `{name}` is empty. Fill it in, or remove the row."
                )
    labels = [cells[label] for _, cells in records] if labelled else None
    return [cells[key] for _, cells in records], labels


def _json_lines(path: Path, text: str) -> list[Record]:
    records = []
    for line, content in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if content.strip():
            try:
                cells = json.loads(content, parse_int=str, parse_float=str).items()
            except (ValueError, AttributeError):
                raise InputError(
                    f"{path}, line {line}: expected one JSON object per line."
                ) from None
            records.append(
                (line, {k.strip().lower(): str(v).strip() for k, v in cells if v is not None})
            )
    return records


def _delimited(path: Path, text: str, column: str, required: bool) -> list[Record] | None:
    """The header is the first row that names `column`, and it decides the delimiter."""
    delimiters = {".csv": ",\t;|", ".tsv": "\t,;"}.get(
        path.suffix.lower(), "\t,;" if required else "\t"
    )
    lines = io.StringIO(text, newline=None).readlines()
    for start, line in enumerate(lines[: 20 if required else 1]):
        for delimiter in delimiters:
            header = [
                cell.strip().lower()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if column in header and (required or len(header) > 1):
                return _rows(path, lines, start, header, delimiter)
    if not required:
        return None
    raise InputError(
        f"{path}: no header names a `{column}` column; the file begins {text[:60]!r}. "
        "Add a header, or set `data.column`."
    )


def _rows(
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


def read_list(given: str | list[str]) -> list[str]:
    """A list from the config, or from the file that it names."""
    return given if isinstance(given, list) else read_lines(Path(given).expanduser())

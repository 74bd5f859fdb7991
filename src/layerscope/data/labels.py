"""A file of labels for ready activations, and which label belongs to which row."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from layerscope.data.arrays import IDS, LABELS, as_texts
from layerscope.data.text_files import Table, read_headless, read_table
from layerscope.errors import InputError
from layerscope.identity import Identity

ID_LIKE = r"(^|[_ ])(id|file|filename|path|name|key)$"


@dataclass(frozen=True)
class Labels:
    path: Path
    values: list[str]
    ids: list[str] | None = None
    other_columns: dict[str, list[str]] = field(default_factory=dict)

    def of(self, samples: Identity, source: Path) -> list[str]:
        """The label of each row of the activations in `source`."""
        if self.ids is not None:
            return self._joined(self.ids, samples, source)
        if len(self.values) != samples.count:
            header = " If its first line is a header, call it `label`."
            raise InputError(
                f"{self.path} has {len(self.values)} labels, and {source} has {samples.count} "
                f"samples.{header if len(self.values) == samples.count + 1 else ''}"
            )
        for name, cells in self.other_columns.items():
            named_like_ids = (
                samples.ids and re.search(ID_LIKE, name) and len({*cells}) == len(cells)
            )
            if cells != samples.names and (named_like_ids or set(cells) == set(samples.names)):
                column = f"the column {name!r}" if name else "the column without a name"
                raise InputError(
                    f"{self.path}: {column} seems to hold ids or row numbers, but not those of "
                    f"{source} in its order. Call it `sample_id` to join by it. If the labels are "
                    "already in order, remove it (in pandas, with `index=False`)."
                )
        return self.values

    def _joined(self, ids: list[str], samples: Identity, source: Path) -> list[str]:
        """The table may cover more samples than the activations do."""
        known: dict[str, str] = {}
        for name, label in zip(ids, self.values, strict=True):
            if known.setdefault(name, label) != label:
                raise InputError(f"{self.path} gives the sample {name!r} two different labels.")
        if samples.ids is None and list(known) != samples.names:
            raise InputError(
                f"{self.path} has a `sample_id` column, but {source} has no ids to join it by. "
                "Save an array `sample_id` there, or put the labels in its order and remove "
                "the column."
            )
        for name in samples.names:
            if name not in known:
                raise InputError(f"{self.path} has no label for the sample {name!r} of {source}.")
        return [known[name] for name in samples.names]


def read_labels(path: Path) -> Labels:
    if path.suffix.lower() == ".npy":
        return Labels(path, _saved_by_numpy(path))
    table = read_table(path, LABELS)
    if table is None:
        return Labels(path, read_headless(path, "a header such as `sample_id,label`"))
    id_column = next((name for name in table.columns if name.replace(" ", "_") in IDS), None)
    ids = table.texts(id_column) if id_column else None
    return Labels(path, table.texts(table.key), ids, _rest(table))


def _rest(table: Table) -> dict[str, list[str]]:
    names = set(table.columns) - {table.key}
    return {name: [str(cells.get(name, "")) for _, cells in table.records] for name in names}


def _saved_by_numpy(path: Path) -> list[str]:
    try:
        return as_texts(np.load(path).reshape(-1))
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{path} cannot be read: {error}. Save the labels as `np.array(labels, dtype=str)`."
        ) from None

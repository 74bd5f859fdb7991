"""Metrics computed as a Recorder records: scalars for a logger, and the alarm for collapse."""

import math
import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from layerscope.api.measuring import measurement_of
from layerscope.errors import InputError
from layerscope.metrics.interface.running import Measurement
from layerscope.metrics.interface.view import row
from layerscope.numerics.intervals import Estimate
from layerscope.reporting.answers import collapse
from layerscope.reporting.answers.candidates import NONE
from layerscope.storage.activations import open_activations
from layerscope.storage.tables import tidy

type Metrics = Sequence[str | Callable[..., Any]] | str | Callable[..., Any]
PARTS = "rank", "samples", "y"
"""A row that has one of these columns is a point of a curve or a picture, and no scalar."""


class Monitor:
    def __init__(self, metrics: Metrics, labelled: bool) -> None:
        named = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
        self._measurements = [measurement_of(each, {}, True, {None: {}})[0] for each in named]
        self._tables: dict[Path, dict[str, pd.DataFrame]] = {}
        self._alarms: set[str] = set()
        if len({each.metric.name for each in self._measurements}) < len(self._measurements):
            raise InputError("two of the `metrics` have the same name.")
        for metric in (each.metric for each in self._measurements):
            if metric.kind in ("series", "model") or {"task", "concepts"} & {*metric.needs}:
                raise InputError(f"`{metric.name}` cannot be computed from one record.")
            if "labels" in metric.checks and not labelled:
                raise InputError(f"`{metric.name}` needs batches with two or more labels.")

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        names = [each.metric.name for each in self._measurements if self._tables]
        return {
            name: pd.concat([own[name] for own in self._tables.values()], ignore_index=True)
            for name in names
        }

    def update(self, series: list[Path]) -> dict[str, float]:
        """The scalars of the last file, which is new. Earlier ones are read after a restart."""
        if not self._measurements:
            return {}
        known = self._tables | {series[-1]: self._measured(series[-1])}
        self._tables = {path: known.get(path) or self._measured(path) for path in series}
        newest = self._tables[series[-1]]
        values = {key: value for table in newest.values() for key, value in _scalars(table).items()}
        return values | ({"collapse": float(self._has_collapsed())} if "spectrum" in newest else {})

    def _measured(self, path: Path) -> dict[str, pd.DataFrame]:
        def table(measurement: Measurement) -> pd.DataFrame:
            try:
                return tidy(measurement.of_activations([(stored.keys, stored.activations)]))
            except Exception as error:
                if not self._tables:  # at the first record, it is a mistake that the user can fix
                    raise
                note = f"`{measurement.metric.name}` failed at {path.stem}: {error!r}"
                warnings.warn(note, stacklevel=2)
                failed = row(measurement.metric.name, Estimate(math.nan, note=note))
                return tidy([stored.keys | failed])

        with open_activations(path) as stored:
            return {each.metric.name: table(each) for each in self._measurements}

    def _has_collapsed(self) -> bool:
        for found in collapse.answers(self.tables["spectrum"]):
            if found["answer"] not in (NONE, collapse.TOO_EARLY):
                if found["answer"] not in self._alarms:
                    self._alarms.add(found["answer"])
                    warnings.warn(f"collapse: {found['detail']}", stacklevel=4)
                return True
        return False


def _scalars(table: pd.DataFrame) -> dict[str, float]:
    """Named like `spread/mean/block_03`. A metric of pairs gives each layer with the next."""
    rows = table[table.reindex(columns=PARTS).isna().all(axis=1)]
    if "layer_a" in rows:
        following = rows["layer_a"].map(dict(pairwise(rows["layer_a"].unique())))
        rows = rows.assign(layer=rows["layer_a"] + "-" + rows["layer_b"])[
            rows["layer_b"] == following
        ]
    names = rows["statistic"] + "/" + rows["pooling"] + "/" + rows["layer"]
    return {name: x for name, x in zip(names, rows["value"], strict=True) if math.isfinite(x)}

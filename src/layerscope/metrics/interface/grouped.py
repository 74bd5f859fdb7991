"""Intervals for rows that come in groups, as the tokens of one text do.

A metric's own interval takes its rows to be independent, and so is too narrow for these. Here the
metric is computed again with each quarter of the groups left out.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from layerscope.metrics.interface.view import Row, View
from layerscope.numerics.intervals import FEWEST, Estimate, Margin, from_quarters

type Source = View | Mapping[Any, View]


def by_groups(
    measure: Callable[[Any], Iterable[Row]],
    source: Source,
    within: Mapping[str, tuple[float, float]],
) -> list[Row]:
    """The rows that `measure` gives for a view or a series of views, with sound intervals.

    `within` has the range of each statistic that has one.
    """
    rows = list(measure(source))
    first = source if isinstance(source, View) else next(iter(source.values()))
    if first.groups is None:
        return rows
    uncertain = {_key(row): row for row in rows if math.isfinite(row["low"])}
    _, groups = np.unique(first.groups, return_inverse=True)

    def of_groups(chosen: np.ndarray) -> list[float]:
        def part(view: View) -> View:
            return replace(view.take(np.flatnonzero(np.isin(groups, chosen))), intervals=False)

        rest = part(source) if isinstance(source, View) else {n: part(v) for n, v in source.items()}
        found = {_key(row): row["value"] for row in measure(rest)}
        return [found.get(key, math.nan) for key in uncertain]

    margins = Margin()
    if groups.max() + 1 < FEWEST:
        margins = Margin(note=f"an interval needs the tokens of at least {FEWEST} samples")
    elif uncertain and first.intervals:
        margins = from_quarters(of_groups, int(groups.max()) + 1)
    for place, row in enumerate(uncertain.values()):
        limits = within.get(row["statistic"], (-math.inf, math.inf))
        found = Estimate.around(row["value"], margins.at(place), row["chance"], row["note"], limits)
        row |= found._asdict()
    return rows


def _key(row: Row) -> tuple[Any, ...]:
    return tuple(value for name, value in row.items() if name not in Estimate._fields)

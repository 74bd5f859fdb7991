"""The answers that some tables hold, one row per question."""

from collections.abc import Iterable, Iterator

import pandas as pd

from layerscope.reporting.answers import best_layer, changes, collapse, pruning
from layerscope.reporting.answers.candidates import Answer
from layerscope.reporting.summaries import of

COLUMNS = ["question", "answer", "ties", "value", "low", "high", "detail"]


def answers(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """A table is known by its statistics. If two answer one question, the first counts."""
    rows = [each for table in tables if "statistic" in table for each in _answers_in(table)]
    found = pd.DataFrame(rows, columns=COLUMNS).drop_duplicates("question")
    order = ["best_layer", "prune", "collapse", "most_changed"]
    places = [order.index(name.rstrip("_0123456789")) for name in found["question"]]
    return found.iloc[pd.Series(places).argsort(kind="stable")].reset_index(drop=True)


def _answers_in(table: pd.DataFrame) -> Iterator[Answer]:
    statistics = set(table["statistic"])
    if "probe" in statistics and "control" not in table:
        yield from best_layer.answers(of(table, "probe"))
    if "loss_change" in statistics and "blocks" in table:
        yield from pruning.answers(table)
    if {"spread", "effective_rank"} <= statistics:
        yield from collapse.answers(table)
    if (
        "first_to_last_debiased" in statistics
        and of(table, "stability")["checkpoint"].nunique() > 1
    ):
        yield from changes.answers(of(table, "first_to_last_debiased"))
    if "cka_debiased" in statistics and "seed_b" in table:
        yield from changes.between_models(of(table, "cka_debiased"))

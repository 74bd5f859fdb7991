"""What did training or fine-tuning change? The layers that are least like their former selves."""

from collections.abc import Iterator

import pandas as pd

from layerscope.reporting.answers.candidates import (
    ALL_TIED,
    NONE,
    Answer,
    Candidates,
    answer,
    listed,
    tied_with,
)
from layerscope.reporting.summaries import has_same_layers
from layerscope.reporting.wording import under, with_interval

QUESTION = "most_changed"
UNCHANGED = 0.9999
"""Storing weights in half precision alone lowers CKA nearly this far."""


def between_models(rows: pd.DataFrame) -> Iterator[Answer]:
    if has_same_layers(rows):
        same = rows[rows["layer_a"] == rows["layer_b"]]
        yield from answers(same.assign(layer=same["layer_a"]))


def answers(rows: pd.DataFrame) -> Iterator[Answer]:
    """From each layer's debiased CKA before and after, under the first pooling."""
    pooling = rows["pooling"].iloc[0]
    own = rows[rows["pooling"] == pooling].assign(name=lambda each: each["layer"])
    most, least = Candidates(own, sign=-1), Candidates(own, sign=1)
    if not most.names:
        return
    numbers = most.estimate(most.best, searched=len(most.names)).clip(-1, 1)
    lowest = f"debiased CKA of {with_interval(*numbers)}"
    text, ties = (NONE, []) if numbers[0] > UNCHANGED else most.choice()
    if text == NONE:
        detail = f"no layer has changed: each has a debiased CKA above {UNCHANGED}."
    elif text == ALL_TIED:
        detail = f"no layer has clearly changed more than another: the lowest has a {lowest}."
    else:
        steadiest = [least.names[least.best], *least.ties()]
        highest = with_interval(*least.estimate(least.best, searched=len(most.names)).clip(-1, 1))
        detail = (
            f"{text} changed most, to a {lowest}.{tied_with(ties)} The least change is at "
            f"{listed(steadiest)}: {highest}."
        )
    start = under(pooling) or "in these activations, "
    yield answer(QUESTION, text, start[0].upper() + start[1:] + detail, *numbers, ties=ties)

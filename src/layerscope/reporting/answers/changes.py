"""What did training or fine-tuning change? The layers that are least like their former selves."""

from collections.abc import Iterator

import pandas as pd

from layerscope.layers import OUTSIDE_BLOCKS
from layerscope.reporting.answers.candidates import (
    ALL_TIED,
    NONE,
    Answer,
    Candidates,
    answer,
)
from layerscope.reporting.summaries import has_same_layers, why_undefined
from layerscope.wording import listed, under, with_interval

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
    # A class token before the first block is constant in every model.
    missing = own[own["value"].isna() & ~own["layer"].isin(OUTSIDE_BLOCKS.keys() - {"final_norm"})]
    if text == NONE:
        text, others = ("unknown", " other") if len(missing) else (NONE, "")
        detail = f"no{others} layer has changed: each has a debiased CKA above {UNCHANGED}."
    elif text == ALL_TIED:
        detail = f"no layer has clearly changed more than another: the lowest has a {lowest}."
    else:
        steady = f", tied with {listed(alike)}" if (alike := least.ties()) else ""
        highest = with_interval(*least.estimate(least.best, searched=len(most.names)).clip(-1, 1))
        detail = (
            f"{text} changed most, to a {lowest}.{most.caveats(ties)} The least change is at "
            f"{least.names[least.best]}: {highest}{steady}."
        )
    if text not in (NONE, "unknown") and not most.untested:
        detail += " A CKA of 1 means no change. The intervals hold for all "
        detail += f"{len(most.names)} layers at once."
    if len(missing):
        names = listed(list(missing["layer"].unique()))
        detail += f" There is no value for {names} ({why_undefined(missing)})."
    start = under(pooling) or "in these activations, "
    yield answer(QUESTION, text, start[0].upper() + start[1:] + detail, *numbers, ties=ties)

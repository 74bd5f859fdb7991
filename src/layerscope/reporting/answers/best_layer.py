"""Which layer should embeddings be taken from? The one with the best probe."""

from collections.abc import Iterator

import pandas as pd

from layerscope.layers import EACH_TOKEN
from layerscope.reporting.answers.candidates import (
    ALL_TIED,
    NONE,
    Answer,
    Candidates,
    answer,
)
from layerscope.reporting.summaries import at_last, layers_of, pooled
from layerscope.wording import number, with_interval

QUESTION = "best_layer"


def answers(rows: pd.DataFrame) -> Iterator[Answer]:
    rows, deepest = at_last(rows).dropna(subset="value"), layers_of(rows)[-1]
    if (rows["pooling"] != EACH_TOKEN).any():  # a probe of tokens scores other samples
        rows = rows[rows["pooling"] != EACH_TOKEN]
    if rows.empty or not (found := Candidates(rows.assign(name=pooled(rows)), sign=1)).names:
        return
    best, chance = found.seeds[0].iloc[found.best], rows["chance"].mean()
    numbers = found.held_out().clip(0, 1)
    score = f"{with_interval(*numbers)}, against {number(chance)} by chance"
    _, lowest, _ = found.estimate(found.best, searched=len(found.names))
    if (best["value"] if pd.isna(lowest) else lowest) <= chance:
        detail = f"No layer's probe is clearly better than chance: the best scores {score}."
        yield answer(QUESTION, NONE, detail, *numbers)
        return
    text, ties = found.choice()
    if text == ALL_TIED:
        detail = f"No layer's probe is clearly better than another's: the best scores {score}."
        yield answer(QUESTION, text, detail, *numbers, ties=ties)
        return
    own = found.seeds[0].reset_index().query("pooling == @best.pooling")
    last = own.index[own["layer"] == layers_of(own)[-1]][0]
    gain = f"It is the last layer{'' if best['layer'] == deepest else ' that has a probe'}."
    if last != found.best:
        gain = f"Its gain over {found.names[last]} is {with_interval(*found.held_out(last))}."
    detail = f"A probe reads the labels best from {text}, with an accuracy of {score}. {gain}"
    yield answer(QUESTION, text, detail + found.caveats(ties), *numbers, ties=ties)

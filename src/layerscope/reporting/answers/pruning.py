"""Which blocks can be pruned? For each length, the run that costs least to remove."""

import math
from collections.abc import Iterator

import pandas as pd

from layerscope.reporting.answers.candidates import ALL_TIED, Answer, Candidates, answer
from layerscope.reporting.summaries import at_last, of
from layerscope.wording import with_interval


def answers(table: pd.DataFrame) -> Iterator[Answer]:
    last = at_last(table)
    costs = of(last, "loss_change").dropna(subset="value")
    ends = costs["layer_a"].where(costs["layer_a"] == costs["layer_b"])
    costs = costs.assign(name=ends.fillna(costs["layer_a"] + " to " + costs["layer_b"]))
    for length, rows in costs.groupby("blocks"):
        question, found = f"prune_{int(length)}", Candidates(rows, sign=-1)
        if not found.names:
            detail = f"The seeds have no run of {int(length)} on all their shortlists."
            yield answer(question, "", f"{detail} Raise `shortlist`.")
            continue
        possible = of(last, "angular_distance").query("blocks == @length")["layer_a"].nunique()
        is_shortlist = possible > len(found.names)
        # A shortlist may be all tied while the runs outside it cost far more.
        text, ties = (found.names[found.best], found.ties()) if is_shortlist else found.choice()
        numbers = found.held_out()
        best = found.seeds[0].iloc[found.best]
        detail = (
            f"Removing {found.names[found.best]} ({best['modules'].replace(' ', ', ')}) changes "
            f"the {best['note'].split(';')[0]} by {with_interval(*numbers)}."
        )
        if len(found.seeds) == 1 and not math.isclose(numbers[0], best["value"], rel_tol=1e-3):
            detail += (
                " That value is cross-validated, since other samples may choose another run. On "
                f"all samples, this run's is {best['value']:.3g}."
            )
        detail += " No other run clearly costs more." if text == ALL_TIED else found.caveats(ties)
        if is_shortlist:
            detail += (
                f" The loss was measured for the {len(found.names)} most promising of {possible} "
                "runs, so others may tie too."
            )
        yield answer(question, text, detail, *numbers, ties=ties)

"""The transition zone: a dip in the similarity of adjacent blocks (TGO-II, section 5.4)."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from layerscope.errors import Undefined
from layerscope.layers import follows
from layerscope.numerics.intervals import Z95, proportion
from layerscope.reporting.findings.verdicts import (
    INCONCLUSIVE,
    NOT_SUPPORTED,
    SUPPORTED,
    Effect,
    Evidence,
    Untestable,
    bounds,
    enough,
    verdict,
)
from layerscope.reporting.summaries import adjacent, why_undefined

LEAST_DEPTH = 0.02


class Dip(NamedTuple):
    depth: np.ndarray
    place: int
    between: tuple[str, str]

    @property
    def verdict(self) -> str:
        return verdict(*bounds(self.depth)[1:], LEAST_DEPTH)


def neighbours(e: Evidence, table: str) -> pd.DataFrame:
    every = adjacent(e.at_every_block(table, table))
    if not all(map(follows, every["layer_b"], every["layer_a"])):
        raise Untestable("`layers` skips blocks, and such a gap would look like a dip")
    rows = enough(every, 3, "pairs of adjacent blocks")
    if list(rows["layer_a"][1:]) != list(rows["layer_b"][:-1]):
        reason = why_undefined(every[every["value"].isna()])
        raise Undefined(f"a missing value would look like a dip; {reason}")
    return rows


def deepest_dip(e: Evidence, table: str = "cka") -> Dip:
    rows = neighbours(e, table)
    values, count = rows["value"].to_numpy(), len(rows)
    depths = (
        np.minimum(
            np.maximum.accumulate(values)[:-2], np.maximum.accumulate(values[::-1])[::-1][2:]
        )
        - values[1:-1]
    )
    place = int(depths.argmax()) + 1
    # The pair was picked for looking deepest, so the intervals widen for every pair that was not.
    draws = e.draws(rows, widen=NormalDist().inv_cdf(1 - 0.025 / count) / Z95)
    left, right = values[:place].argmax(), place + 1 + values[place + 1 :].argmax()
    depth = np.minimum(draws[:, left], draws[:, right]) - draws[:, place]
    return Dip(depth, place, (rows["layer_a"].iloc[place], rows["layer_b"].iloc[place]))


def dips(e: Evidence, table: str) -> Effect:
    dip = deepest_dip(e, table)
    return Effect(dip.depth, "deepest between {} and {}".format(*dip.between), LEAST_DEPTH)


def lowest_at_four_and_five(e: Evidence) -> Effect:
    rows = neighbours(e, "cka")
    there, draws = (rows["layer_a"] == "block_04").to_numpy(), e.draws(rows)
    if not there.any():
        raise Untestable("the run has no blocks 4 and 5")
    lowest = rows.iloc[int(rows["value"].argmin())]
    return Effect(
        draws[:, ~there].min(axis=1) - draws[:, there][:, 0],
        f"lowest between {lowest['layer_a']} and {lowest['layer_b']}",
    )


def attention_changes_there(e: Evidence) -> Effect:
    dip, rows = deepest_dip(e), e.through_depth("attention", "entropy", 4)
    if not {*dip.between} <= {*rows["layer"]}:
        raise Untestable("attention was not measured on the layers of the dip")
    if dip.verdict != SUPPORTED:
        raise Undefined("there is no clear dip to compare with")
    steps = np.abs(np.diff(e.draws(rows), axis=1))
    place = list(rows["layer"]).index(dip.between[0])
    usual = np.quantile(np.delete(steps, place, axis=1), 0.75, axis=1)
    return Effect(
        steps[:, place] - usual,
        "entropy changes by {:.3f} between {} and {}".format(steps[0, place], *dip.between),
    )


def agreement(runs: list[Evidence]) -> dict[str, Any]:
    """Whether every seed and pooling has its dip, and in the same place."""
    if len({e.seed for e in runs}) < 2:
        raise Untestable("the rule needs two seeds")
    try:
        found = {(e.seed, e.pooling): deepest_dip(e) for e in runs}
    except Untestable:
        raise
    except Undefined as reason:
        return {"verdict": INCONCLUSIVE, "detail": str(reason)}
    places = [dip.place for dip in found.values() if dip.verdict == SUPPORTED]
    together = max(
        (sum(0 <= other - place <= 1 for other in places) for place in places), default=0
    )
    refuted = together < len(places) or any(dip.verdict == NOT_SUPPORTED for dip in found.values())
    holds = together == len(found)
    share = proportion(together / len(found), len(found))
    where = (
        f"seed {seed} {pooling}: "
        f"{'after ' + dip.between[0] if dip.verdict == SUPPORTED else 'no clear dip'}"
        for (seed, pooling), dip in found.items()
    )
    result = NOT_SUPPORTED if refuted else SUPPORTED if holds else INCONCLUSIVE
    return {
        "verdict": result,
        "effect": share.value,
        "low": share.low,
        "high": share.high,
        "detail": "; ".join(where),
    }

"""The transition zone: a dip in the similarity of adjacent blocks (TGO-II, section 5.4)."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from layerscope.errors import Undefined
from layerscope.layers import follows
from layerscope.numerics.intervals import proportion, t95
from layerscope.reporting.findings.verdicts import (
    INCONCLUSIVE,
    NOT_SUPPORTED,
    SUPPORTED,
    Effect,
    Evidence,
    Untestable,
    enough,
    unjudged,
    verdict,
)
from layerscope.reporting.paired import bounds
from layerscope.reporting.summaries import adjacent, why_undefined

LEAST_DEPTH = 0.02


class Dip(NamedTuple):
    depth: np.ndarray
    threshold: float
    place: int
    between: tuple[str, str]

    @property
    def verdict(self) -> str:
        _, low, high = bounds(self.depth)
        return verdict(low, high, self.threshold)


def neighbours(e: Evidence, table: str) -> pd.DataFrame:
    every = adjacent(e.at_every_block(table, table))
    if not all(map(follows, every["layer_b"], every["layer_a"], strict=True)):
        raise Untestable("`layers` skips blocks, and such a gap would look like a dip")
    rows = enough(every, 3, "pairs of adjacent blocks")
    if list(rows["layer_a"][1:]) != list(rows["layer_b"][:-1]):
        reason = why_undefined(every[every["value"].isna()])
        raise Undefined(f"a missing value would look like a dip; {reason}")
    return rows


def deepest_dip(e: Evidence, table: str = "cka") -> Dip:
    rows = enough(neighbours(e, table), 5, "pairs of adjacent blocks")
    values, inner = rows["value"].to_numpy(), len(rows) - 2
    [place], [roughness] = _deepest(values[None])[1:]
    # The pair was picked for looking deepest, so the intervals widen for every pair that was not.
    depth = _depths(e.draws(rows, searched=inner))[:, place - 1]
    threshold = max(LEAST_DEPTH, roughness * _depth_by_luck(len(rows)))
    between = rows["layer_a"].iloc[place], rows["layer_b"].iloc[place]
    return Dip(depth, threshold, int(place), between)


def _depths(curves: np.ndarray) -> np.ndarray:
    """How far each inner point lies below a point within two places on each side of it."""
    padded = np.pad(curves, ((0, 0), (1, 1)), "edge")
    higher = np.maximum(padded[:, :-1], padded[:, 1:])
    return np.minimum(higher[:, :-3], higher[:, 3:]) - curves[:, 1:-1]


def _deepest(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each curve's greatest depth, its place, and the median size of the steps elsewhere."""
    depths, steps = _depths(curves), np.abs(np.diff(curves))
    places = depths.argmax(axis=1) + 1
    elsewhere = np.abs(np.arange(steps.shape[1]) + 0.5 - places[:, None]) > 1
    roughness = np.median(steps[elsewhere].reshape(len(curves), -1), axis=1)
    return depths.max(axis=1), places, roughness


@cache
def _depth_by_luck(length: int) -> float:
    """The ratio of depth to roughness that 2.5% of Gaussian random walks of this length exceed."""
    walks = np.random.default_rng(0).standard_normal((20_000, length)).cumsum(axis=1)
    depth, _, roughness = _deepest(walks)
    return float(np.quantile(depth / roughness, 0.975))


def dips(e: Evidence, table: str) -> Effect:
    dip = deepest_dip(e, table)
    return Effect(dip.depth, "deepest between {} and {}".format(*dip.between), dip.threshold)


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
    others = np.delete(steps[0], place)
    return Effect(
        steps[:, place],
        "entropy changes by {:.3f} between {} and {}".format(steps[0, place], *dip.between),
        t95(len(others)) * np.sqrt(np.mean(others**2)),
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
        return unjudged(reason)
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
        "finding": f"Of {len(found)} combinations of seed and pooling, {together} have a clear dip "
        "in the CKA of adjacent blocks at the same place.",
        "effect": share.value,
        "low": share.low,
        "high": share.high,
        "detail": "; ".join(where),
    }

"""From a claim's effect to its verdict.

A rule computes an effect from table values. It is applied once to the values, and again to a
thousand copies that are perturbed within their intervals, which gives the effect's interval. With
several seeds that is widened to hold Student's interval over seeds. Checkpoints and layers are
never counted as samples.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from layerscope.errors import Undefined
from layerscope.numerics.intervals import Z95, mean_of, t95
from layerscope.reporting.summaries import at_last, block_mean, of, of_blocks

SUPPORTED, NOT_SUPPORTED, INCONCLUSIVE = "supported", "not supported", "inconclusive"
DRAWS = 1000
Tables = Mapping[str, pd.DataFrame]


class Untestable(Undefined):
    """The run lacks the checkpoints, blocks or seeds that a rule needs. Its claim is left out."""


class Evidence:
    """The tables of one seed and one pooling. Arrays have the values first, then the copies."""

    def __init__(
        self, tables: Tables, seed: int, pooling: str, untrained: int | None = None
    ) -> None:
        self.tables, self.seed, self.pooling = tables, seed, pooling
        self.untrained = untrained
        """The checkpoint that is known to hold no trained weights, if there is one."""
        self.poolings_read: dict[str, None] = {}
        self._rng = np.random.default_rng(0)

    def rows(self, table: str, statistic: str) -> pd.DataFrame:
        rows = of(self.tables[table], statistic)
        pooling = "tokens" if table == "token_covariance" else self.pooling
        rows = rows[(rows["seed"] == self.seed) & rows["pooling"].isin([pooling, ""])]
        if rows["value"].isna().all():
            raise Undefined(f"`{statistic}` has no values")
        self.poolings_read |= dict.fromkeys(filter(None, rows["pooling"].unique()))
        return rows

    def trained(self, table: str, statistic: str) -> pd.DataFrame:
        """A statistic's rows without the untrained checkpoint, which the paper leaves out too."""
        rows = self.rows(table, statistic).dropna(subset="checkpoint")
        return rows[~rows["checkpoint"].isin([self.untrained])]

    def through_training(self, table: str, statistic: str, least: int = 2) -> pd.DataFrame:
        """A statistic's mean over blocks at each trained checkpoint."""
        return enough(block_mean(self.trained(table, statistic)), least, "trained checkpoints")

    def through_depth(self, table: str, statistic: str, least: int = 1) -> pd.DataFrame:
        return enough(self.at_every_block(table, statistic), least, "blocks")

    def at_every_block(self, table: str, statistic: str) -> pd.DataFrame:
        """A statistic's rows for all blocks at the last checkpoint, even those without a value."""
        return of_blocks(at_last(self.rows(table, statistic)))

    def draws(self, rows: pd.DataFrame, widen: float = 1) -> np.ndarray:
        value, low, high = (rows[name].to_numpy(float) for name in ("value", "low", "high"))
        z = self._rng.standard_normal((DRAWS, len(rows))) * widen / Z95
        return np.vstack([value, value + z * np.where(z > 0, high - value, value - low)])

    def mean(self, rows: pd.DataFrame) -> np.ndarray:
        """The mean of the rows, assuming that their errors are fully correlated."""
        return self.draws(rows[["value", "low", "high"]].mean().to_frame().T)[:, 0]


def enough(rows: pd.DataFrame, least: int, what: str) -> pd.DataFrame:
    if len(rows) < least:
        raise Untestable(f"the rule needs {least} {what}")
    rows = rows.dropna(subset="value")
    if len(rows) < least:
        raise Undefined(f"too few {what} have values: the rule needs {least}")
    return rows


class Effect(NamedTuple):
    draws: np.ndarray
    detail: str = ""
    threshold: float = 0.0


@dataclass(frozen=True)
class Claim:
    name: str
    source: str
    statement: str
    rule: str
    figure: str
    tables: tuple[str, ...]
    effect: Callable[[Evidence], Effect]
    series: bool = False
    below: bool = False
    """Whether the claim is that the effect lies below its threshold, and not above."""
    within: tuple[float, float] = (-math.inf, math.inf)
    """The range of the effect. Its interval ends there."""


def bounds(draws: np.ndarray) -> tuple[float, float, float]:
    low, high = np.quantile(draws[1:], [0.025, 0.975])
    return float(draws[0]), float(np.minimum(low, draws[0])), float(np.maximum(high, draws[0]))


def verdict(low: float, high: float, threshold: float, below: bool = False) -> str:
    if below:
        return verdict(-high, -low, -threshold)
    return SUPPORTED if low > threshold else NOT_SUPPORTED if high <= threshold else INCONCLUSIVE


def judge_claim(claim: Claim, seeds: list[Evidence]) -> dict[str, Any]:
    """The verdict on one pooling of a run. Raises `Untestable` if the run cannot give one."""
    try:
        effects = [claim.effect(evidence) for evidence in seeds]
    except Untestable:
        raise
    except Undefined as reason:
        return {"verdict": INCONCLUSIVE, "detail": str(reason)}
    each = np.array([bounds(effect.draws) for effect in effects])
    value, low, high = each.mean(axis=0)
    details = [effects[0].detail]
    if len(seeds) > 1:
        across = mean_of(each[:, 0])
        low, high = np.minimum(low, across.low), np.maximum(high, across.high)
        details = [
            f"seed {evidence.seed}: {effect.detail}"
            for evidence, effect in zip(seeds, effects, strict=True)
            if effect.detail
        ]
    low, high = np.clip([low, high], *claim.within)
    if math.isnan(low):
        details.append("the tables give no interval")
    threshold = float(np.mean([effect.threshold for effect in effects]))
    found = {"effect": value, "low": low, "high": high, "threshold": threshold}
    return {
        "verdict": verdict(low, high, threshold, claim.below),
        **found,
        "pooling": " and ".join(seeds[0].poolings_read),
        "detail": "; ".join(filter(None, details)),
    }


def correlation(a: np.ndarray, b: np.ndarray, by_rank: bool = False) -> np.ndarray:
    """Along the last axis. It is 0 where a side is constant, and NaN where it has no interval."""
    if by_rank:
        a, b = (pd.DataFrame(x).rank(axis=1).to_numpy() for x in (a, b))
    a, b = (x - x.mean(axis=1, keepdims=True) for x in (a, b))
    return (a * b).sum(axis=1) / np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1)).clip(1e-300)


def beyond_luck(count: int) -> float:
    """The threshold of a correlation over this many independent pairs: 0.5, or the 2.5% level if
    that is higher.

    The values of neighbouring checkpoints or blocks are not independent. Two unrelated random
    walks often correlate strongly, so a rule correlates their steps.
    """
    return max(0.5, t95(count - 2) / math.sqrt(t95(count - 2) ** 2 + count - 2))

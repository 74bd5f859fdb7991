"""From a claim's effect to its verdict.

A rule computes an effect from table values. It is applied once to the values, and again to many
copies in which they move together as their errors do, which gives the effect's interval. With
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
from layerscope.numerics.intervals import joined, t95
from layerscope.reporting.paired import Perturbation, across_seeds, bounds, group_means
from layerscope.reporting.summaries import at_last, block_mean, of, of_blocks
from layerscope.wording import number, under, with_interval

SUPPORTED, NOT_SUPPORTED, INCONCLUSIVE = "supported", "not supported", "inconclusive"
type Tables = Mapping[str, pd.DataFrame]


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
        self.draws = Perturbation().draws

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

    def mean(self, rows: pd.DataFrame) -> np.ndarray:
        return self.draws(group_means(rows, np.zeros(len(rows), int)))[:, 0]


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
    quantity: str
    """The effect in words, as the subject of a sentence."""
    rule: str
    figure: str
    tables: tuple[str, ...]
    effect: Callable[[Evidence], Effect]
    series: bool = False
    other_figures: str = ""
    """Those that show the rest of the claim, with spaces between them."""
    below: bool = False
    """Whether the claim is that the effect lies below its threshold, and not above."""
    within: tuple[float, float] = (-math.inf, math.inf)
    """The range of the effect. Its interval ends there."""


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
        return unjudged(reason)
    value, low, high = across_seeds(
        np.array([bounds(effect.draws) for effect in effects]), len(seeds)
    )
    details = [effects[0].detail]
    if len(seeds) > 1:
        details = [
            f"seed {evidence.seed}: {effect.detail}"
            for evidence, effect in zip(seeds, effects, strict=True)
            if effect.detail
        ]
    low, high = np.clip([low, high], *claim.within)
    if math.isnan(low):
        details.append("some of its values have no interval, and the table's notes say why")
    threshold = float(np.mean([effect.threshold for effect in effects]))
    found: dict[str, Any] = {"effect": value, "low": low, "high": high, "threshold": threshold}
    found |= {"verdict": verdict(low, high, threshold, claim.below)}
    found |= {"pooling": " and ".join(seeds[0].poolings_read)}
    return found | {"finding": sentence(claim, **found), "detail": joined(*details)}


def unjudged(reason: Undefined) -> dict[str, Any]:
    finding = f"This cannot be judged: {reason}."
    return {"verdict": INCONCLUSIVE, "finding": finding, "detail": str(reason)}


def sentence(
    claim: Claim,
    effect: float,
    low: float,
    high: float,
    threshold: float,
    verdict: str,
    pooling: str,
) -> str:
    """A verdict in words, with its quantity, its direction and its pooling."""
    side = "below" if claim.below else "above"
    relation = {SUPPORTED: "clearly", NOT_SUPPORTED: "not", INCONCLUSIVE: "not clearly"}[verdict]
    text = (
        f"{under(pooling)}{claim.quantity} is {with_interval(effect, low, high)}, which is "
        f"{relation} {side} {number(threshold)}."
    )
    return text[0].upper() + text[1:]


def correlation(a: np.ndarray, b: np.ndarray, by_rank: bool = False) -> np.ndarray:
    """Along the last axis. It is 0 where a side is constant, and NaN where it has no interval."""
    if by_rank:
        a, b = (pd.DataFrame(x).rank(axis=1).to_numpy() for x in (a, b))
    a, b = (x - x.mean(axis=1, keepdims=True) for x in (a, b))
    return (a * b).sum(axis=1) / np.sqrt((a * a).sum(axis=1) * (b * b).sum(axis=1)).clip(1e-300)


def correlated(a: np.ndarray, b: np.ndarray, by_rank: bool = False, detail: str = "") -> Effect:
    """The correlation of two series, against 0.5, or the 2.5% level of luck if that is higher.

    The values of neighbouring checkpoints or blocks are not independent, and two unrelated smooth
    curves often correlate strongly. Luck is therefore judged on the effective number of pairs,
    which follows from each series' autocorrelation (Bartlett, 1935).
    """
    count = a.shape[1]
    # A short series understates its autocorrelation r by about (1 + 4 r) / count (Kendall, 1954).
    found = np.array([correlation(x[:1, 1:], x[:1, :-1])[0] for x in (a, b)])
    shared = np.prod((found + (1 + 4 * found) / count).clip(0, 1))
    if (freedom := count * (1 - shared) / (1 + shared) - 2) < 1:
        raise Undefined("both curves are so smooth that they would correlate by luck alone")
    luck = 1 / math.sqrt(1 + freedom / t95(freedom) ** 2)
    return Effect(correlation(a, b, by_rank), detail, max(0.5, luck))

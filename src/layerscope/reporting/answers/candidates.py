"""Choosing the best of several rows, and saying which others tie with it."""

from typing import Any

import numpy as np
import pandas as pd

from layerscope.numerics.intervals import t95
from layerscope.reporting.paired import Perturbation, across_seeds, bounds, independent_seeds
from layerscope.wording import listed

type Answer = dict[str, Any]
NONE, ALL_TIED = "none", "all tied"
ROUNDING = 1e-6


def answer(question: str, text: str, detail: str, *numbers: float, ties: Any = ()) -> Answer:
    """`numbers` are the value and the ends of its interval."""
    found = {"question": question, "answer": text, "ties": "; ".join(ties), "detail": detail}
    return found | dict(zip(("value", "low", "high"), numbers, strict=False))


class Candidates:
    """Rows with a `name`, one for each seed. Those that lack a value in any seed are left out.

    `sign` is 1 if a higher value is better, and -1 if a lower one is.
    """

    def __init__(self, rows: pd.DataFrame, sign: int) -> None:
        seeds = rows.groupby([name for name in ("seed", "seed_b") if name in rows])
        counts = rows.groupby("name", sort=False)["value"].count()
        self.names: list[str] = list(counts.index[counts == seeds.ngroups])
        self.seeds = [own.set_index("name").loc[self.names] for _, own in seeds]
        self.sign, self._draws = sign, Perturbation().draws
        self._by_seed = np.array([own["value"].to_numpy(float) for own in self.seeds])
        self.values, self._independent = self._by_seed.mean(axis=0), independent_seeds(rows)
        lacking = rows["low"].isna().groupby(rows["name"]).any()
        self.untested = [name for name in self.names if lacking[name]]
        """Those without an interval. They tie with none, and none with them."""

    @property
    def best(self) -> int:
        """Of equal values, the first."""
        scores = self.sign * self.values
        return int((scores >= scores.max() - ROUNDING).argmax())

    def estimate(self, place: int, minus: int | None = None, searched: int = 1) -> np.ndarray:
        """One candidate's value with its interval, or its paired difference from another."""
        each = np.array([self._bounds(own, place, minus, searched) for own in self.seeds])
        margin = None if minus is None else self._margin_of_a_difference(searched)
        return across_seeds(each, self._independent, margin)

    def _margin_of_a_difference(self, searched: int) -> float:
        """Over seeds. A few seeds say little of one pair, so all candidates share one variance."""
        gaps = self._by_seed - self._by_seed.mean(axis=1, keepdims=True)
        if not (freedom := (self._independent - 1) * (len(self.names) - 1)):
            return 0.0
        variance = gaps.var(axis=0, ddof=1).sum() / (len(self.names) - 1)
        return float(t95(freedom, searched) * np.sqrt(2 * variance / self._independent))

    def held_out(self, minus: int | None = None) -> np.ndarray:
        """The same for the best, without the luck that made it the best.

        Each fold of the samples scores the candidate that the other folds choose.
        """

        def folds(own: pd.DataFrame, column: str) -> np.ndarray:
            return np.array([text.split() for text in own[column]], float)

        if not all("by_fold" in own and own["by_fold"].all() for own in self.seeds):
            return self.estimate(self.best, minus, len(self.names))
        choosing = np.mean([folds(own, "without_fold") for own in self.seeds], axis=0)
        chosen = (self.sign * choosing).argmax(axis=0)

        def of_seed(own: pd.DataFrame) -> np.ndarray:
            scores = folds(own, "by_fold")
            shift = (scores[chosen, range(len(chosen))] - scores[self.best]).mean()
            # The choice varies, so the interval is the widest of the chosen candidates'.
            each = np.array([self._bounds(own, i, minus) for i in [self.best, *chosen]])
            reach = each - each[:, :1]
            return each[0, 0] + shift + np.array([0, reach[:, 1].min(), reach[:, 2].max()])

        margin = None if minus is None else self._margin_of_a_difference(1)
        return across_seeds(np.array(list(map(of_seed, self.seeds))), self._independent, margin)

    def ties(self) -> list[str]:
        """The others that are not clearly worse than the best, allowing for the search."""
        others = [i for i, name in enumerate(self.names) if name not in self.untested]
        if self.best not in others:
            return []
        others.remove(self.best)
        # The best is itself the most striking, so any difference must hold among all pairs.
        pairs = len(self.names) * len(others) // 2
        if not any(self._is_worse(place, pairs) for place in others):
            return [self.names[place] for place in others]
        return [self.names[place] for place in others if not self._is_worse(place, len(others))]

    def _is_worse(self, place: int, searched: int) -> bool:
        return bool((self.sign * self.estimate(self.best, place, searched)).min() > ROUNDING)

    def _bounds(
        self, own: pd.DataFrame, place: int, minus: int | None, searched: int = 1
    ) -> np.ndarray:
        if place == minus:
            return np.zeros(3)
        draws = self._draws(own.iloc[[place] if minus is None else [place, minus]], searched)
        return bounds(draws[:, 0] - draws[:, 1:].sum(axis=1))

    def choice(self) -> tuple[str, list[str]]:
        """The best one's name and its ties, or `all tied` and every name."""
        ties = self.ties()
        if ties and len(ties) == len(self.names) - 1:
            return ALL_TIED, self.names
        return self.names[self.best], ties

    def caveats(self, ties: list[str]) -> str:
        """Sentences on the best one's ties."""
        text = f" It ties with {listed(ties)}." if ties else ""
        if self.names[self.best] in self.untested:
            return " It has no interval, so others may be no worse."
        return text + f" For want of an interval, {listed(self.untested)} may tie too." * bool(
            self.untested
        )

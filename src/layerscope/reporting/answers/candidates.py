"""Choosing the best of several rows, and saying which others tie with it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from layerscope.reporting.paired import Perturbation, across_seeds, bounds

Answer = dict[str, Any]
NONE, ALL_TIED = "none", "all tied"
ROUNDING = 1e-6


def answer(question: str, text: str, detail: str, *numbers: float, ties: Any = ()) -> Answer:
    """`numbers` are the value and the ends of its interval."""
    found = {"question": question, "answer": text, "ties": "; ".join(ties), "detail": detail}
    return found | dict(zip(("value", "low", "high"), numbers, strict=False))


def listed(names: list[str], most: int = 4) -> str:
    shown = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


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
        self.values = np.mean([own["value"].to_numpy(float) for own in self.seeds], axis=0)

    @property
    def best(self) -> int:
        """Of equal values, the first."""
        scores = self.sign * self.values
        return int((scores >= scores.max() - ROUNDING).argmax())

    def estimate(self, place: int, minus: int | None = None, searched: int = 1) -> np.ndarray:
        """One candidate's value with its interval, or its paired difference from another."""
        return self._over_seeds(lambda own: self._bounds(own, place, minus, searched), searched)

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

        return self._over_seeds(of_seed)

    def ties(self) -> list[str]:
        """The others that are not clearly worse than the best, allowing for the search."""
        others = [place for place in range(len(self.names)) if place != self.best]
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

    def _over_seeds(
        self, of_seed: Callable[[pd.DataFrame], np.ndarray], searched: int = 1
    ) -> np.ndarray:
        return np.array(across_seeds(np.array([of_seed(own) for own in self.seeds]), searched))

    def choice(self) -> tuple[str, list[str]]:
        """The best one's name and its ties, or `all tied` and every name."""
        ties = self.ties()
        if ties and len(ties) == len(self.names) - 1:
            return ALL_TIED, self.names
        return self.names[self.best], ties


def tied_with(ties: list[str]) -> str:
    return f" It ties with {listed(ties)}." if ties else ""

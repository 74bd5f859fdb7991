"""Per-sample values gathered over batches, and turned into rows."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from layerscope.metrics.interface.view import Row, row
from layerscope.numerics.intervals import Estimate, mean_of_samples

type Key = tuple[str, str, tuple[tuple[str, int], ...]]


class SampleMeans:
    def __init__(self) -> None:
        self._values: dict[Key, list[np.ndarray]] = defaultdict(list)
        self._chances: dict[Key, list[np.ndarray]] = defaultdict(list)

    def add(
        self,
        layer: str,
        statistic: str,
        values: torch.Tensor,
        chance: torch.Tensor | float | None = None,
        **keys: int,
    ) -> None:
        """Keep one batch's values of a statistic, which are one per sample."""
        key = layer, statistic, tuple(keys.items())
        self._values[key].append(values.cpu().double().numpy())
        if chance is not None:
            self._chances[key].append(np.atleast_1d(torch.as_tensor(chance).cpu().double().numpy()))

    def rows(self, note: str = "") -> Iterator[Row]:
        for key, parts in self._values.items():
            values, chances = np.concatenate(parts), np.concatenate([[], *self._chances[key]])
            chances = chances[np.isfinite(chances)]
            chance = chances.mean() if len(chances) else math.nan
            found = (
                mean_of_samples(values, chance, note)
                if np.isfinite(values).any()
                else Estimate(math.nan, note="no sample has enough distinct tokens")
            )
            yield row(key[1], found, layer=key[0], **dict(key[2]))

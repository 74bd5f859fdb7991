"""Tokens as samples: a seeded draw from all real tokens, made while the batches pass.

Each token's rank comes from its sample's hash and its position. So every checkpoint, layer and
batch size draws the same tokens, and memory holds little more than those.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from layerscope.errors import InputError
from layerscope.models.batches import Batch
from layerscope.models.network import Layer
from layerscope.models.pooling import real_tokens


class TokenDraw:
    def __init__(self, most: int, hashes: Sequence[int]) -> None:
        """`hashes` has one for each sample, at the latest when its batch arrives."""
        self.most, self.hashes = most, hashes
        self._worst = np.uint64(2**64 - 1)
        self._ranks: list[np.ndarray] = []
        self._rows: list[np.ndarray] = []
        self._values: dict[str, list[np.ndarray]] = defaultdict(list)
        self._batch: Batch | None = None

    def add(self, layer: Layer, tokens: torch.Tensor, batch: Batch) -> None:
        real = real_tokens(layer, tokens, batch)[:, layer.added :]
        places = real.nonzero().cpu().numpy()
        if batch is not self._batch:
            self._begin(batch, layer, places)
        elif not np.array_equal(places, self._places) or layer.half != self._first.half:
            raise InputError(
                f"`pooling: none` needs layers with the same positions, but {self._first.name} and "
                f"{layer.name} differ. Name those of one stage or half under `layers`."
            )
        rows, positions = self._places[self._drawn].T.tolist()
        self._values[layer.name].append(
            tokens[:, layer.added :][rows, positions].float().cpu().numpy()
        )

    def _begin(self, batch: Batch, layer: Layer, places: np.ndarray) -> None:
        if sum(map(len, self._ranks)) > 1.5 * self.most:
            self._prune()
        self._batch, self._first, self._places = batch, layer, places
        hashes = np.array([self.hashes[i] for i in batch.index], np.uint64)
        ranks = _scrambled(_scrambled(hashes)[places[:, 0]] + places[:, 1].astype(np.uint64))
        self._drawn = ranks <= self._worst
        rows, positions = places[self._drawn].T
        has_ids = layer.aligned and not (ids := batch.main_of(layer.half)).is_floating_point()
        token_ids = ids.cpu().numpy()[rows, positions] if has_ids else np.full(len(rows), -1)
        self._ranks.append(ranks[self._drawn])
        self._rows.append(np.column_stack([batch.index[rows], positions, token_ids]))

    def _prune(self) -> None:
        """Keep the best ranks, in the order of the samples and their positions."""
        ranks, rows = np.concatenate(self._ranks), np.concatenate(self._rows)
        kept = np.lexsort((rows[:, 0], ranks))[: self.most]
        if len(kept) == self.most:
            self._worst = ranks[kept[-1]]
        kept = kept[np.lexsort((rows[kept, 1], rows[kept, 0]))]
        self._ranks, self._rows = [ranks[kept]], [rows[kept]]
        for name, parts in self._values.items():
            self._values[name] = [np.concatenate(parts)[kept]]

    def result(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Each layer's drawn tokens, and for each of them its sample, position and token id."""
        self._prune()
        return {name: parts[0] for name, parts in self._values.items()}, self._rows[0]


def _scrambled(x: np.ndarray) -> np.ndarray:
    """The output function of the SplitMix64 generator, which makes close numbers unrelated."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)

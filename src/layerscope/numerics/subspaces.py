"""The leading subspace of a layer, as SVCCA and PWCCA use it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layerscope.numerics.arrays import Array, beside, centred, host, require_samples, row_dots
from layerscope.numerics.intervals import Margin, Pairs, from_quarters
from layerscope.numerics.principal import principal

type Compare = Callable[[list[Subspace]], np.ndarray]


@dataclass(frozen=True)
class Subspace:
    basis: Array
    """N x k, with orthonormal columns."""
    scores: Array = None
    """The samples on some more components than k, so that a part of them can choose its own."""
    energy: np.ndarray | None = None
    """Each sample's squared length in the whole layer."""
    features: Array = None
    """basis^T X: k x D."""


@dataclass(frozen=True)
class Truncation:
    variance: float
    max_components: int | None
    intervals: bool = False
    keep_features: bool = False

    def subspace(self, x: Array) -> Subspace:
        require_samples(len(x), 3, "canonical correlation")
        y = centred(x)
        whole = principal(y)
        size = whole.holding(self.variance, self.max_components)
        basis = whole.whitened(size)
        features = basis.T @ y if self.keep_features else None
        if not self.intervals:
            return Subspace(basis, features=features)
        return Subspace(basis, whole.scores(size + size // 2 + 4), host(row_dots(y, y)), features)

    def held(self, samples: int, width: int) -> int:
        """Bytes at most: the basis and its joined copy, and as much again twice for intervals."""
        size = min(self.max_components or width, width, samples)
        return 8 * samples * size * (6 if self.intervals else 2)

    def pairs(self, spaces: list[Subspace], compare: Compare, chances: Compare) -> Pairs:
        """Compare the subspaces, leaving out pairs that must overlap for want of samples."""
        count = len(spaces[0].basis)
        sizes = np.array([space.basis.shape[1] for space in spaces])
        needed = sizes[:, None] + sizes + 1
        value = np.where(needed <= count, compare(spaces), np.nan)
        notes = {}
        for a, b in np.argwhere(needed > count):
            notes[a, b] = (
                f"{sizes[a]} and {sizes[b]} directions must overlap: use at least "
                f"{needed[a, b]} samples, or at most {(count - 1) // 2} directions"
            )
        if not self.intervals:
            return Pairs(value, notes=notes)
        least = 2 * needed  # with fewer, the parts come close to overlapping by construction
        for a, b in np.argwhere(least > count):
            notes.setdefault((a, b), f"an interval needs at least {least[a, b]} samples")

        def on_part(rows: np.ndarray) -> np.ndarray:
            values = compare([self._part(space, rows) for space in spaces])
            return np.where(least <= count, values, np.nan)

        margin = Margin()
        if (least <= count).any():
            margin = from_quarters(on_part, count)
        return Pairs(value, margin, np.where(needed <= count, chances(spaces), np.nan), notes)

    def _part(self, space: Subspace, rows: np.ndarray) -> Subspace:
        assert space.energy is not None
        picked = beside(space.scores, rows)
        scores = space.scores[picked]
        mean = scores.mean(axis=0)
        part = principal(scores - mean)
        if not len(part.energies):  # these samples are all alike
            return Subspace(space.basis[picked] * 0, features=space.features)
        total = space.energy[rows].sum() - len(rows) * float(mean @ mean)
        basis = part.whitened(part.holding(self.variance, self.max_components, total))
        features = basis.T @ space.basis[picked] @ space.features if self.keep_features else None
        return Subspace(basis, features=features)

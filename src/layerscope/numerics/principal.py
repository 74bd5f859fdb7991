"""Principal components, from whichever of X^T X and X X^T is smaller."""

from dataclasses import dataclass

import numpy as np

from layerscope.numerics.arrays import Array, beside, host, namespace


@dataclass(frozen=True)
class Principal:
    x: Array
    energies: np.ndarray
    """Squared singular values, largest first, without those lost in rounding."""
    vectors: Array

    def whitened(self, count: int) -> Array:
        """The leading left singular vectors: N x count, with orthonormal columns."""
        count = min(count, len(self.energies))
        leading = namespace(self.x).flip(self.vectors[:, -count:], (1,))
        if is_wide(self.x):
            return leading
        return self.x @ (leading / beside(self.x, np.sqrt(self.energies[:count])))

    def scores(self, count: int) -> Array:
        return self.whitened(count) * beside(self.x, np.sqrt(self.energies[:count]))

    def holding(self, variance: float, most: int | None, total: float | None = None) -> int:
        """How many leading directions hold this share of the variance."""
        held = np.cumsum(self.energies) / (total or self.energies.sum())
        return min(int(np.searchsorted(held, variance - 1e-12)) + 1, most or len(held), len(held))


def is_wide(x: Array) -> bool:
    return x.shape[0] < x.shape[1]


def small_side(x: Array) -> Array:
    return x @ x.T if is_wide(x) else x.T @ x


def significant(ascending: Array, epsilon: float = float(np.finfo(np.float64).eps)) -> np.ndarray:
    """Eigenvalues, largest first, down to the rounding error of the matrix they came from."""
    values = host(ascending)[::-1]
    return values[values > values[0] * epsilon * max(len(values), 64)]


def principal(x: Array) -> Principal:
    """Decompose a float64 matrix as it is; centring is the caller's choice."""
    values, vectors = namespace(x).linalg.eigh(small_side(x))
    return Principal(x, significant(values), vectors)


def energies(x: Array) -> np.ndarray:
    return significant(namespace(x).linalg.eigvalsh(small_side(x)))


def plane(x: Array) -> np.ndarray:
    """The rows on the first two right singular vectors, with signs that do not vary by chance."""
    points = np.zeros((len(x), 2))
    scores = host(principal(x).scores(2))
    points[:, : scores.shape[1]] = scores * np.where((scores**3).sum(axis=0) < 0, -1, 1)
    return points


def cross_products(bases: list[Array]) -> Array:
    """A^T B for every two of these N x k matrices, padded with zeros: L x L x k x k."""
    first, size = bases[0], max(basis.shape[1] for basis in bases)
    joined = namespace(first).zeros(
        (len(first), len(bases) * size), dtype=first.dtype, device=first.device
    )
    for i, basis in enumerate(bases):
        joined[:, i * size : i * size + basis.shape[1]] = basis
    return (joined.T @ joined).reshape(len(bases), size, len(bases), size).swapaxes(1, 2)


def singular_values(matrices: Array) -> np.ndarray:
    """Singular values, accurate to about 1e-8 of the largest, in half the time of an SVD."""
    squares = namespace(matrices).linalg.eigvalsh(matrices @ matrices.mT)
    return np.sqrt(host(squares).clip(0))


def narrowed(x: Array) -> Array:
    """The same geometry in no more columns than rows."""
    return principal(x).scores(len(x)) if is_wide(x) else x

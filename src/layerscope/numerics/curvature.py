"""The spectrum of a symmetric matrix that is known only by its products with vectors."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh_tridiagonal
from scipy.sparse.linalg import LinearOperator, eigsh

Product = Callable[[np.ndarray], np.ndarray]
TOLERANCE = 1e-2


def _basis_size(count: int) -> int:
    return 2 * count + 6


def largest_size(count: int) -> int:
    """The largest matrix that `largest` takes: ARPACK indexes its basis with 32-bit integers."""
    return 2**31 // _basis_size(count)


def largest(product: Product, size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest eigenvalues, in falling order, and their vectors as columns."""
    start = np.random.default_rng(0).standard_normal(size, dtype=np.float32)
    operator = LinearOperator((size, size), matvec=product, dtype=np.float32)
    values, vectors = eigsh(
        operator, count, which="LA", v0=start, ncv=min(_basis_size(count), size), tol=TOLERANCE
    )
    return values[::-1], vectors[:, ::-1]


def quadrature(
    product: Product, size: int, steps: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights of the spectral density, by Lanczos from one random vector of signs.

    Their weighted mean, times `size`, is Hutchinson's estimate of the trace.
    """
    vector = (2 * rng.integers(2, size=size, dtype=np.int8) - 1).astype(np.float32) / np.float32(
        size**0.5
    )
    before, diagonal, beside = np.zeros_like(vector), [], [0.0]
    for _ in range(min(steps, size)):
        image = product(vector) - np.float32(beside[-1]) * before
        diagonal.append(float(np.sum(image * vector, dtype=np.float64)))
        image -= np.float32(diagonal[-1]) * vector
        beside.append(float(np.sum(image * image, dtype=np.float64) ** 0.5))
        if beside[-1] <= 1e-6 * max(map(abs, diagonal)):
            break
        before, vector = vector, image / np.float32(beside[-1])
    nodes, vectors = eigh_tridiagonal(diagonal, beside[1:-1])
    return nodes, vectors[0] ** 2

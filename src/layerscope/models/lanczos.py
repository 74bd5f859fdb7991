"""The spectrum of a symmetric matrix that is known only by its products with vectors.

A vector is as large as a model, so the work is done in place, on two of them.
"""

from collections.abc import Callable, Iterator
from os import SEEK_END
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

type AddProduct = Callable[[Tensor, Tensor], Any]
"""Adds the matrix times its first argument to its second."""

TOLERANCE = 1e-2
"""An eigenvalue has converged when its residual is this share of it."""
ROUNDING = 1e-6
"""What is smaller than this share of the matrix's norm counts as zero."""
ORTHOGONAL = 1e-5
"""A smaller cosine between two vectors of the basis is left as it is."""
MOST_BYTES_IN_MEMORY = 2**28
PIECE = 2**20


def dot(a: Tensor, b: Tensor) -> float:
    """Summed in a cascade: BLAS loses several digits over a hundred million terms."""
    pieces = zip(a.split(PIECE), b.split(PIECE), strict=True)
    return float(torch.stack([(x * y).sum() for x, y in pieces]).sum())


def basis_file() -> SpooledTemporaryFile[bytes]:
    return SpooledTemporaryFile(MOST_BYTES_IN_MEMORY)


class Lanczos:
    """The Lanczos process, from a random vector of signs.

    With a `basis` file, it keeps its vectors there and holds them orthogonal. Without that, an
    eigenvalue that has converged appears again, which does no harm to the quadrature.
    """

    def __init__(
        self,
        add_product: AddProduct,
        zeros: Callable[[], Tensor],
        seed: int,
        basis: SpooledTemporaryFile[bytes] | None = None,
    ) -> None:
        self.add_product, self.basis, self.before = add_product, basis, zeros()
        self.size, self.generator = len(self.before), torch.Generator().manual_seed(seed)
        self.vector = self._signs().to(self.before.device)
        self.diagonal: list[float] = []
        self.beside = [0.0]

    def quadrature(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The nodes and weights of the spectral density.

        Their weighted mean, times the matrix's size, is Hutchinson's estimate of the trace.
        """
        self._step()
        while len(self.diagonal) < min(steps, self.size) and self.beside[-1]:
            self._step()
        nodes, vectors = self._ritz_pairs()
        return nodes, vectors[0] ** 2

    def largest(self, count: int) -> Iterator[Tensor]:
        """The eigenvectors of the largest eigenvalues, in falling order. This ends the process.

        Each is overwritten by the next.
        """
        while len(self.diagonal) < self.size and not self._has_converged(count):
            self._step()
        del self.before
        for weights in self._ritz_pairs()[1].T[:count]:
            self.vector.zero_()
            for step, weight in enumerate(weights):
                self._add_stored(step, weight, self.vector)
            yield self.vector

    def _step(self) -> None:
        if self.basis:
            self.basis.seek(0, SEEK_END)
            self.basis.write(self.vector.cpu().numpy().data)
        image = self.before.mul_(-self.beside[-1])
        self.add_product(self.vector, image)
        self.diagonal.append(dot(image, self.vector))
        length = self._orthonormalise(image.sub_(self.vector, alpha=self.diagonal[-1]))
        if length <= ROUNDING * max(map(abs, self.diagonal + self.beside)):
            # The vectors so far span an invariant subspace, so the process starts afresh.
            length = 0.0
            self._orthonormalise(image.copy_(self._signs()))
        self.beside.append(length)
        self.before, self.vector = self.vector, image

    def _orthonormalise(self, vector: Tensor) -> float:
        length = dot(vector, vector) ** 0.5
        for step in range(len(self.diagonal) if self.basis else 0):
            overlap = sum(dot(*pieces) for pieces in self._beside_stored(step, vector))
            if abs(overlap) > ORTHOGONAL * length:
                self._add_stored(step, -overlap, vector)
                length = dot(vector, vector) ** 0.5
        vector /= length or 1.0
        return length

    def _add_stored(self, step: int, weight: float, vector: Tensor) -> None:
        for piece, stored in self._beside_stored(step, vector):
            piece.add_(stored, alpha=weight)

    def _beside_stored(self, step: int, vector: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each piece of this vector, with the same piece of the basis vector of that step."""
        assert self.basis
        self.basis.seek(step * vector.nbytes)
        buffer = torch.empty(min(PIECE, self.size))
        for piece in vector.split(PIECE):
            self.basis.readinto(buffer[: len(piece)].numpy())
            yield piece, buffer[: len(piece)].to(vector.device)

    def _signs(self) -> Tensor:
        ones = torch.randint(2, (self.size,), generator=self.generator, dtype=torch.int8)
        return ones.float().mul_(2).sub_(1).div_(self.size**0.5)

    def _ritz_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = eigh_tridiagonal(self.diagonal, self.beside[1:-1])
        return values[::-1], vectors[:, ::-1]

    def _has_converged(self, count: int) -> bool:
        if len(self.diagonal) < count:
            return False
        values, vectors = self._ritz_pairs()
        residuals = self.beside[-1] * abs(vectors[-1])
        allowed = TOLERANCE * abs(values) + ROUNDING * abs(values).max()
        return bool((residuals <= allowed)[:count].all())

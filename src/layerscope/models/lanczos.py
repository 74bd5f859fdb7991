"""The spectrum of a symmetric matrix that is known only by its products with vectors.

A vector is as large as a model, so the work is done in place, on two of them.
"""

from collections.abc import Callable, Iterator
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


class VectorFile(SpooledTemporaryFile[bytes]):
    """Vectors of one size in the temporary folder. They are read a piece at a time."""

    def __init__(self) -> None:
        super().__init__(MOST_BYTES_IN_MEMORY)
        self.count = 0

    def append(self, vector: Tensor) -> None:
        self.seek(self.count * vector.nbytes)
        for piece in vector.split(PIECE):
            self.write(piece.cpu().numpy().data)
        self.count += 1

    def paired_pieces(self, number: int, vector: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each piece of this vector, with the same piece of the stored one of that number."""
        self.seek(number * vector.nbytes)
        buffer = torch.empty(min(PIECE, len(vector)))
        for piece in vector.split(PIECE):
            self.readinto(buffer[: len(piece)].numpy())
            yield piece, buffer[: len(piece)].to(vector.device)

    def read_each_into(self, vector: Tensor) -> Iterator[Tensor]:
        """The stored vectors in turn. Each is read into this one."""
        for number in range(self.count):
            for piece, stored in self.paired_pieces(number, vector):
                piece.copy_(stored)
            yield vector

    def combine(self, weights: Tensor, size: int) -> None:
        """Replace the vectors by fewer: the sums that the rows of `weights` give."""
        for start in range(0, size, PIECE):
            pieces = torch.empty(self.count, min(PIECE, size - start))
            places = [(number * size + start) * pieces.itemsize for number in range(self.count)]
            for place, piece in zip(places, pieces, strict=True):
                self.seek(place)
                self.readinto(piece.numpy())
            for place, piece in zip(places, weights @ pieces, strict=False):
                self.seek(place)
                self.write(piece.numpy().data)
        self.count = len(weights)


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
        basis: VectorFile | None = None,
    ) -> None:
        self.add_product, self.basis, self.before = add_product, basis, zeros()
        self.size, self.generator = len(self.before), torch.Generator().manual_seed(seed)
        self.vector = self._signs().to(self.before.device)
        self.diagonal: list[float] = []
        self.off_diagonal = [0.0]

    def quadrature(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The nodes and weights of the spectral density.

        Their weighted mean, times the matrix's size, is Hutchinson's estimate of the trace.
        """
        self._step()
        while len(self.diagonal) < min(steps, self.size) and self.off_diagonal[-1]:
            self._step()
        nodes, vectors = self._ritz_pairs()
        return nodes, vectors[0] ** 2

    def store_eigenvectors(self, count: int) -> None:
        """Replace the basis by the top eigenvectors, largest first. No step can follow."""
        assert self.basis
        while len(self.diagonal) < self.size and not self._has_converged(count):
            self._step()
        self.basis.combine(torch.tensor(self._ritz_pairs()[1].T[:count].astype("f")), self.size)

    def _step(self) -> None:
        if self.basis:
            self.basis.append(self.vector)
        image = self.before.mul_(-self.off_diagonal[-1])
        self.add_product(self.vector, image)
        self.diagonal.append(dot(image, self.vector))
        length = self._orthonormalise(image.sub_(self.vector, alpha=self.diagonal[-1]))
        if length <= ROUNDING * max(map(abs, self.diagonal + self.off_diagonal)):
            # The vectors so far span an invariant subspace, so the process starts afresh.
            length = 0.0
            self._orthonormalise(image.copy_(self._signs()))
        self.off_diagonal.append(length)
        self.before, self.vector = self.vector, image

    def _orthonormalise(self, vector: Tensor) -> float:
        length = dot(vector, vector) ** 0.5
        if basis := self.basis:
            for step in range(basis.count):
                overlap = sum(dot(*pieces) for pieces in basis.paired_pieces(step, vector))
                if abs(overlap) > ORTHOGONAL * length:
                    for piece, stored in basis.paired_pieces(step, vector):
                        piece.sub_(stored, alpha=overlap)
                    length = dot(vector, vector) ** 0.5
        vector /= length or 1.0
        return length

    def _signs(self) -> Tensor:
        ones = torch.randint(2, (self.size,), generator=self.generator, dtype=torch.int8)
        return ones.float().mul_(2).sub_(1).div_(self.size**0.5)

    def _ritz_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = eigh_tridiagonal(self.diagonal, self.off_diagonal[1:-1])
        return values[::-1], vectors[:, ::-1]

    def _has_converged(self, count: int) -> bool:
        if len(self.diagonal) < count:
            return False
        values, vectors = self._ritz_pairs()
        residuals = self.off_diagonal[-1] * abs(vectors[-1])
        allowed = TOLERANCE * abs(values) + ROUNDING * abs(values).max()
        return bool((residuals <= allowed)[:count].all())

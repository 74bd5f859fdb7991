"""Inner products between the kernel matrices of many layers at once.

A kernel matrix is only ever formed a strip of rows at a time. Products run in float32 over short
sums, and those are added in float64.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np

from layerscope.numerics.arrays import Array, double, host, namespace
from layerscope.numerics.parallel import side_by_side

STRIP_ROWS = 128
STRIP_BYTES = 2**27
CHUNK_ROWS = 4096


def strip_height(layers: Sequence[Array]) -> int:
    return max(1, min(STRIP_ROWS, STRIP_BYTES // (4 * len(layers) * len(layers[0]))))


def linear_strip(layers: Sequence[Array], rows: Array | slice, first_column: int = 0) -> Array:
    """Some rows of each layer's Gram matrix X X^T: layers x rows x columns."""
    x = layers[0]
    xp = namespace(x)
    shape = len(layers), len(x[rows]), len(x) - first_column
    strip = xp.empty(shape, dtype=x.dtype, device=x.device)
    for x, out in zip(layers, strip, strict=True):
        xp.matmul(x[rows], x[first_column:].T, out=out)
    return strip


def row_products(a: Array, b: Array) -> np.ndarray:
    """Sum over j of a[l, i, j] b[m, i, j]: rows x layers x layers."""
    return host(double(a.swapaxes(0, 1) @ b.swapaxes(0, 1).mT))


def linear_products(layers: Sequence[Array]) -> np.ndarray:
    """tr(K_l K_m) for the Gram matrices of centred layers, by the cheaper of two routes."""
    count, width = len(layers[0]), sum(x.shape[1] for x in layers)
    by_samples = count * (width + len(layers) ** 2) < width**2
    return _by_samples(layers) if by_samples else _by_features(layers)


def _by_samples(layers: Sequence[Array]) -> np.ndarray:
    height = strip_height(layers)

    def from_row(start: int) -> np.ndarray:
        # The upper triangle counts twice, so the square on the diagonal gets half the weight.
        strip = linear_strip(layers, slice(start, start + height), start)
        strip[:, :, :height] *= 0.5**0.5
        return 2 * row_products(strip, strip).sum(axis=0)

    return np.sum(side_by_side(from_row, range(0, len(layers[0]), height), layers[0]), axis=0)


def _by_features(layers: Sequence[Array]) -> np.ndarray:
    chunks = [slice(start, start + CHUNK_ROWS) for start in range(0, len(layers[0]), CHUNK_ROWS)]

    def of_pair(pair: tuple[Array, Array]) -> float:
        cross: Array = sum(double(pair[0][rows].T @ pair[1][rows]) for rows in chunks)
        return float((cross * cross).sum())

    total, (a, b) = np.zeros((len(layers), len(layers))), np.triu_indices(len(layers))
    pairs = combinations_with_replacement(layers, 2)
    total[a, b] = total[b, a] = side_by_side(of_pair, pairs, layers[0][chunks[0]])
    return total


def cosines(products: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.diag(products))
    return products / np.outer(lengths, lengths)


def permutation_mean(traces: np.ndarray, products: np.ndarray, count: int) -> np.ndarray:
    """The exact mean cosine of two centred kernels, over all orders of one's samples."""
    relative = traces / np.sqrt(np.diag(products))
    return np.outer(relative, relative) / (count - 1)

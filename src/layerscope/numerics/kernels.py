"""Inner products between the kernel matrices of many layers at once.

A kernel matrix is only ever formed a strip of rows at a time. Products run in float32 over short
sums, and those are added in float64.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations_with_replacement

import numpy as np

from layerscope.numerics.arrays import Array, double, host, namespace
from layerscope.numerics.intervals import Z95
from layerscope.numerics.parallel import side_by_side

STRIP_ROWS = 128
STRIP_BYTES = 2**27
MOMENT_COLUMNS = 2048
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


def products_with_margin(
    strips: Iterable[tuple[np.ndarray, Array]], count: int, products: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The products of centred kernels, and half the width of a 95% interval for their cosines.

    `strips` yields row indices and those rows of every kernel. They cover all `count` samples,
    or a random part of them if the kernels' `products` are given.

    For unit kernels k and l with cosine c, the pair (i, j) adds h = k l - c (k^2 + l^2) / 2 to
    the error. The jackknife sums h over a sample's row and column. It counts the variance that
    belongs to single pairs twice, and that part dominates when similarity is weak, so one copy
    is taken away again (Efron and Stein, 1981).
    """
    sums, diagonals, higher = [], [], None
    for rows, strip in strips:
        own = slice(None), list(range(len(rows))), rows.tolist()
        sums.append(row_products(strip, strip))
        diagonals.append(host(double(strip[own])).T)
        if higher is None:  # a part of one strip holds pairs enough for these means
            strip[own] = 0
            pairs = double(strip[:, :, :: -(-count // MOMENT_COLUMNS)])
            squares, weight = pairs * pairs, count / pairs.shape[2]
            higher = [
                weight * row_products(*ab).mean(axis=0)
                for ab in ((squares, squares), (squares * pairs, pairs))
            ]
        del strip  # before the next is made beside it
    assert higher is not None
    by_row, diagonal = np.concatenate(sums), np.concatenate(diagonals)
    products = by_row.sum(axis=0) if products is None else products
    cosine, energy = cosines(products), np.diag(products)
    scale = np.sqrt(np.outer(energy, energy))

    terms = (2 * by_row - diagonal[:, :, None] * diagonal[:, None, :]) / scale
    alone = np.einsum("ill->il", terms)
    influence = terms - cosine / 2 * (alone[:, :, None] + alone[:, None, :])
    jackknife = count * influence.var(axis=0)

    k2l2, k3l = higher[0] / scale**2, higher[1] / (scale * energy[:, None])
    k4 = np.diag(k2l2)
    h2 = k2l2 - cosine * (k3l + k3l.T) + cosine**2 / 4 * (k4[:, None] + 2 * k2l2 + k4)
    of_pairs = 2 * count * h2.clip(0)
    variance = np.maximum(jackknife - of_pairs, of_pairs)
    return products, Z95 * np.sqrt(variance)


def dense_products(kernels: Sequence[Array]) -> tuple[np.ndarray, np.ndarray]:
    """`products_with_margin` for centred kernels that are held whole."""
    count, stack = len(kernels[0]), namespace(kernels[0]).stack
    parts = np.array_split(np.arange(count), -(-count // STRIP_ROWS))
    strips = ((rows, stack([k[rows[0] : rows[-1] + 1] for k in kernels])) for rows in parts)
    return products_with_margin(strips, count)


def permutation_mean(traces: np.ndarray, products: np.ndarray, count: int) -> np.ndarray:
    """The exact mean cosine of two centred kernels, over all orders of one's samples."""
    relative = traces / np.sqrt(np.diag(products))
    return np.outer(relative, relative) / (count - 1)

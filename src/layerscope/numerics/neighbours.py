"""Exact nearest neighbours.

Float32 matrix products give lower bounds on the squared distances, which pick candidates. The
candidates are measured by subtraction. Where the bounds leave a doubt, every point that they
cannot rule out is measured too.
"""

import math

import numpy as np

from layerscope.numerics.arrays import (
    Array,
    beside,
    centred_with_unit,
    double,
    host,
    namespace,
    require_samples,
    row_dots,
)

TILE = 2048
GPU_TILE = 16384
GATHER = 2**16


def first_equal(x: Array) -> np.ndarray:
    """For each row, the index of the first that equals it."""
    few = host(x[:, :: max(x.shape[1] // 8, 1)]) + 0.0  # adding zero turns -0.0 into 0.0
    hashes = np.sort(np.ascontiguousarray(few).view(np.uint32).sum(axis=1, dtype=np.uint64))
    if (hashes[1:] != hashes[:-1]).all():
        return np.arange(len(x))
    plain = np.ascontiguousarray(host(x) + 0.0)
    whole_rows = plain.view(f"V{plain[0].nbytes}").ravel()
    _, first, kind = np.unique(whole_rows, return_index=True, return_inverse=True)
    return first[kind]


def distinct_rows(x: Array) -> Array:
    """The first of each set of equal rows, in their order."""
    is_first = first_equal(x) == np.arange(len(x))
    return x if is_first.all() else x[beside(x, is_first)]


def nearest(x: Array, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Distances (in an arbitrary unit) and indices of each row's k nearest others: N x k each."""
    require_samples(len(x), k + 1, f"finding {k} neighbours")
    y, unit = centred_with_unit(x, "float32")
    # Half squared distances are |a|^2 / 2 + |b|^2 / 2 - a.b; shrinking the norms covers rounding.
    norms = row_dots(y, y) * (0.5 - 1.2e-7 * (4 + math.sqrt(y.shape[1])))
    bounds, index = _candidates(y, norms, min(k + 1, len(x) - 1))
    halves = _half_squares(x, np.arange(len(x)), index[:, :k], unit)
    reach = halves.max(axis=1)
    doubtful = np.flatnonzero(bounds[:, k] < reach) if k < len(x) - 1 else np.arange(0)
    index = index[:, :k]
    for start in range(0, len(doubtful), 256):
        rows = doubtful[start : start + 256]
        picked = beside(x, rows)
        lower = host(norms - y[picked] @ y.T + norms[picked, None])
        for row, within in zip(rows, lower <= reach[rows, None], strict=True):
            within[index[row]], within[row] = True, False
            others = np.flatnonzero(within)
            exact = _half_squares(x, np.array([row]), others[None], unit)[0]
            best = np.argsort(exact, kind="stable")[:k]
            halves[row], index[row] = exact[best], others[best]
    order = np.argsort(halves, axis=1, kind="stable")
    return np.sqrt(np.take_along_axis(halves, order, 1)), np.take_along_axis(index, order, 1)


def with_spares(k: int, count: int) -> int:
    """How many neighbours to find, so that k are nearly always left without a quarter of them."""
    return max(min(2 * k + 4, count - 1), k)


def among(rows: np.ndarray, index: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Where, in the lists of neighbours, these rows have their k nearest among themselves.

    A list that holds too few of them keeps its furthest others too.
    """
    is_in = np.zeros(len(index), bool)
    is_in[rows] = True
    kept = is_in[index[rows]]
    lacking = k - kept.sum(axis=1, keepdims=True)
    kept |= (~kept)[:, ::-1].cumsum(axis=1)[:, ::-1] <= lacking
    return rows[:, None], np.nonzero(kept & (kept.cumsum(axis=1) <= k))[1].reshape(-1, k)


def _candidates(y: Array, norms: Array, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's k least bounds. A tile of the symmetric matrix serves its rows and its columns."""
    xp, count = namespace(y), len(y)
    size = TILE if xp is np else GPU_TILE
    bounds = np.full((count, k), np.inf, np.float32)
    index = np.zeros((count, k), np.int64)

    def offer(tile: Array, rows: np.ndarray, first_column: int) -> None:
        every, found, where = xp.arange(len(tile), device=y.device), [], []
        for _ in range(k):  # for a few neighbours, repeated minima beat a partition
            least = tile.argmin(axis=1)
            found.append(host(tile[every, least]))
            where.append(host(least) + first_column)
            tile[every, least] = math.inf
        merged = np.column_stack([bounds[rows], *found])
        best = np.argsort(merged, axis=1, kind="stable")[:, :k]
        index[rows] = np.take_along_axis(np.column_stack([index[rows], *where]), best, 1)
        bounds[rows] = np.take_along_axis(merged, best, 1)

    for i in range(0, count, size):
        for j in range(i, -1, -size):
            a, b = slice(i, i + size), slice(j, j + size)
            tile = y[a] @ y[b].T
            xp.subtract(norms[b], tile, out=tile)
            if i == j:
                tile.reshape(-1)[:: len(tile) + 1] = math.inf
                offer(tile, np.arange(count)[a], j)
                bounds[a] += host(norms[a])[:, None]  # a row's own norm does not change its order
                continue
            tile += norms[a, None]
            for side, start, other in ((tile, i, j), (tile.T, j, i)):
                least = host(xp.amin(side, axis=1))
                closer = np.flatnonzero(least < bounds[start : start + size, -1])
                if len(closer):
                    offer(side[beside(y, closer)], start + closer, other)
    return bounds, index


def _half_squares(x: Array, rows: np.ndarray, others: np.ndarray, unit: float) -> np.ndarray:
    """Between each of the rows and its own list of others."""
    xp = namespace(x)
    step = max((GATHER if xp is np else 2**26) // (others.shape[1] * x.shape[1]), 1)
    rows, others, parts = beside(x, rows), beside(x, np.ascontiguousarray(others)), []
    for start in range(0, len(rows), step):
        gaps = x[others[start : start + step]]
        gaps -= x[rows[start : start + step], None]
        if unit != 1:
            gaps /= unit
        parts.append(host(double(row_dots(gaps, gaps))) / 2)
    return np.concatenate(parts)

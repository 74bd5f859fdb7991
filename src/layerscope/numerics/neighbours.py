"""Exact nearest neighbours.

Float32 matrix products give lower bounds on the squared distances, which pick candidates. The
candidates are measured by subtraction. Where the bounds leave a doubt, every point that they
cannot rule out is measured too.
"""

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
from layerscope.numerics.candidates import least_bounds, shrunk_norms

GATHER = 2**18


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
    norms = shrunk_norms(y)
    bounds, index = least_bounds(y, norms, min(k + 1, len(x) - 1))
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

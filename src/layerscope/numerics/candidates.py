"""Lower bounds on the distances between samples, and each sample's least ones.

Half a squared distance is |a|^2 / 2 + |b|^2 / 2 - a.b. The matrix of these is symmetric, so it is
made in tiles that each serve their rows and their columns. A tile stays in the cache.
"""

import math
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from layerscope.numerics.arrays import Array, beside, host, namespace, row_dots
from layerscope.numerics.parallel import side_by_side

TILE = 1024
GPU_TILE = 16384
LONGEST_ROUND = 8
"""In tiles for each part. It bounds the entries that wait to be merged."""


class Bounds(NamedTuple):
    """Some entries of the matrix."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def shrunk_norms(y: Array) -> Array:
    """|a|^2 / 2 for each row, less what rounding in float32 could add to a distance."""
    return row_dots(y, y) * (0.5 - 1.2e-7 * (4 + math.sqrt(y.shape[1])))


def least_bounds(y: Array, norms: Array, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's k least bounds in rising order, and their columns: N x k each.

    The tiles on the diagonal give every row a first k. The others come in rounds that double in
    size, and give only the few entries that are below a row's k-th so far.
    """
    xp, count = namespace(y), len(y)
    size = max(TILE if xp is np else GPU_TILE, 4 * k + 4)
    if count <= size:
        return _within(y, norms, k, slice(0, count))
    tiles = 2 * max(math.ceil(count / size / 2), 2)  # even, for threads
    parts = [slice(*ends) for ends in pairwise(np.arange(tiles + 1) * count // tiles)]
    within = side_by_side(partial(_within, y, norms, k), parts, y[:size])
    values, columns = map(np.concatenate, zip(*within, strict=True))
    extended = xp.column_stack([y, norms, xp.ones_like(norms)])
    half, done = tiles // 2, 0
    while done < half:
        # Each part meets those that follow it in a circle. Opposite parts meet only once.
        steps = range(done + 1, min(2 * done + 1, done + LONGEST_ROUND, half) + 1)
        meetings = [
            (part, [parts[(i + step) % tiles] for step in steps if step < half or i < half])
            for i, part in enumerate(parts)
        ]
        limits = np.where(values[:, -1] > 0, values[:, -1], -np.inf)  # nothing is nearer than 0
        below = partial(_below, extended, beside(y, limits), k)
        found = [each for strip in side_by_side(below, meetings, y[:size]) for each in strip]
        known = Bounds(np.arange(count).repeat(k), columns.ravel(), values.ravel())
        values, columns = _least([known, *found], values[:, -1].clip(0), k)
        done = steps[-1]
    return values, columns


def _within(y: Array, norms: Array, k: int, part: slice) -> tuple[np.ndarray, np.ndarray]:
    tile = y[part] @ y[part].T
    namespace(y).subtract(norms[part], tile, out=tile)  # a row's own norm leaves its order as it is
    tile.reshape(-1)[:: len(tile) + 1] = math.inf
    values, columns = _take_least(tile, k)
    return values + host(norms[part])[:, None], columns + part.start


def _take_least(tile: Array, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's k least entries, which become infinite. For a few, this beats a partition."""
    every, values, columns = namespace(tile).arange(len(tile), device=tile.device), [], []
    for _ in range(k):
        least = tile.argmin(axis=1)
        values.append(host(tile[every, least]))
        columns.append(host(least))
        tile[every, least] = math.inf
    return np.column_stack(values), np.column_stack(columns)


def _below(
    extended: Array, limits: Array, k: int, meeting: tuple[slice, list[slice]]
) -> list[Bounds]:
    """The entries between one part and some others that may be among their row's k least."""
    xp, (part, others), found = namespace(extended), meeting, []
    own = extended[part]
    own = xp.column_stack([-own[:, :-2], own[:, -1], own[:, -2]])  # the product adds the norms
    for other in others:
        tile = own @ extended[other].T
        is_below = tile < limits[other]
        is_below |= tile < limits[part, None]
        places = xp.where(is_below.reshape(-1))[0]
        if len(places) <= 2 * k * sum(tile.shape):
            values = host(tile.reshape(-1)[places])
            rows, columns = np.divmod(host(places), tile.shape[1])
            rows, columns = rows + part.start, columns + other.start
            found += [Bounds(rows, columns, values), Bounds(columns, rows, values)]
            continue
        # Sorted data can put a whole part nearer to another than to itself.
        for side, a, b in ((extended[other] @ own.T, other, part), (tile, part, other)):
            values, columns = _take_least(side, k)
            rows = np.arange(a.start, a.stop).repeat(k)
            found.append(Bounds(rows, columns.ravel() + b.start, values.ravel()))
    return found


def _least(entries: list[Bounds], limits: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
    useful = np.flatnonzero(values <= limits[rows])
    rows, columns, values = rows[useful], columns[useful], values[useful]
    # Floats that are not negative are in the same order as their bits, so one sort does it all.
    values = np.abs(values.clip(0))
    order = np.argsort(rows << 32 | values.view(np.int32))
    sizes = np.bincount(rows)
    best = order[(np.cumsum(sizes) - sizes)[:, None] + np.arange(k)]
    return values[best], columns[best]

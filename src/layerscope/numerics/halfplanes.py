"""The half-plane that best parts members from the rest, found exactly by a sweep over angles."""

import numpy as np


def through_origin(points: np.ndarray, members: np.ndarray) -> np.ndarray:
    """The best accuracy over directions u, where members need u.h > 0 and the others u.h <= 0.

    points: (..., N, 2). members: M x N, for M labellings. Returns (..., M). Takes N log N time.
    """
    x, y, count = points[..., 0], points[..., 1], points.shape[-2]
    # A point is a line through the origin, and a side of the origin on that line. A correctly
    # rounded quotient is the same for all points of a line, where an arctangent need not be.
    side = np.where(y != 0, np.sign(y), np.sign(x)).astype(np.int8)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        line = np.where(y != 0, -x / y, -np.inf)
    order = np.argsort(line, axis=-1)
    line = np.take_along_axis(line, order, -1)
    side = np.take_along_axis(side, order, -1)

    # Totals are taken before and after each run of points that share a line.
    steps, differs = np.arange(count), line[..., 1:] != line[..., :-1]
    edge = np.ones((*differs.shape[:-1], 1), bool)
    before = np.maximum.accumulate(np.where(np.concatenate([edge, differs], -1), steps, 0), -1)
    ends = np.where(np.concatenate([differs, edge], -1), steps + 1, count)
    after = np.minimum.accumulate(ends[..., ::-1], -1)[..., ::-1]

    gain = np.where(members, 1, -1).astype(np.int32)[:, order]  # of putting a point at u.h > 0
    zero = np.zeros((*gain.shape[:-1], 1), np.int32)
    up, down = (
        np.concatenate([zero, (gain * (side == s)).cumsum(-1, dtype=np.int32)], -1) for s in (1, -1)
    )
    best = np.full(gain.shape[:-1], -count)
    for ahead, behind in ((up, down), (down, up)):
        remaining = ahead[..., -1:] - np.take_along_axis(ahead, after[None], -1)
        for passed in (after, before):  # the boundary just past a line, and exactly on it
            best = np.maximum(
                best, (remaining + np.take_along_axis(behind, passed[None], -1)).max(-1)
            )
    return (np.moveaxis(best, 0, -1) + (~members).sum(-1)) / count


def with_intercept(points: np.ndarray, members: np.ndarray) -> np.ndarray:
    """The best accuracy of any line, for N x 2 points and M x N labellings.

    A best line can be slid until it meets a point, so each point serves as the origin in turn.
    """
    pivoted = through_origin(points[None] - points[:, None], members).max(axis=0)
    return np.maximum(pivoted, members.mean(-1))

"""Checking, centring and moving arrays."""

import math
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_numpy_array, is_torch_array, to_device

from layerscope.errors import CONSTANT, InputError, Undefined

type Array = Any  # a NumPy array, or a torch tensor on a GPU
OUTLIER_LENGTH = 10.0
"""A vector is an outlier if it is this many times as long as the median one."""


def namespace(x: Array) -> Any:
    """NumPy or torch itself: the code here also uses functions that the array API lacks."""
    return array_namespace(x, use_compat=False)


def is_on_cpu_torch(x: Array) -> bool:
    return is_torch_array(x) and x.device.type == "cpu"


def host(x: Array) -> np.ndarray:
    return np.asarray(x) if is_numpy_array(x) else to_device(x, "cpu").numpy()


def beside(like: Array, x: Array) -> Array:
    """`x` on the device of `like`."""
    return namespace(like).asarray(x, device=like.device)


def double(x: Array) -> Array:
    xp = namespace(x)
    return xp.asarray(x, dtype=xp.float64)


def single(x: Array) -> Array:
    xp = namespace(x)
    return xp.asarray(x, dtype=xp.float32)


def _is_ordinary(x: Array) -> bool:
    """Whether it is finite, and of a size whose products float32 can hold. One quick pass."""
    flat = x.reshape(-1)
    with np.errstate(over="ignore", invalid="ignore"):
        return 1e-6 < float(flat @ flat) / len(flat) < 1e6


def as_real(x: Any, name: str) -> Array:
    """A user's array as finite float32 or float64 values, without loss."""
    if is_torch_array(x):
        x = x.detach()
        x = x.float() if x.is_floating_point() and x.element_size() < 4 else x
        x = x if x.is_cuda else x.cpu().numpy()
    else:
        x = np.asarray(x)
    xp = namespace(x)
    if xp is np and x.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {x.dtype}.")
    if x.dtype not in (xp.float32, xp.float64):
        x = xp.asarray(x, dtype=xp.float32 if x.dtype == xp.float16 else xp.float64)
    if 0 in x.shape:
        raise InputError(f"{name} is empty: its shape is {tuple(x.shape)}.")
    if not (_is_ordinary(x) or (math.isfinite(x.max()) and math.isfinite(x.min()))):
        raise InputError(f"{name} holds NaN or infinity.")
    return x


def as_matrix(x: Any, name: str) -> Array:
    x = as_real(x, name)
    if x.ndim != 2:
        raise InputError(f"{name} must be samples x features, but its shape is {tuple(x.shape)}.")
    return x


def require_samples(count: int, least: int, what: str) -> None:
    if count < least:
        raise Undefined(f"{what} needs at least {least} samples, and has {count}")


def magnitude(x: Array) -> float:
    """The power of two just above the largest entry. Dividing by it rounds nothing."""
    largest = max(float(x.max()), -float(x.min()))
    if largest == 0:
        raise Undefined(CONSTANT)
    return math.ldexp(1, math.frexp(largest)[1])


def centred(x: Array, dtype: str = "float64") -> Array:
    """A copy with column means of zero and entries of moderate size, narrowed only at the end."""
    return centred_with_unit(x, dtype)[0]


def centred_with_unit(x: Array, dtype: str) -> tuple[Array, float]:
    xp = namespace(x)
    # Subtracting a row leaves exact zeros in a constant layer, which a rounded mean would not.
    y = x - (double(x[0]) if dtype == "float64" else x[0])
    unit = 1.0 if _is_ordinary(y) else magnitude(y)
    if unit != 1:
        y /= unit
    y -= y.mean(axis=0)
    return xp.asarray(y, dtype=getattr(xp, dtype)), unit


def uncentred(x: Array) -> Array:
    """A float64 copy with entries of order one."""
    return double(x) / magnitude(x)


def standardized(x: Array) -> Array:
    """Z-scores of the columns that vary."""
    y = centred(x)
    spread = (y * y).mean(axis=0) ** 0.5
    return y[:, spread > 0] / spread[spread > 0]


def row_dots(x: Array, y: Array) -> Array:
    return namespace(x).linalg.vecdot(x, y)


def some_rows(count: int, most: int) -> np.ndarray:
    """A seeded random choice of rows. The first rows of a sorted file would all be one class."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def subset(x: Array, most: int) -> Array:
    return x if len(x) <= most else x[beside(x, some_rows(len(x), most))]


def shuffled_features(x: Array, rng: np.random.Generator | None = None) -> Array:
    """Each column in its own random order: the same values, with no structure between them."""
    columns = (rng or np.random.default_rng(0)).permuted(np.ascontiguousarray(host(x).T), axis=1)
    return beside(x, np.ascontiguousarray(columns.T))


def is_outlier(x: Array) -> np.ndarray:
    """Which rows are more than ten times as long as the median row."""
    lengths = np.linalg.norm(host(x).astype(np.float64), axis=-1)
    return lengths > OUTLIER_LENGTH * (np.median(lengths) or np.inf)

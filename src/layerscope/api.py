"""The metrics as plain functions of NumPy arrays or torch tensors.

An undefined value is NaN, with a warning that says why. Bad input raises ValueError.
"""

import math
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from layerscope.errors import InputError
from layerscope.measuring import View, attempt
from layerscope.metrics import cka as _cka
from layerscope.metrics import svcca as _svcca
from layerscope.metrics import twonn as _twonn
from layerscope.metrics.participation_ratio import ratio
from layerscope.numerics import coupling, halfplanes
from layerscope.numerics.arrays import (
    Array,
    as_matrix,
    as_real,
    beside,
    centred,
    host,
    standardized,
    uncentred,
)
from layerscope.numerics.intervals import Estimate
from layerscope.numerics.principal import small_side
from layerscope.pairs import PairTable
from layerscope.rows import Match, common_order

if TYPE_CHECKING:
    import pandas as pd

P = ParamSpec("P")
R = TypeVar("R")
Layers = Mapping[str, Any]
Measure = Callable[[View], PairTable]


def _at_full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """A caller's autocast or TF32 setting must not reach products on a GPU."""

    @wraps(function)
    def guarded(*args: P.args, **named: P.kwargs) -> R:
        torch = sys.modules.get("torch")
        if not (torch and torch.cuda.is_initialized()):
            return function(*args, **named)
        from layerscope.models.devices import full_precision

        with full_precision(torch.device("cuda")):
            return function(*args, **named)

    return guarded


def cka(x: Any, y: Any, debiased: bool = False, match: Match = "identity") -> float:
    """Linear CKA between two representations of the same samples (N x D1 and N x D2)."""
    statistic = "cka_debiased" if debiased else "cka"
    return float(_between({"x": x}, {"y": y}, _cka.measure, statistic, match)[0][0, 0])


def cka_matrix(
    layers: Layers, other: Layers | None = None, debiased: bool = False, match: Match = "identity"
) -> "pd.DataFrame":
    """CKA of every layer in `{name: N x D}` with every other, or with each layer of `other`."""
    statistic = "cka_debiased" if debiased else "cka"
    return _frame(*_between(layers, other, _cka.measure, statistic, match), layers, other)


def svcca(
    x: Any,
    y: Any,
    variance: float = 0.99,
    max_components: int | None = 50,
    match: Match = "identity",
) -> float:
    """The mean canonical correlation between the leading subspaces of x and y."""
    measure = _truncated(variance, max_components)
    return float(_between({"x": x}, {"y": y}, measure, "svcca", match)[0][0, 0])


def svcca_matrix(
    layers: Layers,
    other: Layers | None = None,
    variance: float = 0.99,
    max_components: int | None = 50,
    match: Match = "identity",
) -> "pd.DataFrame":
    """SVCCA of every layer in `{name: N x D}` with every other, or with each layer of `other`."""
    measure = _truncated(variance, max_components)
    return _frame(*_between(layers, other, measure, "svcca", match), layers, other)


@_at_full_precision
def twonn(x: Any, standardize: bool = False) -> float:
    """The intrinsic dimension of N x D points. Repeated rows count once."""
    x = as_matrix(x, "x")
    return _value(attempt(lambda: _twonn.estimate(standardized(x) if standardize else x)))


def participation_ratio(x: Any, center: bool = True) -> float:
    """(sum s^2)^2 / sum s^4 over the singular values of x (N x D)."""
    x = as_matrix(x, "x")
    shift = centred if center else uncentred
    return _value(attempt(lambda: Estimate(ratio(small_side(shift(x))))))


def separability(points: Any, members: Any) -> float:
    """The best accuracy with which a line through the origin parts `members` from the rest."""
    points = host(as_matrix(points, "points")).astype(np.float64)
    inside = host(as_real(members, "members"))
    if points.shape[1] != 2 or inside.shape != (len(points),) or not np.isin(inside, (0, 1)).all():
        raise InputError(
            f"expected N x 2 points and N booleans, not {points.shape} and {inside.shape}."
        )
    return float(halfplanes.through_origin(points, inside[None] == 1)[0])


@_at_full_precision
def token_covariance(tokens: Any, center: str = "features") -> np.ndarray:
    """The T x T covariance between tokens (T x D), or its mean over samples (N x T x D).

    `center="features"` subtracts each token's own mean, and `"tokens"` the mean token.
    """
    tokens = as_real(tokens, "tokens")
    if tokens.ndim not in (2, 3) or tokens.shape[-1] < 2:
        raise InputError(
            f"tokens must be T x D or N x T x D with D above 1, not {tuple(tokens.shape)}."
        )
    if center not in ("features", "tokens"):
        raise InputError(f"center must be 'features' or 'tokens', not {center!r}.")
    return host(coupling.token_covariance(tokens if tokens.ndim == 3 else tokens[None], center))


def token_coupling(covariance: Any) -> float:
    """The share of a T x T matrix's absolute mass that lies off its diagonal."""
    matrix = host(as_matrix(covariance, "covariance")).astype(np.float64)
    if matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"covariance must be square, not {matrix.shape}.")
    return _value(
        coupling.coupling(matrix)
        if matrix.any()
        else Estimate(math.nan, note="the covariance is zero")
    )


def _truncated(variance: float, max_components: int | None) -> Measure:
    if not 0 < variance <= 1 or (max_components is not None and max_components < 1):
        raise InputError("variance must be above 0 and at most 1, and max_components at least 1.")
    return partial(_svcca.measure, variance=variance, max_components=max_components)


@_at_full_precision
def _between(
    layers: Layers, other: Layers | None, measure: Measure, statistic: str, match: Match
) -> tuple[np.ndarray, str]:
    if not all(
        isinstance(side, Mapping) and side for side in (layers, layers if other is None else other)
    ):
        raise InputError("layers must be a dict of one or more N x D arrays, by name.")
    left = {repr(name): x for name, x in layers.items()}
    right = (
        left
        if other is None
        else {f"{name!r} (other)" if name in layers else repr(name): x for name, x in other.items()}
    )
    arrays: dict[str, Array] = {name: as_matrix(x, name) for name, x in (left | right).items()}
    first = next(iter(arrays))
    for name, x in arrays.items():
        if len(x) != len(arrays[first]):
            raise InputError(f"{first} has {len(arrays[first])} samples and {name} has {len(x)}.")
        if x.device != arrays[first].device:
            arrays[name] = beside(arrays[first], host(x))
    orders, pairing = common_order(left | right, match)
    if pairing and match != "row":
        warnings.warn(pairing, RuntimeWarning, stacklevel=4)
    arrays |= {name: arrays[name][order] for name, order in orders.items()}
    table = measure(View(arrays, intervals=False))
    block = np.s_[: len(left), -len(right) :]
    values, notes = table.numbers[statistic][block][..., 0], table.notes[statistic][block]
    for note in dict.fromkeys(notes[np.isnan(values)]):
        warnings.warn(f"{statistic} is undefined: {note}", RuntimeWarning, stacklevel=4)
    return values, pairing


def _frame(
    values: np.ndarray, pairing: str, layers: Layers, other: Layers | None
) -> "pd.DataFrame":
    import pandas as pd

    index = pd.Index(list(layers))
    frame = pd.DataFrame(values, index, list(other) if other else index.copy())
    if pairing:
        frame.attrs["pairing"] = frame.columns.name = pairing
    return frame


def _value(found: Estimate | float) -> float:
    if not isinstance(found, Estimate):
        return float(found)
    if found.note:
        warnings.warn(
            f"undefined: {found.note}" if math.isnan(found.value) else found.note,
            RuntimeWarning,
            stacklevel=4,
        )
    return found.value

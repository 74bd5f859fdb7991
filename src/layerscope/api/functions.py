"""Some metrics as plain functions that return bare values. `measure` adds intervals.

An undefined value is NaN, with a warning that says why. Bad input raises ValueError.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from layerscope.api.arrays import paired
from layerscope.api.precision import at_full_precision
from layerscope.api.rows import Match
from layerscope.errors import InputError
from layerscope.metrics import cka as _cka
from layerscope.metrics import svcca as _svcca
from layerscope.metrics import twonn as _twonn
from layerscope.metrics.interface.pairs import PairTable
from layerscope.metrics.interface.view import View, attempt
from layerscope.metrics.participation_ratio import ratio
from layerscope.numerics import coupling, halfplanes
from layerscope.numerics.arrays import (
    as_matrix,
    as_real,
    beside,
    centred,
    host,
    is_outlier,
    standardized,
    uncentred,
)
from layerscope.numerics.intervals import Estimate
from layerscope.numerics.principal import small_side
from layerscope.settings.base import checked

if TYPE_CHECKING:
    import pandas as pd

type Layers = Mapping[str, Any]
type Measure = Callable[[View], PairTable]


def cka(x: Any, y: Any, debiased: bool = False, match: Match = "identity") -> float:
    """Compute linear CKA: how alike two layers' arrangements of the same samples are.

    Parameters
    ----------
    x, y : array
        N x D1 and N x D2 representations of the same N samples, as NumPy arrays or torch tensors.
    debiased : bool
        Use the unbiased estimator, whose chance level is 0 and which can be negative.
    match : {"identity", "row"}
        How rows are paired, as in `measure`.

    Returns
    -------
    float
        1 if one is a rotated or rescaled copy of the other. Unrelated layers score well above 0
        when N is small; ``measure(x, "cka", other=y)`` gives that chance level, and an interval.

    References
    ----------
    Kornblith et al. (2019), Similarity of neural network representations revisited.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(100, 10))
    >>> round(ls.cka(x, 3 * x[:, ::-1]), 3)
    1.0
    """
    statistic = "cka_debiased" if debiased else "cka"
    return float(_between({"x": x}, {"y": y}, _cka.measure, statistic, match)[0][0, 0])


def cka_matrix(
    layers: Layers, other: Layers | None = None, debiased: bool = False, match: Match = "identity"
) -> "pd.DataFrame":
    """Compute linear CKA between every two layers.

    Parameters
    ----------
    layers : dict
        ``{layer name: N x D}``, as `capture` returns.
    other : dict, optional
        The layers of another model on the same samples. By default `layers` itself.
    debiased : bool
        Use the unbiased estimator, whose chance level is 0 and which can be negative.
    match : {"identity", "row"}
        How rows are paired, as in `measure`.

    Returns
    -------
    DataFrame
        A row for each of `layers` and a column for each of `other`. `plot` draws it as a heatmap.

    References
    ----------
    Kornblith et al. (2019), Similarity of neural network representations revisited.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(100, 10))
    >>> ls.cka_matrix({"a": x, "b": x[:, :5]}).round(1)
         a    b
    a  1.0  0.7
    b  0.7  1.0
    """
    statistic = "cka_debiased" if debiased else "cka"
    return _frame(
        *_between(layers, other, _cka.measure, statistic, match), statistic, layers, other
    )


def svcca(
    x: Any,
    y: Any,
    variance: float = 0.99,
    max_components: int | None = 50,
    match: Match = "identity",
) -> float:
    """Compute SVCCA: how far two layers contain the same main directions.

    Parameters
    ----------
    x, y : array
        N x D1 and N x D2 representations of the same N samples, as NumPy arrays or torch tensors.
    variance : float
        Keep the leading principal components that explain this share of each layer's variance.
    max_components : int or None
        Keep at most this many of them.
    match : {"identity", "row"}
        How rows are paired, as in `measure`.

    Returns
    -------
    float
        The mean canonical correlation between the two subspaces, from 0 to 1. It is NaN, with a
        warning, if there are too few samples for the number of components.

    References
    ----------
    Raghu et al. (2017), SVCCA: singular vector canonical correlation analysis.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(200, 10))
    >>> round(ls.svcca(x, x * np.linspace(1, 2, 10)), 3)
    1.0
    """
    measure = _truncated(variance, max_components)
    return float(_between({"x": x}, {"y": y}, measure, "svcca", match)[0][0, 0])


def svcca_matrix(
    layers: Layers,
    other: Layers | None = None,
    variance: float = 0.99,
    max_components: int | None = 50,
    match: Match = "identity",
) -> "pd.DataFrame":
    """Compute SVCCA between every two layers.

    Parameters
    ----------
    layers : dict
        ``{layer name: N x D}``, as `capture` returns.
    other : dict, optional
        The layers of another model on the same samples. By default `layers` itself.
    variance : float
        Keep the leading principal components that explain this share of each layer's variance.
    max_components : int or None
        Keep at most this many of them.
    match : {"identity", "row"}
        How rows are paired, as in `measure`.

    Returns
    -------
    DataFrame
        A row for each of `layers` and a column for each of `other`. `plot` draws it as a heatmap.

    References
    ----------
    Raghu et al. (2017), SVCCA: singular vector canonical correlation analysis.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(200, 10))
    >>> ls.svcca_matrix({"all": x}, {"half": x[:, :5]}).round(2)
         half
    all   1.0
    """
    measure = _truncated(variance, max_components)
    return _frame(*_between(layers, other, measure, "svcca", match), "svcca", layers, other)


@at_full_precision
def twonn(x: Any, standardize: bool = False) -> float:
    """Estimate the intrinsic dimension of some points from their two nearest neighbours.

    Parameters
    ----------
    x : array
        N x D points. Repeated rows count once.
    standardize : bool
        Z-score the features first.

    Returns
    -------
    float
        The dimension of the surface on which the points lie.

    References
    ----------
    Facco et al. (2017), Estimating the intrinsic dimension of datasets by a minimal neighborhood
    information.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> rng = np.random.default_rng(0)
    >>> plane = rng.normal(size=(2000, 2)) @ rng.normal(size=(2, 30))
    >>> round(ls.twonn(plane))
    2
    """
    x = as_matrix(x, "x")
    return _value(attempt(lambda: _twonn.estimate(standardized(x) if standardize else x)))


def participation_ratio(x: Any, center: bool = True, outliers: bool = False) -> float:
    """Compute the participation ratio: how many directions the samples effectively use.

    It is ``(sum s^2)^2 / sum s^4`` over the singular values s. As in the table of this name,
    outliers are left out, with a warning: rows more than ten times as long as the median one.

    Parameters
    ----------
    x : array
        N x D samples.
    center : bool
        Subtract the mean sample first.
    outliers : bool
        Keep the outliers. One of them can pull the ratio down to 1.

    Returns
    -------
    float
        1 if the samples lie on a line, and k if they spread evenly over k directions.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> rng = np.random.default_rng(0)
    >>> round(ls.participation_ratio(rng.normal(size=(5000, 4))))
    4
    """
    x = as_matrix(x, "x")
    if not outliers and (left_out := is_outlier(x)).any():
        warnings.warn(f"{left_out.sum()} outlier(s) left out", RuntimeWarning, stacklevel=3)
        x = x[beside(x, ~left_out)]
    shift = centred if center else uncentred
    return _value(attempt(lambda: Estimate(ratio(small_side(shift(x))))))


def separability(points: Any, members: Any) -> float:
    """Find how well a line through the origin can separate one group of points from the rest.

    Parameters
    ----------
    points : array
        N x 2 coordinates.
    members : array
        N booleans that mark the group.

    Returns
    -------
    float
        The accuracy of the best such line, which is found exactly.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> rng = np.random.default_rng(0)
    >>> points = rng.normal(size=(50, 2))
    >>> ls.separability(points, points[:, 0] > 0)
    1.0
    """
    points = host(as_matrix(points, "points")).astype(np.float64)
    inside = host(as_real(members, "members"))
    if points.shape[1] != 2 or inside.shape != (len(points),) or not np.isin(inside, (0, 1)).all():
        raise InputError(
            f"expected N x 2 points and N booleans, not {points.shape} and {inside.shape}."
        )
    return float(halfplanes.through_origin(points, inside[None] == 1)[0])


@at_full_precision
def token_covariance(tokens: Any, center: str = "features") -> np.ndarray:
    """Compute the covariance between the token positions of a layer.

    Parameters
    ----------
    tokens : array
        One sample's T x D tokens, or N x T x D for the mean over N samples.
    center : {"features", "tokens"}
        ``"features"`` subtracts from each token its mean over the features. ``"tokens"`` subtracts
        the mean over the token positions.

    Returns
    -------
    ndarray
        T x T. `token_coupling` reduces it to one number.

    References
    ----------
    Kapil and Upla, TGO-II, arXiv:2607.02386, sections 2.3 and 3.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> rng = np.random.default_rng(0)
    >>> ls.token_covariance(rng.normal(size=(10, 5, 64))).shape
    (5, 5)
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
    """Compute how strongly tokens vary together, from their covariance.

    Parameters
    ----------
    covariance : array
        T x T, as `token_covariance` returns.

    Returns
    -------
    float
        The share of the matrix's absolute values that lies off its diagonal, from 0 to 1.
        Independent tokens score above 0; ``measure(tokens, "token_covariance")`` says how far.

    Examples
    --------
    >>> import numpy as np, layerscope as ls
    >>> ls.token_coupling(np.array([[2, 1], [1, 4]]))
    0.25
    """
    matrix = host(as_matrix(covariance, "covariance")).astype(np.float64)
    if matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"covariance must be square, not {matrix.shape}.")
    return _value(
        coupling.coupling(matrix)
        if matrix.any()
        else Estimate(math.nan, note="the covariance is zero")
    )


def _truncated(variance: float, max_components: int | None) -> Measure:
    given = {"variance": variance, "max_components": max_components}
    return partial(_svcca.measure, **checked(_svcca.METRIC.settings, given).arguments)


@at_full_precision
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
    arrays, pairing = paired(left | right, match)
    if pairing and match != "row":
        warnings.warn(pairing, RuntimeWarning, stacklevel=4)
    table = measure(View(arrays, intervals=False))
    block = np.s_[: len(left), -len(right) :]
    values, notes = table.numbers[statistic][block][..., 0], table.notes[statistic][block]
    for note in dict.fromkeys(notes[np.isnan(values)]):
        warnings.warn(f"{statistic} is undefined: {note}", RuntimeWarning, stacklevel=4)
    return values, pairing


def _frame(
    values: np.ndarray, pairing: str, statistic: str, layers: Layers, other: Layers | None
) -> "pd.DataFrame":
    import pandas as pd

    index = pd.Index(list(layers))
    frame = pd.DataFrame(values, index, list(other) if other else index.copy())
    frame.attrs.update(statistic=statistic, two_models=other is not None)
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

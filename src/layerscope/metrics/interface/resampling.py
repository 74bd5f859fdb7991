"""An interval and a chance level for any function of one layer or two, by calling it again.

The interval comes from its values with each quarter of the samples left out. The chance level is
its mean value after the structure that it could measure is destroyed.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from inspect import Parameter
from itertools import product
from typing import Any

import numpy as np

from layerscope.data.user_code import signature_of
from layerscope.errors import CONSTANT, InputError, Undefined
from layerscope.metrics.interface.declaration import Kind
from layerscope.metrics.interface.pairs import PairTable
from layerscope.metrics.interface.view import Row, View, attempt, row
from layerscope.numerics.arrays import host, require_samples, shuffled_features
from layerscope.numerics.intervals import NONE_ON_PARTS, Estimate, Margin, from_quarters

SHUFFLES = 4
type Function = Callable[..., Any]


def kind_of(function: Function, name: str, settings: dict[str, Any]) -> tuple[Kind, bool]:
    """Whether a user's function measures layers or pairs, and whether it takes `labels`."""
    try:
        given = signature_of(function).bind_partial(**settings)
    except (TypeError, ValueError) as error:
        raise InputError(f"the metric `{name}` cannot be called as given: {error}.") from None
    needed = [
        each.name
        for each in given.signature.parameters.values()
        if each.default is Parameter.empty
        and each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        and each.name not in settings
    ]
    arrays = [each for each in needed if each != "labels"]
    if len(arrays) not in (1, 2) or (len(arrays) == 2 and "labels" in needed):
        raise InputError(
            f"the metric `{name}` must take one array, two arrays, or one array and `labels`, but "
            f"it takes ({', '.join(needed)}). Give its other arguments as settings."
        )
    return "layers" if len(arrays) == 1 else "pairs", "labels" in needed


def as_metric(function: Function, name: str, kind: Kind, labelled: bool) -> Function:
    """A `measure` function like that of a built-in metric. It runs on one thread, since the
    user's code may not allow more."""

    def of_layers(view: View, **settings: Any) -> Iterator[Row]:
        call = partial(function, **settings)
        for layer, x in view.layers.items():
            if labelled:
                found = attempt(
                    _estimate, lambda x, y, f=call: f(x, labels=y), name, view, x, view.label_values
                )
            else:
                found = attempt(_estimate, call, name, view, x)
            yield row(name, found, layer=layer)

    def of_pairs(view: View, **settings: Any) -> PairTable:
        names, call = list(view.layers), partial(function, **settings)
        table = PairTable(names, [name])
        for a, b in product(range(view.split or len(names)), range(view.split, len(names))):
            found = attempt(
                _estimate, call, name, view, view.layers[names[a]], view.layers[names[b]]
            )
            table.set(name, a, b, found)
        return table

    return of_layers if kind == "layers" else of_pairs


def _estimate(function: Function, name: str, view: View, *given: Any) -> Estimate:
    arrays = [host(each) for each in given]
    count, rng = len(arrays[0]), np.random.default_rng(0)
    require_samples(count, 2, f"`{name}`")
    if any((each == each[0]).all() for each in arrays):
        raise Undefined(CONSTANT)

    def on(*parts: np.ndarray) -> float:
        """The function's value on copies of these arrays, which it is free to change."""
        result = function(*(part.copy() for part in parts))
        try:
            return float(result.item() if hasattr(result, "item") else result)
        except TypeError, ValueError, RuntimeError:
            kind = f"a {type(result).__name__} of shape {tuple(getattr(result, 'shape', ()))}"
            raise InputError(
                f"the metric `{name}` must return one number, and returned {kind}."
            ) from None

    def shuffled() -> list[np.ndarray]:
        if len(arrays) == 1:
            return [shuffled_features(arrays[0], rng)]
        return [arrays[0], rng.permutation(arrays[1])]

    value = on(*arrays)
    if not math.isfinite(value):
        raise Undefined(f"`{name}` returned {value}")
    if not view.intervals:
        return Estimate(value)
    chance = sum(on(*shuffled()) for _ in range(SHUFFLES)) / SHUFFLES
    try:
        margin = from_quarters(lambda rows: on(*(each[rows] for each in arrays)), count)
    except ValueError, IndexError, ArithmeticError:  # such as more neighbours than samples
        margin = Margin(note=NONE_ON_PARTS)
    return Estimate.around(value, margin, chance)

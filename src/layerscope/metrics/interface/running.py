"""Running any metric. The workflow and `layerscope.measure` both get their rows here."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from layerscope.data.user_code import imported
from layerscope.errors import InputError
from layerscope.layers import EACH_TOKEN, LazyLayers, evenly
from layerscope.metrics.interface import resampling
from layerscope.metrics.interface.declaration import Metric, general_figures
from layerscope.metrics.interface.grouped import by_groups
from layerscope.metrics.interface.view import Row, View
from layerscope.numerics.intervals import joined
from layerscope.storage.activations import Activations

if TYPE_CHECKING:
    from layerscope.models.measured_model import MeasuredModel

LONGEST_SERIES = 128
"""A metric of the whole series is quadratic in its length, so a longer one is thinned evenly."""
type Keys = dict[str, Any]
"""The `seed`, `checkpoint` and `unit` of a table's rows."""


@dataclass(frozen=True)
class Measurement:
    """A metric with its settings, ready to run."""

    metric: Metric
    function: Callable[..., Any]
    settings: dict[str, Any]
    intervals: bool = True
    memory: float = math.inf
    """The bytes that it may fill with layers."""
    place: Callable[[Any], Any] = lambda layer: layer
    """Moves a layer to the device that computes."""

    @classmethod
    def built_in(cls, module: str, settings: dict[str, Any], **options: Any) -> Measurement:
        found = import_module(module)
        return cls(found.METRIC, found.measure, settings, **options)

    @classmethod
    def named(cls, metric: str, settings: dict[str, Any], **options: Any) -> Measurement:
        """`metric` is a built-in metric's module, or the user's `module:function`."""
        if ":" in metric:
            return cls.of_function(imported(metric), metric.rpartition(":")[2], settings, **options)
        return cls.built_in(metric, settings, **options)

    @classmethod
    def of_function(
        cls,
        function: Callable[..., Any],
        name: str,
        settings: dict[str, Any],
        convert: Callable[[Any], Any] = lambda array: array,
        **options: Any,
    ) -> Measurement:
        """A user's own function of one array or two. `convert` gives it the type that it takes."""
        kind, labelled = resampling.kind_of(function, name, settings)
        metric = Metric(f":{name}", kind, general_figures(name), checks=("labels",) * labelled)

        def converting(*arrays: Any, **named: Any) -> Any:
            return function(*map(convert, arrays), **named)

        return cls(
            metric, resampling.as_metric(converting, name, kind, labelled), settings, **options
        )

    def groups(self, checkpoints: Sequence[Any]) -> list[list[Any]]:
        """One seed's checkpoints, in the groups that `of_activations` takes."""
        if self.metric.kind == "series":
            return [evenly(checkpoints, LONGEST_SERIES)]
        return [[each] for each in checkpoints]

    def of_series(self, series: Sequence[tuple[Keys, Activations]]) -> Iterator[Row]:
        for group in self.groups(series):
            yield from self.of_activations(group)

    def of_activations(self, group: Sequence[tuple[Keys, Activations]]) -> Iterator[Row]:
        (keys, first), kind = group[0], self.metric.kind
        if "labels" in self.metric.checks and len(set(first.labels or ())) < 2:
            raise InputError(
                f"the metric `{self.metric.name}` does not apply: it needs samples with at least "
                "two different labels."
            )
        for pooling in first.pooled if kind != "tokens" else ():
            views = {own["checkpoint"]: self._view(each, pooling) for own, each in group}
            source = views if kind == "series" else views[keys["checkpoint"]]
            rows = by_groups(partial(self.function, **self.settings), source, self.metric.within)
            yield from (keys | {"pooling": pooling} | each for each in rows)
        if kind == "tokens" or self.metric.also_tokens:
            of_tokens = getattr(import_module(self.metric.module), "measure_tokens", self.function)
            rows = of_tokens(first.moments, **self.settings)
            yield from (keys | {"pooling": "tokens"} | each for each in rows)

    def between(self, first: Activations, second: Activations, pairing: str) -> Iterator[Row]:
        """Every layer of one model with every layer of another, whose rows are already paired."""

        def rows(view: View) -> Iterator[Row]:
            places = dict(enumerate(left.layers)), dict(enumerate(right.layers, len(left.layers)))
            return self.function(view, **self.settings).between(*places)

        for poolings in _comparable_poolings(first, second):
            left, right = self._view(first, poolings[0]), self._view(second, poolings[1])
            keys = {"pooling": " and ".join(dict.fromkeys(poolings)), "pairing": pairing}
            for each in by_groups(rows, _side_by_side(left, right), self.metric.within):
                yield each | keys | {"note": joined(pairing, each["note"])}

    def of_model(self, keys: Keys, measured: MeasuredModel) -> list[Row]:
        from layerscope.models.devices import full_precision

        with full_precision(measured.device):
            return [
                keys | {"pooling": ""} | row for row in self.function(measured, **self.settings)
            ]

    def _view(self, activations: Activations, pooling: str) -> View:
        layers, (identity, labels) = activations.pooled[pooling], activations.rows_of(pooling)
        return View(
            LazyLayers(list(layers), lambda name: self.place(layers[name])),
            identity.names,
            labels,
            self.intervals,
            self.memory,
            activations.shapes(pooling),
            activations.cyclic,
            {name: self._view(each, pooling) for name, each in activations.controls.items()},
            groups=None if identity.groups is None else np.array(identity.groups),
        )


def _comparable_poolings(first: Activations, second: Activations) -> list[tuple[str, str]]:
    """Those that both have, or else the first of each. Tokens pair only with the same tokens."""
    same_tokens = np.array_equal(np.asarray(first.token_rows), np.asarray(second.token_rows))
    ours, theirs = (
        [name for name in each.pooled if name != EACH_TOKEN or same_tokens]
        for each in (first, second)
    )
    if not (ours and theirs):
        raise InputError(
            "with `pooling: none`, two runs can be compared only if both read the same tokens. "
            "Give each another pooling too, such as `mean`."
        )
    return [(name, name) for name in ours if name in theirs] or [(ours[0], theirs[0])]


def _side_by_side(left: View, right: View) -> View:
    origins: Mapping[str, tuple[View, str]] = {
        f"{layer} of the {side} model": (view, layer)
        for side, view in (("first", left), ("second", right))
        for layer in view.layers
    }
    layers = LazyLayers(list(origins), lambda name: origins[name][0].layers[origins[name][1]])
    shapes = {name: view.shapes[layer] for name, (view, layer) in origins.items()}
    return replace(left, layers=layers, shapes=shapes, split=len(left.layers))

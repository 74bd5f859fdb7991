"""What a metric is given, what it yields, and the loop over layers that most metrics use."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from layerscope.errors import NO_LABELS, Undefined
from layerscope.layers import LazyLayers
from layerscope.numerics.arrays import Array, beside
from layerscope.numerics.intervals import Estimate
from layerscope.numerics.parallel import side_by_side

type Row = dict[str, Any]


@dataclass(frozen=True)
class View:
    """One pooling of one checkpoint. Each layer is N x D, and is read when it is asked for."""

    layers: Mapping[str, Array]
    ids: Sequence[str] = ()
    labels: Sequence[str] | None = None
    intervals: bool = True
    memory: float = math.inf
    """Bytes that a metric may fill with layers."""
    shapes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The shape of each layer, known without reading it."""
    cyclic: bool = False
    """For concepts: whether the samples' order closes into a ring."""
    controls: Mapping[str, View] = field(default_factory=dict)
    split: int = 0
    """If two models are compared, how many of the layers are the first one's."""
    groups: np.ndarray | None = None
    """If the rows are tokens: the sample of each. Rows of one sample are not independent."""

    def take(self, rows: np.ndarray) -> View:
        def layer(name: str) -> Array:
            return (x := self.layers[name])[beside(x, rows)]

        return replace(
            self,
            layers=LazyLayers(list(self.layers), layer),
            ids=[self.ids[row] for row in rows],
            labels=self.labels and [self.labels[row] for row in rows],
            shapes={name: (len(rows), width) for name, (_, width) in self.shapes.items()},
            groups=None if self.groups is None else self.groups[rows],
        )

    @property
    def classes(self) -> np.ndarray:
        """The labels as numbers from 0."""
        if self.labels is None or len(set(self.labels)) < 2:
            raise Undefined(NO_LABELS)
        if len(set(self.labels)) > max(0.9 * len(self.labels), 10):
            raise Undefined("nearly every sample has a label of its own, so they form no classes")
        return np.unique(self.labels, return_inverse=True)[1]

    @property
    def label_values(self) -> np.ndarray:
        """The labels as booleans, integers or floats if they all are, and otherwise as texts."""
        texts = np.array(self.labels)
        if set(texts) == {"True", "False"}:
            return texts == "True"
        for kind in (int, float):
            with suppress(ValueError, OverflowError):
                if len(np.unique(numbers := texts.astype(kind))) == len(np.unique(texts)):
                    return numbers
        return texts


def row(statistic: str, estimate: Estimate | float, **keys: Any) -> Row:
    estimate = estimate if isinstance(estimate, Estimate) else Estimate(float(estimate))
    return {**keys, "statistic": statistic, **estimate._asdict()}


def attempt(compute: Callable[..., Estimate], *args: Any) -> Estimate:
    """The value, or an empty estimate that says why there is none."""
    try:
        return compute(*args)
    except Undefined as reason:
        return Estimate(math.nan, note=str(reason))


def per_layer[T](
    layers: Mapping[str, T], statistics: Sequence[str], compute: Callable[[T], Iterable[Row]]
) -> Iterator[Row]:
    """The rows of each layer. If they are undefined, `statistics` stand empty with the reason."""
    for name, rows in each_layer(layers, lambda layer: list(compute(layer))).items():
        if isinstance(rows, Undefined):
            rows = [row(each, Estimate(math.nan, note=str(rows))) for each in statistics]
        yield from ({"layer": name, **each} for each in rows)


def each_layer[T](
    layers: Mapping[str, Any], compute: Callable[[Any], T]
) -> dict[str, T | Undefined]:
    """What `compute` gives for each layer, or why it gives nothing."""

    def attempted(name: str) -> T | Undefined:
        try:
            return compute(layers[name])
        except Undefined as reason:
            return Undefined(str(reason))  # without the traceback, which would keep the layer alive

    like = next(iter(layers.values()), None)
    return dict(zip(layers, side_by_side(attempted, layers, like), strict=True))

"""What a metric is given, what it yields, and the loops over layers that all of them need."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, TypeAlias, TypeVar

import numpy as np

from layerscope.errors import Undefined
from layerscope.numerics.arrays import Array
from layerscope.numerics.intervals import Estimate
from layerscope.numerics.parallel import side_by_side

Row: TypeAlias = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class View:
    """One pooling of one checkpoint. Each layer is N x D, and is read when it is asked for."""

    layers: Mapping[str, Array]
    ids: Sequence[str] = ()
    labels: Sequence[str] | None = None
    intervals: bool = True
    memory: float = math.inf
    """Bytes that a metric may fill with layers."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Each layer's bytes, known without reading it."""
    cyclic: bool = False
    """For concepts: whether the samples' order closes into a ring."""
    controls: Mapping[str, "View"] = field(default_factory=dict)

    @property
    def classes(self) -> np.ndarray:
        """The labels as numbers from 0."""
        if self.labels is None or len(set(self.labels)) < 2:
            raise Undefined("the samples need two or more different labels")
        return np.unique(self.labels, return_inverse=True)[1]


def row(statistic: str, estimate: Estimate | float, **keys: Any) -> Row:
    estimate = estimate if isinstance(estimate, Estimate) else Estimate(float(estimate))
    return {**keys, "statistic": statistic, **estimate._asdict()}


def attempt(compute: Callable[..., Estimate], *args: Any) -> Estimate:
    """The value, or an empty estimate that says why there is none."""
    try:
        return compute(*args)
    except Undefined as reason:
        return Estimate(math.nan, note=str(reason))


def per_layer(
    layers: Mapping[str, T], statistics: Sequence[str], compute: Callable[[T], Iterable[Row]]
) -> Iterator[Row]:
    """The rows of each layer. If they are undefined, `statistics` stand empty with the reason."""
    for name, rows in _each(layers, lambda layer: list(compute(layer))).items():
        if isinstance(rows, Undefined):
            rows = [row(each, Estimate(math.nan, note=str(rows))) for each in statistics]
        yield from ({"layer": name, **each} for each in rows)


def _each(layers: Mapping[str, Any], compute: Callable[[Any], T]) -> dict[str, T | Undefined]:
    def attempted(name: str) -> T | Undefined:
        try:
            return compute(layers[name])
        except Undefined as reason:
            return Undefined(str(reason))  # without the traceback, which would keep the layer alive

    like = next(iter(layers.values()), None)
    return dict(zip(layers, side_by_side(attempted, layers, like), strict=True))


@dataclass(frozen=True)
class Pairs:
    """A statistic of every two layers, as L x L matrices."""

    value: np.ndarray
    margin: np.ndarray | float = math.nan
    chance: np.ndarray | float = math.nan
    notes: Mapping[tuple[int, int], str] = field(default_factory=dict)
    within: tuple[float, float] = (0.0, 1.0)

    def estimate(self, a: int, b: int) -> Estimate:
        margin, chance = (
            m[a, b] if isinstance(m, np.ndarray) else m for m in (self.margin, self.chance)
        )
        value, note = self.value[a, b], self.notes.get((min(a, b), max(a, b)), "")
        low, high = max(value - margin, self.within[0]), min(value + margin, self.within[1])
        return Estimate(float(value), float(low), float(high), float(chance), note)


def per_pair(
    layers: Mapping[str, Array],
    statistics: Sequence[str],
    prepare: Callable[[Array], T],
    compare: Callable[[list[T]], Sequence[Pairs]],
) -> Iterator[Row]:
    """Rows for every ordered pair. `prepare` runs once per layer, and `compare` once in all."""
    tried = _each(layers, prepare)
    prepared = {name: each for name, each in tried.items() if not isinstance(each, Undefined)}
    reasons = {name: f"{name}: {why}" for name, why in tried.items() if name not in prepared}
    results = compare(list(prepared.values())) if prepared else []
    place = {name: i for i, name in enumerate(prepared)}
    for i, statistic in enumerate(statistics):
        for a in layers:
            for b in layers:
                why = reasons.get(a) or reasons.get(b)
                found = (
                    Estimate(math.nan, note=why) if why else results[i].estimate(place[a], place[b])
                )
                yield row(statistic, found, layer_a=a, layer_b=b)


def in_groups(view: View, measure: Callable[[Mapping[str, Array]], Iterator[Row]]) -> list[Row]:
    """Run a pairwise measure that holds its layers whole, on as many at once as memory allows."""
    sizes = view.sizes
    groups: list[list[str]] = [[]]
    if sum(sizes.values()) <= view.memory:
        return list(measure(view.layers))
    for name, size in sizes.items():
        if groups[-1] and sum(sizes[other] for other in groups[-1]) + size > view.memory / 2:
            groups.append([])
        groups[-1].append(name)
    rows = {}
    for first, second in combinations(groups, 2) if len(groups) > 1 else [(groups[0], [])]:
        for each in measure(Lazy(first + second, view.layers.__getitem__)):
            rows[each["statistic"], each["layer_a"], each["layer_b"]] = each
    statistics = dict.fromkeys(key[0] for key in rows)
    return [rows[statistic, a, b] for statistic in statistics for a in sizes for b in sizes]


class Lazy(Mapping[str, Any]):
    """A mapping that fetches a value each time it is asked for, and keeps none."""

    def __init__(self, names: Sequence[str], fetch: Callable[[str], Any]) -> None:
        self._names, self._fetch = names, fetch

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._fetch(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

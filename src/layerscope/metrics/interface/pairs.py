"""Statistics of every two layers, computed on as many layers at once as memory allows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from layerscope.errors import Undefined
from layerscope.layers import LazyLayers
from layerscope.metrics.interface.view import Row, View, each_layer, row
from layerscope.numerics.arrays import Array
from layerscope.numerics.intervals import Estimate, Pairs


class PairTable:
    """Several statistics of every ordered pair of named layers. Iterating gives its rows."""

    def __init__(self, layers: Sequence[str], statistics: Sequence[str]) -> None:
        self.layers, size = list(layers), len(layers)
        self.numbers = {name: np.full((size, size, 4), np.nan) for name in statistics}
        self.notes = {name: np.full((size, size), "", object) for name in statistics}
        self.patterns = {name: np.full((size, size), "", object) for name in statistics}

    def enter(self, layers: Iterable[str], results: Sequence[Pairs]) -> None:
        places = [self.layers.index(name) for name in layers]
        for statistic, found in zip(self.numbers, results, strict=True):
            cells = np.ix_(places, places)
            self.numbers[statistic][cells] = found.numbers
            self.notes[statistic][cells] = found.margin.note
            self.patterns[statistic][cells] = found.margin.error_pattern
            for (a, b), note in found.notes.items():
                self.notes[statistic][places[a], places[b]] = note

    def excuse(self, layer: str, reason: Undefined) -> None:
        place = self.layers.index(layer)
        for notes in self.notes.values():
            notes[place, :] = notes[:, place] = f"{layer}: {reason}"

    def estimate(self, statistic: str, a: int, b: int) -> Estimate:
        value, low, high, chance = self.numbers[statistic][a, b].tolist()
        texts = self.notes[statistic][a, b], self.patterns[statistic][a, b]
        return Estimate(value, low, high, chance, *texts)

    def set(self, statistic: str, a: int, b: int, found: Estimate) -> None:
        self.numbers[statistic][a, b] = found[:4]
        self.notes[statistic][a, b], self.patterns[statistic][a, b] = found[4:]

    def between(self, first: Mapping[int, str], second: Mapping[int, str]) -> Iterator[Row]:
        """The rows of the layers at these places, under these names."""
        for statistic in self.numbers:
            for a, layer_a in first.items():
                for b, layer_b in second.items():
                    found = self.estimate(statistic, a, b)
                    yield row(statistic, found, layer_a=layer_a, layer_b=layer_b)

    def __iter__(self) -> Iterator[Row]:
        every = dict(enumerate(self.layers))
        return self.between(every, every)


def per_pair[T](
    view: View,
    statistics: Sequence[str],
    prepare: Callable[[Array], T],
    compare: Callable[[list[T]], Sequence[Pairs]],
    held: Callable[[int, int], int],
) -> PairTable:
    """`prepare` runs once per layer and `compare` once in all, if memory holds every layer.

    `held` gives the bytes that a layer of N x D takes once it is prepared.
    """
    table = PairTable(list(view.layers), statistics)

    def work_on(names: list[str]) -> None:
        prepared = {}
        for name, found in each_layer(LazyLayers(names, view.layers.__getitem__), prepare).items():
            if isinstance(found, Undefined):
                table.excuse(name, found)
            else:
                prepared[name] = found
        if prepared:
            table.enter(prepared, compare(list(prepared.values())))

    sizes = {name: held(*view.shapes.get(name, (0, 0))) for name in view.layers}
    for names in _batches(sizes, view.memory):
        work_on(names)
    return table


def _batches(sizes: Mapping[str, int], memory: float) -> list[list[str]]:
    """Sets of layers that fit in memory, such that every two layers meet in one of them."""
    if sum(sizes.values()) <= memory or len(sizes) == 1:
        return [list(sizes)]
    halves: list[list[str]] = [[]]
    for name, size in sizes.items():
        if halves[-1] and sum(sizes[other] for other in halves[-1]) + size > memory / 2:
            halves.append([])
        halves[-1].append(name)
    return [first + second for first, second in combinations(halves, 2)]

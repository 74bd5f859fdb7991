"""Does a layer arrange concepts in their natural order, such as weekdays around a circle? `order`
is high if it does, and `p_value` is the share of all possible orders that score at least as well.

For a cycle, `order` is 1 minus the length of the closed path through the concepts in the given
order, divided by the mean length of all such paths. Lengths are measured in the layer's full space.
For an order that is not cyclic, it is the absolute Spearman correlation between the given order and
the first principal component. `rank` is the given order's place among all orders, and `position`
gives each concept's coordinates on the first two components.

The p-value is exact up to 20,160 orders, and beyond that comes from a random sample of them. The
score has no interval, because the concepts are not a random sample.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import permutations

import numpy as np
from scipy.stats import rankdata

from layerscope.metrics.interface.declaration import Figure, Metric, by_layer
from layerscope.metrics.interface.view import Row, View, per_layer, row
from layerscope.numerics.arrays import Array, centred, host, require_samples
from layerscope.numerics.intervals import Estimate, proportion
from layerscope.numerics.principal import plane

METRIC = Metric(
    __name__,
    "layers",
    (
        by_layer("concept_order", order="Order score", p_value="Permutation p-value"),
        Figure(
            "concept_map",
            "scatter.concept_map",
            "The concepts on the first two principal components, joined in their order.",
        ),
    ),
    needs=("concepts",),
)

MOST_ORDERS = 20_160


def measure(view: View) -> Iterator[Row]:
    def rows(x: Array) -> Iterator[Row]:
        require_samples(len(x), 4, "a test of order")
        y, (candidates, exact) = host(centred(x)), orders(len(x), view.cyclic)
        points, test = plane(y), "tour" if view.cyclic else "rank correlation"
        scores = tours(y, candidates) if view.cyclic else correlations(points[:, 0], candidates)
        rank = int((scores >= scores[0] - 1e-12).sum())
        share = rank / len(scores)
        note = f"of {len(scores):,} {'' if exact else 'sampled '}orders"
        yield row("order", Estimate(scores[0], chance=scores.mean()), test=test)
        yield row("rank", Estimate(rank, note=note), test=test)
        p_value = (
            Estimate(share, share, share, 0.5, note)
            if exact
            else proportion(share, len(scores), 0.5, note)
        )
        yield row("p_value", p_value, test=test)
        for word, (first, second) in zip(view.ids, points / points[:, 0].std(), strict=True):
            yield row("position", first, y=second, label=word)

    return per_layer(view.layers, ["order", "p_value"], rows)


@cache
def orders(count: int, cyclic: bool) -> tuple[np.ndarray, bool]:
    """The given order first, then others; and whether those are all. A reversal is no other."""
    free = count - cyclic
    if math.factorial(free) // 2 > MOST_ORDERS:
        sampled = np.random.default_rng(0).permuted(
            np.tile(np.arange(count), (MOST_ORDERS, 1)), axis=1
        )
        sampled[0] = np.arange(count)
        return sampled, False
    start = (0,) * cyclic
    return np.array([start + p for p in permutations(range(cyclic, count)) if p[0] < p[-1]]), True


def tours(x: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    distances = np.array([np.linalg.norm(x - point, axis=1) for point in x])
    lengths = distances[candidates, np.roll(candidates, 1, axis=1)].sum(axis=1)
    return 1 - lengths / (distances.sum() / (len(x) - 1))


def correlations(axis: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    ranks = rankdata(axis) - (len(axis) + 1) / 2
    places = np.arange(len(axis)) - (len(axis) - 1) / 2
    return np.abs(ranks[candidates] @ places) / (np.linalg.norm(ranks) * np.linalg.norm(places))

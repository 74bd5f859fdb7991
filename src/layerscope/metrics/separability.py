"""Do the labels form separate groups in a two-dimensional picture of a layer? The value is the
accuracy of the best straight line in the plane of the top two singular directions. 1 is a perfect
separation.

    separability             one label against the rest, with a line through the origin (called S*)
    pairwise                 two labels at a time, with a line through the origin
    pairwise_with_intercept  two labels at a time, with any line

Perfect clusters can score below 1 when the line must pass through the origin, so the report's
findings use `pairwise_with_intercept`. The activations are centred and outliers are left out. The
first two statistics are also given with the suffix `_trimmed`, which does not centre, and `_raw`,
which also keeps the outliers.

The best line is found exactly. Values are averaged over the ten most frequent labels, and
`pairwise_with_intercept` uses up to 50 samples of each. The chance level is the value with shuffled
labels. The interval is the Wilson score interval, which is only approximate here.
"""

from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np

from layerscope.errors import Undefined
from layerscope.metrics.interface.declaration import Metric, PermutationSettings, of_statistic
from layerscope.metrics.interface.view import Row, View, attempt, per_layer, row
from layerscope.numerics.arrays import Array
from layerscope.numerics.halfplanes import through_origin, with_intercept
from layerscope.numerics.intervals import Estimate, proportion
from layerscope.numerics.principal import plane
from layerscope.numerics.variants import SUFFIXES, Variant, in_variants

METRIC = Metric(
    __name__,
    "layers",
    (
        of_statistic(
            "separability_pairwise",
            "in_context.controlled",
            "How well a line in the top two principal components separates two labels.",
            "pairwise_with_intercept",
            "Pairwise separability",
            uses=("controls",),
        ),
        of_statistic(
            "separability",
            "in_context.variants",
            "How well a line through the origin separates one label from the rest, in the top two "
            "singular directions.",
            "separability",
            "Separability S*",
            uses=("controls",),
        ),
    ),
    PermutationSettings,
    checks=("labels",),
)

MOST_LABELS = 10
MOST_PER_LABEL = 50
"""With an intercept, whose search takes N^2 log N."""
STATISTICS = [name + suffix for suffix in SUFFIXES for name in ("separability", "pairwise")]
type Search = Callable[[np.ndarray, np.ndarray], np.ndarray]
type Problem = tuple[np.ndarray, np.ndarray]
"""Rows, and which of them are members."""


def measure(view: View, permutations: int) -> Iterator[Row]:
    def rows(x: Array) -> Iterator[Row]:
        variants = in_variants(
            x, lambda variant: scores(variant, view.classes[variant.rows], permutations)
        )
        for suffix, found in variants.items():
            yield from (row(name + suffix, estimate) for name, estimate in found.items())

    return per_layer(view.layers, [*STATISTICS, "pairwise_with_intercept"], rows)


def scores(variant: Variant, classes: np.ndarray, permutations: int) -> dict[str, Estimate]:
    points, sizes, note = plane(variant.x), np.bincount(classes), variant.note
    largest = [c for c in np.argsort(-sizes, kind="stable")[:MOST_LABELS] if sizes[c]]
    if len(largest) < np.count_nonzero(sizes):
        note = f"{note} over the {MOST_LABELS} most frequent labels".strip()

    def best(search: Search, problems: list[Problem]) -> Estimate:
        return attempt(score, search, points, problems, permutations, note)

    groups = [np.flatnonzero(classes == c) for c in largest]
    everyone = np.arange(len(classes))
    found = {
        "separability": best(through_origin, [(everyone, classes == c) for c in largest]),
        "pairwise": best(through_origin, in_pairs(groups)),
    }
    if variant.is_centred:
        few = [group[:MOST_PER_LABEL] for group in groups]
        found["pairwise_with_intercept"] = best(with_intercept, in_pairs(few))
    return found


def in_pairs(groups: list[np.ndarray]) -> list[Problem]:
    return [
        (np.concatenate([a, b]), np.arange(len(a) + len(b)) < len(a))
        for a, b in combinations(groups, 2)
    ]


def score(
    search: Search,
    points: np.ndarray,
    problems: list[Problem],
    permutations: int,
    note: str,
) -> Estimate:
    """The accuracy of the best line that `search` finds, averaged over the two-class problems."""
    if not problems:
        raise Undefined("only one label is left")
    rng, found = np.random.default_rng(0), []
    for rows, members in problems:
        shuffled = rng.permuted(np.tile(members, (permutations, 1)), axis=1)
        found.append(search(points[rows], np.vstack([members, shuffled])))
    accuracy = np.mean(found, axis=0)
    used = np.unique(np.concatenate([rows for rows, _ in problems]))
    return proportion(accuracy[0], len(used), accuracy[1:].mean(), note)

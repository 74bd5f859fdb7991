"""Separability S* of labels in the plane of a layer's top two right singular vectors.

`separability` is the best accuracy of a line through the origin, for one label against the rest,
averaged over labels. `pairwise` is the same for two labels at a time, and
`pairwise_with_intercept` frees the line from the origin. Chance permutes the labels.
"""

from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np

from layerscope.errors import Undefined
from layerscope.measuring import Row, View, attempt, per_layer, row
from layerscope.numerics.arrays import Array
from layerscope.numerics.forms import SUFFIXES, Form, in_forms
from layerscope.numerics.halfplanes import through_origin, with_intercept
from layerscope.numerics.intervals import Estimate, proportion
from layerscope.numerics.principal import plane

MOST_LABELS = 10
MOST_PER_LABEL = 50
"""With an intercept, whose search takes N^2 log N."""
STATISTICS = [name + suffix for suffix in SUFFIXES for name in ("separability", "pairwise")]
Search = Callable[[np.ndarray, np.ndarray], np.ndarray]
Problem = tuple[np.ndarray, np.ndarray]
"""Rows, and which of them are members."""


def measure(view: View, permutations: int) -> Iterator[Row]:
    def rows(x: Array) -> Iterator[Row]:
        forms = in_forms(x, lambda form: scores(form, view.classes[form.rows], permutations))
        for suffix, found in forms.items():
            yield from (row(name + suffix, estimate) for name, estimate in found.items())

    return per_layer(view.layers, [*STATISTICS, "pairwise_with_intercept"], rows)


def scores(form: Form, classes: np.ndarray, permutations: int) -> dict[str, Estimate]:
    points, sizes, note = plane(form.x), np.bincount(classes), form.note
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
    if form.is_centred:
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
    if not problems:
        raise Undefined("only one label is left")
    rng, found = np.random.default_rng(0), []
    for rows, members in problems:
        shuffled = rng.permuted(np.tile(members, (permutations, 1)), axis=1)
        found.append(search(points[rows], np.vstack([members, shuffled])))
    accuracy = np.mean(found, axis=0)
    used = np.unique(np.concatenate([rows for rows, _ in problems]))
    return proportion(accuracy[0], len(used), accuracy[1:].mean(), note)

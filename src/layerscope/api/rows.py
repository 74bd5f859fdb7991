"""Arrays whose rows know which input they came from."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from layerscope.errors import InputError, unknown
from layerscope.identity import Identity, Pairing, match
from layerscope.storage.activations import Activations

type Match = Literal["identity", "row"]


class Rows(np.ndarray):
    """An N x D array with its `identity`. An array computed from it has none, since that
    computation may have moved the rows."""

    identity: Identity | None = None

    @classmethod
    def of(cls, values: np.ndarray, identity: Identity | None) -> Rows:
        rows = values.view(cls)
        rows.identity = identity
        return rows

    def __array_wrap__(self, result: Any, context: Any = None, scalar: bool = False, /) -> Any:
        return result[()] if scalar else result.view(np.ndarray)

    def __reduce__(self) -> Any:
        return Rows.of, (self.view(np.ndarray), self.identity)

    def __deepcopy__(self, memo: Any, /) -> Rows:
        return Rows.of(np.array(self), self.identity)

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


class Layers(dict[str, np.ndarray]):
    """`{name: N x D}`, with the `sample_ids` and `labels` of the rows."""

    sample_ids: list[str]
    labels: list[str] | None
    pooling: str
    token_rows: np.ndarray | None
    """If each row is a token: its sample's number, its position and its token id."""

    @classmethod
    def of(cls, activations: Activations) -> Layers:
        [(pooling, layers)] = activations.pooled.items()
        identity, _ = activations.rows_of(pooling)
        found = cls({name: Rows.of(values, identity) for name, values in layers.items()})
        found.sample_ids, found.pooling = identity.names, pooling
        found.labels = None if identity.labels is None else list(identity.labels)
        found.token_rows = activations.token_rows
        return found

    def __repr__(self) -> str:
        shapes = "".join(f"\n  {name}: {' x '.join(map(str, x.shape))}" for name, x in self.items())
        return f"{len(self)} layers, pooled by `{self.pooling}`:{shapes}"


def identity_of(array: Any) -> Identity | None:
    """What a captured array or a DataFrame says of its rows."""
    if hasattr(array, "columns") and hasattr(array, "index"):
        numbered, names = Identity(len(array)), [str(name) for name in array.index]
        return numbered if names == numbered.names else Identity(len(array), names)
    return array.identity if isinstance(array, Rows) else None


def common_order(arrays: Mapping[str, Any], how: Match) -> tuple[dict[str, list[int]], str]:
    """The new order of each array that needs one, and a note if different inputs were paired.

    Arrays that say nothing of their rows are taken as they stand.
    """
    if how not in ("identity", "row"):
        raise unknown("match", how, ["identity", "row"])
    known = {name: found for name, x in arrays.items() if (found := identity_of(x))}
    first = next(iter(known), "")
    pairings: dict[int, Pairing] = {}
    for name, identity in known.items():  # the layers of one capture share one identity
        if identity is not known[first] and id(identity) not in pairings:
            pairings[id(identity)] = match(
                known[first], identity, f"{first} and {name}", how == "row"
            )
    moved = ((name, pairings.get(id(identity))) for name, identity in known.items())
    orders = {name: pairing.order for name, pairing in moved if pairing and pairing.order}
    if orders and (plain := [name for name in arrays if name not in known]):
        raise InputError(
            f"{first} and {next(iter(orders))} hold their samples in different orders, and "
            f"{plain[0]} does not say which of them it follows."
        )
    notes = (each.note for each in pairings.values() if each.inputs_differ or how == "row")
    return orders, next(notes, "")

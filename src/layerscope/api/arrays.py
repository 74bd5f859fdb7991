"""The user's arrays as activations: checked, on one device, and with their rows paired."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from layerscope.api.rows import Match, common_order, identity_of
from layerscope.errors import InputError
from layerscope.identity import Identity, match
from layerscope.metrics.interface.declaration import Metric
from layerscope.numerics.arrays import Array, as_matrix, as_real, beside, host
from layerscope.storage.activations import Activations

MISSING = "nan", "<NA>", "NaT"
"""How NumPy and pandas print a missing value."""


def paired(
    given: Mapping[str, Any], how: Match, check: Any = as_matrix
) -> tuple[dict[str, Array], str]:
    """The arrays in one order of rows, and a note if different inputs were paired."""
    arrays = {name: check(x, name) for name, x in given.items()}
    first = next(iter(arrays))
    for name, x in arrays.items():
        if len(x) != len(arrays[first]):
            raise InputError(f"{first} has {len(arrays[first])} samples and {name} has {len(x)}.")
        if x.device != arrays[first].device:
            arrays[name] = beside(arrays[first], host(x))
    orders, pairing = common_order(given, how)
    return arrays | {name: arrays[name][order] for name, order in orders.items()}, pairing


def as_activations(
    sides: Mapping[str, Any], metric: Metric, labels: Iterable[Any] | None, how: Match, cyclic: bool
) -> tuple[list[Activations], str]:
    """Each side is one array, or a mapping of them. Its key says in an error which side it is."""
    places = list(sides)
    named = [side if isinstance(side, Mapping) else {"x": side} for side in sides.values()]
    if not all(named):
        raise InputError("layers must be a dict of one or more N x D arrays, by name.")
    if metric.kind == "series" and any(side.keys() != named[0].keys() for side in named):
        raise InputError("every checkpoint of a series must have the same layers.")

    def title(i: int, name: Any) -> str:
        return f"{name!r}{places[i]}"

    given = {title(i, name): x for i, side in enumerate(named) for name, x in side.items()}
    of_tokens = metric.kind == "tokens" or (
        metric.also_tokens and np.ndim(given[title(0, next(iter(named[0])))]) == 3
    )
    arrays, pairing = paired(given, how, _as_tokens if of_tokens else as_matrix)
    first, count = next(iter(given.values())), len(next(iter(arrays.values())))
    identity = identity_of(first) or Identity(count)
    texts = identity.labels if labels is None else _label_texts(labels, first, identity)
    if "concepts" in metric.needs and texts:
        identity = replace(identity, ids=texts)
    found = []
    for i, side in enumerate(named):
        layers = {str(name): arrays[title(i, name)] for name in side}
        if of_tokens:
            found.append(Activations({}, identity, texts, _moments(layers)))
        else:
            pooling = getattr(side, "pooling", "given")
            found.append(Activations({pooling: layers}, identity, texts, cyclic=cyclic))
    return found, pairing


def _label_texts(labels: Any, first: Any, identity: Identity) -> list[str]:
    """A pandas Series is joined to a DataFrame's rows by its index."""
    values = np.asarray(labels.tolist() if hasattr(labels, "tolist") else list(labels), object)
    if values.shape not in ((identity.count,), (identity.count, 1)):
        raise InputError(f"`labels` must hold one label for each of the {identity.count} samples.")
    if missing := sum(
        label is None or str(label) in MISSING
        for label in values.ravel()
        if not isinstance(label, str)
    ):
        raise InputError(f"{missing} of the labels are missing. Leave out those samples.")
    if hasattr(labels, "to_frame") and hasattr(first, "columns"):
        own = identity_of(labels.to_frame())
        order = own and match(identity, own, "the arrays and `labels`").order
        values = values[order] if order else values
    return [str(label) for label in values.ravel()]


def _as_tokens(x: Any, name: str) -> Array:
    tokens = as_real(x, name)
    if tokens.ndim != 3 or min(tokens.shape) < 2:
        raise InputError(
            f"{name} must be samples x tokens x features, with at least two of each, but its shape "
            f"is {tuple(tokens.shape)}. Or pass the model, with `batches`."
        )
    return tokens


def _moments(layers: Mapping[str, Array]) -> dict[str, dict[str, np.ndarray]]:
    import torch

    from layerscope.models.devices import full_precision
    from layerscope.models.moments import TokenMoments

    found = {}
    for name, x in layers.items():
        tokens = torch.as_tensor(x).float()
        moments = TokenMoments(tokens, len(tokens))
        with full_precision(tokens.device):
            moments.add(tokens)
            found[name] = moments.result()
    return found

"""From a sample's tokens to one vector."""

import re
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import torch

from layerscope.data.user_code import signature_of
from layerscope.errors import InputError, unknown
from layerscope.layers import EACH_TOKEN, POSITION
from layerscope.models.batches import Batch
from layerscope.models.network import Layer, Network

type Pooling = str | Callable[..., Any]
"""A name such as `mean` or `position_3`, or the user's function."""
LACKS = {
    "cls": "this model has no class token",
    "last": "only a sequence has a last token",
    "span": "only tasks and concepts mark tokens",
}


def name_of(pooling: Pooling) -> str:
    if isinstance(pooling, str):
        return pooling
    name = getattr(pooling, "__name__", "")
    return name if name.isidentifier() and name not in (*LACKS, "mean", EACH_TOKEN) else "function"


def choose_poolings(
    network: Network, marked: bool, wanted: Sequence[Pooling] | None
) -> list[Pooling]:
    possible = {"cls": network.has_class_token, "mean": True, "last": network.sequence}
    possible |= {EACH_TOKEN: True, "span": False}
    if marked:
        possible = {name: name == "span" for name in possible}
    for pooling in wanted or ():
        applies_to_any = callable(pooling) or re.fullmatch(POSITION, pooling)
        if not applies_to_any and pooling not in possible:
            raise unknown("pooling", pooling, possible)
        if not possible.get(name_of(pooling), not marked):
            name = name_of(pooling)
            why = (
                "the samples of a task or of concepts are marked tokens" if marked else LACKS[name]
            )
            others = " or ".join(f"`{x}`" for x in possible if possible[x] and x != EACH_TOKEN)
            raise InputError(f"pooling `{name}` does not apply: {why}. Use {others}.")
    if len(set(map(name_of, wanted or ()))) < len(wanted or ()):
        raise InputError("two of the poolings have the same name.")
    usual = possible | {"last": network.causal and not marked, EACH_TOKEN: False}
    return list(wanted or filter(usual.get, usual))


def real_tokens(
    layer: Layer, tokens: torch.Tensor, batch: Batch, appended: bool = False
) -> torch.Tensor:
    """Which tokens are not padding: batch x tokens."""
    real = layer.real(tokens, batch, appended)
    return tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if real is None else real


def content_tokens(layer: Layer, tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Which tokens count in `mean` and in all-token statistics: batch x tokens."""
    real = real_tokens(layer, tokens, batch)
    return real & (real.cumsum(1) > layer.prefix)


def pool(pooling: Pooling, layer: Layer, tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
    """A float32 copy, batch x width; for `span`, one row per mark."""
    if callable(pooling):
        return _by_function(pooling, tokens, real_tokens(layer, tokens, batch, appended=True))
    if pooling == "span" and batch.marks:
        return tokens[batch.marks[0], batch.marks[1] + layer.added].float()
    if pooling == "mean" or (pooling == "cls" and not layer.prefix):  # no class token yet
        if layer.real(tokens, batch) is None:
            return tokens[:, layer.prefix :].mean(1, dtype=torch.float32)
        counted = content_tokens(layer, tokens, batch)[..., None]
        return tokens.where(counted, 0).sum(1, dtype=torch.float32) / counted.sum(1)
    position = {"cls": 0, "last": -1}.get(pooling)
    rank = real_tokens(layer, tokens, batch, appended=position is None).cumsum(1)
    if position is None:
        position = int(pooling.rpartition("_")[2])
        if not -(fewest := int(rank[:, -1].min())) <= position < fewest:
            raise InputError(
                f"there is no position {position} in {layer.name}: a sample has {fewest} token(s)."
            )
    found = rank == position + 1 + (rank[:, -1:] if position < 0 else 0)
    return tokens[torch.arange(len(tokens), device=tokens.device), found.byte().argmax(1)].float()


def _by_function(
    function: Callable[..., Any], tokens: torch.Tensor, real: torch.Tensor
) -> torch.Tensor:
    """A function that takes no mask never sees padding, because it gets the samples one by one."""

    def checked(*arguments: torch.Tensor) -> torch.Tensor:
        result = function(arguments[0].to(torch.float32, copy=True), *arguments[1:])
        if not torch.is_tensor(result) or result.ndim != 2 or len(result) != len(arguments[0]):
            found = tuple(result.shape) if torch.is_tensor(result) else type(result).__name__
            raise InputError(
                "a pooling function takes samples x tokens x features and returns a tensor of "
                f"samples x features. Given {tuple(arguments[0].shape)}, it returned {found}."
            )
        return result.to(torch.float32, copy=True)

    needed = (
        each.default is Parameter.empty for each in signature_of(function).parameters.values()
    )
    if sum(needed) > 1:
        return checked(tokens, real)
    if real.all():
        return checked(tokens)
    return torch.cat([checked(x[kept][None]) for x, kept in zip(tokens, real, strict=True)])


def require_tokens_to_average(network: Network, poolings: Sequence[Pooling], batch: Batch) -> None:
    for half, mask in batch.masks.items() if "mean" in poolings else ():
        skipped = (x.prefix - x.added for x in network.layers if x.half == half)
        shortest = int(mask.real.flatten(1).sum(1).min())
        if not shortest:
            raise InputError(f"a sample is all padding, by its `{mask.name}`.")
        if shortest <= max(skipped, default=0):
            raise InputError(
                "a text has only one token, and `mean` leaves out position 0. "
                "Lengthen or remove such texts, or set `pooling: [last]`."
            )

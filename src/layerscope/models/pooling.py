"""From a sample's tokens to one vector."""

from collections.abc import Sequence

import torch

from layerscope.errors import InputError, unknown
from layerscope.models.batches import Batch
from layerscope.models.network import Layer, Network

LACKS = {
    "cls": "this model has no class token",
    "last": "only text has a last token",
    "span": "only tasks and concepts mark tokens",
}


def choose_poolings(network: Network, marked: bool, wanted: Sequence[str] | None) -> list[str]:
    possible = {"cls": network.has_class_token, "mean": True, "last": network.text, "span": False}
    if marked:
        possible = {name: name == "span" for name in possible}
    for name in wanted or ():
        if name not in possible:
            raise unknown("pooling", name, possible)
        if not possible[name]:
            why = (
                "the samples of a task or of concepts are marked tokens" if marked else LACKS[name]
            )
            others = " or ".join(f"`{other}`" for other in possible if possible[other])
            raise InputError(f"pooling `{name}` does not apply: {why}. Use {others}.")
    return list(wanted or [n for n in possible if possible[n] and (n != "last" or network.causal)])


def content_tokens(layer: Layer, tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Which tokens count in `mean` and in all-token statistics: batch x tokens."""
    real = _real(tokens, batch)
    return real & (real.cumsum(1) > layer.prefix)


def _real(tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
    mask = batch.mask
    return (
        mask
        if mask is not None and mask.shape == tokens.shape[:2]
        else tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    )


def pool(pooling: str, layer: Layer, tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
    """A float32 copy, batch x width; for `span`, one row per mark."""
    if pooling == "span":
        return tokens[batch.marks].float()
    if pooling == "mean" or (pooling == "cls" and not layer.prefix):  # no class token yet
        if batch.mask is None:
            return tokens[:, layer.prefix :].mean(1, dtype=torch.float32)
        counted = content_tokens(layer, tokens, batch)[..., None]
        return tokens.where(counted, 0).sum(1, dtype=torch.float32) / counted.sum(1)
    rank = _real(tokens, batch).cumsum(1)
    position = (rank == (1 if pooling == "cls" else rank[:, -1:])).byte().argmax(1)
    return tokens[torch.arange(len(tokens), device=tokens.device), position].float()


def require_tokens_to_average(network: Network, poolings: Sequence[str], shortest: int) -> None:
    if "mean" in poolings and shortest <= max(layer.prefix for layer in network.layers):
        raise InputError(
            "a text has only one token, and `mean` leaves out position 0. "
            "Lengthen or remove such texts, or set `pooling: [last]`."
        )

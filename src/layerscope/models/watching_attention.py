"""A model's real attention weights, whether it computes them in the open or in a fused kernel."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.models.batches import Batch
from layerscope.models.network import Layer, Network, tapping
from layerscope.models.padding import DECODER
from layerscope.models.reading import Reading
from layerscope.models.trace import restored

MASKED = 5000
"""A score this far below a query's highest comes from a mask, which adds -10,000 or less."""


class Attention(NamedTuple):
    weights: torch.Tensor
    """Batch x heads x queries x keys."""
    visible: torch.Tensor
    """Queries x keys: which keys the layer's mask lets each query see."""


def _from_scores(scores: torch.Tensor, weights: torch.Tensor) -> Attention:
    visible = scores > scores.amax(-1, keepdim=True) - MASKED
    return Attention(weights.float(), visible.flatten(0, 1).any(0))


def fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Attention:
    """The weights that `scaled_dot_product_attention` applies when given these arguments."""
    query, key = (x[:, None] if x.ndim == 3 else x for x in (query, key))  # a single head
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = (
            scores.masked_fill(~attn_mask, -math.inf)
            if attn_mask.dtype == torch.bool
            else scores + attn_mask
        )
    return _from_scores(scores, scores.softmax(-1))


class _Intercept(TorchFunctionMode):
    def __init__(self, samples: int, receive: Callable[[Attention], None]) -> None:
        super().__init__()
        self.samples, self.receive = samples, receive

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs := kwargs or {})), getattr(func, "__name__", "")
        if name == "scaled_dot_product_attention":
            self.receive(fused_attention(*args, **kwargs))
        elif name == "softmax" and result.ndim in (3, 4) and result.shape[-1] == result.shape[-2]:
            # The heads may be folded into the batch.
            shape = result.shape if result.ndim == 4 else (self.samples, -1, *result.shape[1:])
            self.receive(_from_scores(args[0].reshape(shape), result.reshape(shape)))
        elif name == "multi_head_attention_forward":  # nn.MultiheadAttention, seen only as a whole
            kwargs = kwargs | {"need_weights": True, "average_attn_weights": False}
            weights = func(*args, **kwargs)[1]
            self.receive(_from_scores(weights.log(), weights))
        return result


@contextmanager
def watching_attention(
    network: Network, batch: Batch, visit: Callable[[Layer, Attention], None]
) -> Iterator[None]:
    """For one pass: call `visit` with each block's attention. Of a decoder's, only the first,
    which is to its own tokens."""
    inside: list[Layer] = []

    def receive(attention: Attention) -> None:
        if inside:
            visit(inside.pop() if inside[-1].half == DECODER else inside[-1], attention)

    def enter(block: Layer, _: torch.Tensor) -> None:
        inside.append(block)

    ends = [(block.parts[-1], lambda _: inside.clear()) for block in network.blocks]
    starts = [(replace(b.parts[0], is_input=True), partial(enter, b)) for b in network.blocks]
    with tapping([*ends, *starts]), _Intercept(batch.size, receive):
        yield


def require_attention(reading: Reading, samples: Samples, metric: str) -> None:
    batch = next(reading.batches(samples[:1].cut(8), unpadded=True))
    network, shapes, tokens = replace(reading.network, layers=reading.network.blocks), [], {}
    with (
        restored(network.body),
        watching_attention(network, batch, lambda b, seen: shapes.append((b, seen.weights.shape))),
    ):
        network.visit(batch, lambda block, x: tokens.update({block: x.shape[1]}))
    whole = all(shape[0] == 1 and shape[2] == shape[3] == tokens[block] for block, shape in shapes)
    if not (shapes and whole and [block for block, _ in shapes] == network.blocks):
        raise InputError(
            f"the metric `{metric}` does not apply: this model's blocks do not each attend once "
            "over all tokens."
        )

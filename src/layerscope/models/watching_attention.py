"""A model's real attention weights, whether it computes them in the open or in a fused kernel."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.models.network import Layer, Network, tap
from layerscope.models.reading import Reading


def fused_weights(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """The weights that `scaled_dot_product_attention` applies when given these arguments."""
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
    return scores.softmax(-1)


class _Intercept(TorchFunctionMode):
    def __init__(self, receive: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self.receive = receive

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name == "scaled_dot_product_attention":
            self.receive(fused_weights(*args, **(kwargs or {})))
        elif name == "softmax" and result.ndim == 4 and result.shape[-1] == result.shape[-2]:
            self.receive(result.float())
        return result


@contextmanager
def watching_attention(
    network: Network, visit: Callable[[Layer, torch.Tensor], None]
) -> Iterator[None]:
    """Call `visit` with each block's weights: batch x heads x queries x keys."""
    inside: list[Layer] = []

    def enter(block: Layer, _: Any) -> None:
        inside.append(block)

    def receive(weights: torch.Tensor) -> None:
        if inside:
            visit(inside[-1], weights)

    with ExitStack() as stack:
        for block in network.blocks:
            stack.enter_context(tap(block.module, True, partial(enter, block)))
            stack.enter_context(tap(block.module, False, lambda _: inside.clear()))
        stack.enter_context(_Intercept(receive))
        yield


def require_attention(reading: Reading, samples: Samples, metric: str) -> None:
    network, shapes = reading.network, []
    with (
        watching_attention(network, lambda block, w: shapes.append((block, w.shape))),
        torch.no_grad(),
    ):
        network.call(next(reading.batches(samples[:1].cut(8))))
    whole = all(
        shape[0] == 1 and (network.text or shape[-1] == block.tokens) for block, shape in shapes
    )
    if not (shapes and whole and [block for block, _ in shapes] == network.blocks):
        raise InputError(
            f"the metric `{metric}` does not apply: this model's blocks do not each attend once "
            "over all tokens."
        )

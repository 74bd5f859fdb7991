"""A model with named layers, each of which can be watched as batch x tokens x width."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from layerscope.models.batches import Batch
from layerscope.models.devices import full_precision


@dataclass(frozen=True)
class Layer:
    name: str
    module: nn.Module
    path: str
    is_input: bool = False
    """Whether the layer is what goes into `module`, and not what comes out."""
    channels_last: bool = False
    prefix: int = 0
    """Leading tokens that `mean` leaves out: class, register and distillation, or position 0."""
    tokens: int = 0
    width: int = 0
    is_grid: bool = False

    def as_tokens(self, value: torch.Tensor) -> torch.Tensor:
        if value.ndim == 4:
            return value.flatten(1, 2) if self.channels_last else value.flatten(2).mT
        return value if value.ndim == 3 else value.reshape(len(value), 1, -1)


Visit = Callable[[Layer, torch.Tensor], None]


@dataclass(frozen=True)
class Network:
    model: Any
    body: Any
    layers: list[Layer]
    blocks: list[Layer]
    has_class_token: bool
    causal: bool
    text: bool

    @property
    def parameter(self) -> torch.Tensor:
        return next(self.body.parameters())

    @property
    def tokens_per_image(self) -> int:
        """The median layer's tokens, for sizing batches. A convnet's early layers are cheap."""
        return max(sorted(layer.tokens for layer in self.layers)[len(self.layers) // 2], 1)

    def call(self, batch: Batch, part: Any = None) -> Any:
        return run(self.body if part is None else part, batch)

    @contextmanager
    def watching(self, visit: Visit) -> Iterator[None]:
        """Call `visit` as each layer is computed, before anything can change it in place."""

        def see(layer: Layer, value: torch.Tensor) -> None:
            visit(layer, layer.as_tokens(value))

        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(tap(layer.module, layer.is_input, partial(see, layer)))
            yield

    def visit(self, batch: Batch, visit: Visit) -> None:
        with self.watching(visit), torch.no_grad(), full_precision(self.parameter.device):
            self.call(batch)


def run(module: Any, batch: Batch) -> Any:
    if not isinstance(batch.inputs, dict):
        return module(batch.inputs)
    caches = getattr(getattr(module, "config", None), "use_cache", False)
    return module(**(batch.inputs | {"use_cache": False} if caches else batch.inputs))


def first_tensor(value: Any) -> Any:
    """The hidden state in what a module takes or returns: a tensor, tuple or ModelOutput."""
    if isinstance(value, dict):
        value = list(value.values())
    values = value if isinstance(value, tuple | list) else [value]
    return next((item for item in values if isinstance(item, torch.Tensor)), None)


def tap(module: nn.Module, is_input: bool, receive: Callable[[Any], None]) -> Any:
    if is_input:
        return module.register_forward_pre_hook(
            lambda _, args, named: receive(first_tensor([*args, *named.values()])), with_kwargs=True
        )
    return module.register_forward_hook(lambda _, __, output: receive(first_tensor(output)))

"""Calling a model on a batch, and watching the values that pass through its modules."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from typing import Any

import torch
from torch import nn

from layerscope.data.user_code import signature_of
from layerscope.models.batches import Batch
from layerscope.models.products import fast_products


@dataclass(frozen=True)
class Tap:
    """One value in a forward pass."""

    module: nn.Module
    is_input: bool = False
    """Whether it is what goes into the module, and not what comes out."""
    call: int = 0
    """Which of the module's calls, if it runs several times in a pass."""


def run(module: Any, batch: Batch) -> Any:
    """A module that has no argument with the main input's name gets that input first. One that
    takes no mask gets none, and the check of its padding then shows whether that matters."""
    inputs, accepted = dict(batch.inputs), signature_of(module.forward).parameters
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in accepted.values())
    unknown = set() if takes_any else inputs.keys() - accepted.keys()
    for name in unknown & {mask.name for mask in batch.masks.values()}:
        del inputs[name]
    first = [inputs.pop(batch.main_name)] if batch.main_name in {"", *unknown} else []
    caches = getattr(getattr(module, "config", None), "use_cache", False)
    options = {"use_cache": False} if caches and (takes_any or "use_cache" in accepted) else {}
    # PyTorch's own encoder would otherwise hand its layers nested tensors.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with fast_products(module):
            return module(*first, **inputs, **options)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def first_tensor(value: Any) -> Any:
    """The hidden state in what a module takes or returns: its first tensor, at any depth."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return next((found for item in value if (found := first_tensor(item)) is not None), None)
    return value if isinstance(value, torch.Tensor) else None


def same_kind(sequence: Any, items: list[Any]) -> Any:
    """The items as a list, a tuple or a named tuple, whichever the sequence is."""
    return getattr(sequence, "_make", type(sequence))(items)


def hook(module: nn.Module, is_input: bool, receive: Callable[[Any], None]) -> Any:
    """Have `receive` called with the hidden state of each call, until the handle is removed."""
    if is_input:
        return module.register_forward_pre_hook(
            lambda _, args, named: receive(first_tensor([args, named])), with_kwargs=True
        )
    return module.register_forward_hook(lambda _, __, output: receive(first_tensor(output)))


@contextmanager
def replaced_forward(module: Any, forward: Callable[..., Any] | None) -> Iterator[None]:
    """Give a module another `forward` for a while. `None` stands for that of its class."""
    own = vars(module).pop("forward", None)  # as accelerate's hooks set one
    if forward:
        module.forward = forward
    try:
        yield
    finally:
        vars(module).pop("forward", None)
        if own:
            module.forward = own


@contextmanager
def with_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A context for modules whose parent calls their `forward` directly, which skips all hooks."""

    def forward(module: nn.Module, own: Any, /, *args: Any, **named: Any) -> Any:
        with replaced_forward(module, own):
            return module(*args, **named)

    with ExitStack() as stack:
        for module in modules:
            hooked = partial(forward, module, vars(module).get("forward"))
            stack.enter_context(replaced_forward(module, hooked))
        yield

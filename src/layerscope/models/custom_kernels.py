"""Refusing a custom kernel whose second derivative autograd would leave out without a word."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils._pytree import tree_leaves

from layerscope.errors import InputError
from layerscope.models.products import is_fast_product

type Gradients = Sequence[Tensor | None]


def no_second_derivative(part: str) -> InputError:
    return InputError(
        f"optimization: {part} has no second derivative that autograd can follow. Build it from "
        "PyTorch's own operations, and save only the inputs or outputs that `backward` uses."
    )


@contextmanager
def kernels_checked(loss: Tensor) -> Iterator[None]:
    """Inside, each custom kernel behind this loss is checked as its gradient is computed.

    Autograd must be able to trace that gradient to the one that the kernel was given, and to every
    float tensor that it kept from the forward pass. Otherwise it takes them for constants.
    """
    with ExitStack() as hooks:
        for node in filter(_is_custom, _behind([loss])):
            hooks.enter_context(node.register_hook(partial(_check, node.name(), _kept_by(node))))
        yield


def _is_custom(node: Node) -> bool:
    is_in_python = isinstance(node, BackwardCFunction)
    return not is_fast_product(node) if is_in_python else "CppNode" in node.name()


def _kept_by(node: Any) -> list[Node | None]:
    """A kernel in C++ does not show what it keeps."""
    kept = tree_leaves([getattr(node, "saved_tensors", ()), dict(getattr(node, "__dict__", {}))])
    tensors = (torch.tensor(x) if isinstance(x, np.ndarray) else x for x in kept)
    return [_node_of(x) for x in tensors if isinstance(x, Tensor) and x.is_floating_point()]


def _check(name: str, kept: list[Node | None], results: Gradients, given: Gradients) -> None:
    incoming = set(map(_node_of, _nonzero(given)))
    sources = incoming.union(kept)
    reached = [_behind([each], ends=sources) for each in _nonzero(results)]
    if reached and (sources.difference(*reached) or any(map(incoming.isdisjoint, reached))):
        raise no_second_derivative(f"the kernel {name.removesuffix('Backward')}")


def _nonzero(gradients: Gradients) -> list[Tensor]:
    return [each for each in gradients if each is not None and each.any()]


def _node_of(tensor: Tensor) -> Node | None:
    return get_gradient_edge(tensor).node if tensor.requires_grad else None


def _behind(tensors: Iterable[Tensor], ends: Collection[Node | None] = ()) -> set[Node]:
    """The nodes of autograd's graph that these tensors come from, back to those in `ends`."""
    found, pending = set(), list(map(_node_of, tensors))
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            if node not in ends:
                pending += [earlier for earlier, _ in node.next_functions]
    return found

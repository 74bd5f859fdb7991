"""Running a model without some of its blocks, and without computing again those before them."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import nn

from layerscope.models.calling import Tap, first_tensor, replaced_forward, same_kind
from layerscope.models.network import Layer
from layerscope.models.split_streams import is_pair


class Passed(NamedTuple):
    """What went into a module, and all that it returned."""

    given: torch.Tensor
    output: Any


class Reply(NamedTuple):
    """What a module returns without computing: this output, with this hidden state in it."""

    output: Any
    hidden: torch.Tensor | None
    """`None` stands for the module's input."""


@contextmanager
def recording(blocks: Sequence[Layer]) -> Iterator[dict[Tap, Passed]]:
    """For one pass: what passes through each part of these blocks."""
    parts = {tap for block in blocks for tap in block.parts}
    passed: dict[Tap, Passed] = {}
    given: dict[nn.Module, torch.Tensor] = {}
    calls = Counter[nn.Module]()

    def before(module: nn.Module, args: Any, named: Any) -> None:
        given[module] = first_tensor([args, named]).clone()  # a block may change it in place

    def after(module: nn.Module, _: Any, output: Any) -> None:
        if (tap := Tap(module, False, calls[module])) in parts:
            passed[tap] = Passed(given[module], _with(output, first_tensor(output)))
        calls[module] += 1

    with ExitStack() as stack:
        for module in {tap.module for tap in parts}:
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(after))
        yield passed


def can_skip(passed: dict[Tap, Passed], block: Layer) -> bool:
    """A branch can return zeros, and a block of one module can return its input if it fits."""
    given, output = passed[block.parts[0]]
    return block.is_branch or (len(block.parts) == 1 and first_tensor(output).shape == given.shape)


@contextmanager
def skipping(
    passed: dict[Tap, Passed], before: Sequence[Layer], skipped: Sequence[Layer]
) -> Iterator[None]:
    """For one pass: the blocks `before` repeat what they gave, and those `skipped` do nothing."""
    known: dict[nn.Module, dict[int, Reply]] = defaultdict(dict)
    for block in (*before, *skipped):
        for tap in block.parts:
            output = passed[tap].output
            hidden = first_tensor(output)
            if block in skipped:
                hidden = hidden * 0 if block.is_branch else None
            known[tap.module][tap.call] = Reply(output, hidden)
    with ExitStack() as stack:
        for module, replies in known.items():
            stack.enter_context(replaced_forward(module, _replying(module.forward, replies)))
        yield


def _replying(forward: Callable[..., Any], replies: dict[int, Reply]) -> Callable[..., Any]:
    """A shared block still computes the passes whose output is not known."""
    calls = count()

    def reply(*args: Any, **named: Any) -> Any:
        if (known := replies.get(next(calls))) is None:
            return forward(*args, **named)
        hidden = first_tensor([args, named]) if known.hidden is None else known.hidden
        return _with(known.output, hidden)

    return reply


def _with(output: Any, hidden: torch.Tensor) -> Any:
    """A block's output with a copy of this hidden state, safe from later changes in place."""
    if isinstance(output, dict):
        copied = copy.copy(output)
        copied[next(key for key in output if torch.is_tensor(output[key]))] = hidden.clone()
        return copied
    if isinstance(output, tuple | list):
        rest = [output[1].clone(), *output[2:]] if is_pair(output) else output[1:]
        return same_kind(output, [_with(output[0], hidden), *rest])
    return hidden.clone()

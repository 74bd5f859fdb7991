"""Running a model without some of its blocks, and without computing again those before them."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import nn

from layerscope.models.calling import Tap, first_tensor, replaced_forward
from layerscope.models.network import Layer


class Passed(NamedTuple):
    """What went into a module, and all that it returned."""

    given: torch.Tensor
    output: Any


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
def skipping(passed: dict[Tap, Passed], before: Sequence[Layer], block: Layer) -> Iterator[None]:
    """For one pass: the blocks `before` repeat what they gave, and this one does nothing."""
    outputs = {tap: passed[tap].output for each in before for tap in each.parts}
    for tap in block.parts:
        given, output = passed[tap]
        outputs[tap] = _with(output, first_tensor(output) * 0 if block.is_branch else given)
    by_module: dict[nn.Module, dict[int, Any]] = defaultdict(dict)
    for tap, output in outputs.items():
        by_module[tap.module][tap.call] = output
    with ExitStack() as stack:
        for module, known in by_module.items():
            stack.enter_context(replaced_forward(module, _answering(module.forward, known)))
        yield


def _answering(forward: Callable[..., Any], known: dict[int, Any]) -> Callable[..., Any]:
    """A shared block still computes the passes whose output is not known."""
    calls = count()

    def answer(*args: Any, **named: Any) -> Any:
        output = known.get(next(calls))
        return forward(*args, **named) if output is None else _with(output, first_tensor(output))

    return answer


def _with(output: Any, hidden: torch.Tensor) -> Any:
    """A block's output with a copy of this hidden state, safe from later changes in place."""
    if isinstance(output, dict):
        copied = copy.copy(output)
        copied[next(key for key in output if torch.is_tensor(output[key]))] = hidden.clone()
        return copied
    if isinstance(output, tuple | list):
        rebuilt = getattr(output, "_make", type(output))  # a named tuple is made from a list
        return rebuilt([_with(output[0], hidden), *output[1:]])
    return hidden.clone()

"""Blocks that return `(hidden, residual)`, and leave adding the two to the next block.

Mamba and flash-attn do so. The layer is their sum. While such a model is read, each block returns
that sum as its hidden state, with nothing left in the residual, which changes no later value.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn

from layerscope.models.batches import Batch
from layerscope.models.calling import first_tensor, run, same_kind
from layerscope.models.devices import input_like


def is_pair(output: Any) -> bool:
    """Whether it begins with two float tensors of one shape."""
    two = output[:2] if isinstance(output, tuple | list) else ()
    shapes = [x.shape for x in two if torch.is_tensor(x) and x.is_floating_point()]
    return len(shapes) == 2 and shapes[0] == shapes[1]


@contextmanager
def joined(blocks: Collection[nn.Module]) -> Iterator[None]:
    """A context in which these blocks return the sum. Every other hook sees it."""

    def join(_: nn.Module, __: Any, output: Any) -> Any:
        if not is_pair(output):
            return None
        hidden, residual, *rest = output
        rounded = (total := hidden + residual).to(hidden.dtype)  # a residual may be more precise
        return same_kind(output, [rounded, (total - rounded).to(residual.dtype), *rest])

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(join, prepend=True))
        yield


def only_the_sum_counts(body: nn.Module, blocks: Collection[nn.Module], batch: Batch) -> bool:
    """Whether joining these blocks' pairs leaves each pair's sum, and the output, as it was."""

    def results(joining: Collection[nn.Module]) -> list[torch.Tensor]:
        found = []

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            if is_pair(output):
                found.append(output[0].float() + output[1])

        with joined(joining), ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(keep))
            output = first_tensor(run(body, batch.take(range(batch.size))))
        return found if output is None else [*found, output.float()]

    rounding = max(1e-4, 4 * torch.finfo(input_like(body).dtype).eps)
    as_written = results(())
    with suppress(Exception):  # a second tensor of another kind may not be allowed to be zero
        pairs = zip(as_written, results(blocks), strict=True)
        return all((plain - other).norm() <= rounding * plain.norm() for plain, other in pairs)
    return False

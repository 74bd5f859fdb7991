"""What is lost when a block is skipped, and how much that block changes its input (TGO-II, 7.5).

A skipped block passes on its input. `loss_change` and `accuracy_change` are paired with the whole
model's, sample by sample. `input_similarity` is the linear CKA between the mean token going into
the block and coming out.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from layerscope.measuring import Row, attempt, row
from layerscope.metrics import cka
from layerscope.models.network import Layer, first_tensor
from layerscope.models.objective import objective
from layerscope.models.pooling import pool
from layerscope.models.subject import LONGEST_TEXT, Subject
from layerscope.models.tally import Tally
from layerscope.numerics.intervals import Estimate


@torch.no_grad()
def observe(subject: Subject, samples: int) -> Iterator[Row]:
    blocks, chosen = subject.network.blocks, subject.samples[:samples].cut(LONGEST_TEXT)
    goal, tally, pooled = objective(subject), Tally(), defaultdict(list)
    passed: dict[str, tuple[torch.Tensor, Any]] = {}

    def record(block: Layer, _: Any, args: Any, named: Any, output: Any) -> None:
        passed[block.name] = (
            first_tensor([*args, *named.values()]).clone(),
            _with(output, first_tensor(output)),
        )

    for batch in subject.reading.batches(chosen):
        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(
                    block.module.register_forward_hook(partial(record, block), with_kwargs=True)
                )
            loss, accuracy = goal.score(batch, chosen)
        tally.add("", "loss", loss)
        tally.add("", "accuracy", accuracy)
        for depth, block in enumerate(blocks):
            given, output = passed[block.name]
            if given.shape != first_tensor(output).shape:
                continue
            pooled[block.name].append(
                [
                    pool("mean", block, block.as_tokens(x), batch).cpu()
                    for x in (given, first_tensor(output))
                ]
            )
            with ExitStack() as stack:
                for below in blocks[:depth]:  # these would compute what they already have
                    stack.enter_context(_returning(below.module, passed[below.name][1]))
                stack.enter_context(_returning(block.module, _with(output, given)))
                without = goal.score(batch, chosen)
            tally.add(block.name, "loss_change", without[0] - loss, 0.0)
            tally.add(block.name, "accuracy_change", without[1] - accuracy, 0.0)
    measured = list(tally.rows(goal.note))
    yield from (each for each in measured if not each["layer"])
    for block in blocks:
        if block.name in pooled:
            sides = [torch.cat(side).numpy() for side in zip(*pooled[block.name], strict=True)]
            yield from (each for each in measured if each["layer"] == block.name)
            yield row("input_similarity", attempt(cka.estimate, *sides, True), layer=block.name)
        else:
            yield row(
                "loss_change",
                Estimate(math.nan, note="the block changes its input's shape"),
                layer=block.name,
            )


def _with(output: Any, hidden: torch.Tensor) -> Any:
    """A block's output with a copy of this hidden state, safe from later changes in place."""
    return (hidden.clone(), *output[1:]) if isinstance(output, tuple) else hidden.clone()


@contextmanager
def _returning(module: Any, output: Any) -> Iterator[None]:
    module.forward = lambda *_, **__: _with(output, first_tensor(output))
    try:
        yield
    finally:
        del module.forward

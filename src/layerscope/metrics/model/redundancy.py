"""Which blocks could the model do without? `loss_change` is the rise in loss when one block is
skipped, so a block near 0 is redundant. The table's note says which loss was used.

A skipped block passes on its input. `loss_change` and `accuracy_change` are differences from the
whole model, sample by sample. `input_similarity` is the linear CKA between the mean token that goes
into a block and the one that comes out. The values are undefined for a block that changes its
input's shape. The metric follows section 7.5 of TGO-II.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt

from layerscope.metrics import cka
from layerscope.metrics.interface.declaration import AtLastCheckpoint, Figure, Metric, by_layer
from layerscope.metrics.interface.sample_means import SampleMeans
from layerscope.metrics.interface.view import Row, attempt, row
from layerscope.models.measured_model import LONGEST_TEXT, MeasuredModel
from layerscope.models.network import Layer, first_tensor
from layerscope.models.objective import objective
from layerscope.models.pooling import pool
from layerscope.numerics.intervals import Estimate


class Settings(AtLastCheckpoint):
    samples: PositiveInt = 256
    """On how many of the run's samples the loss is computed."""


METRIC = Metric(
    __name__,
    "model",
    (
        by_layer(
            "redundancy_by_layer",
            loss_change="Rise in loss when skipped",
            accuracy_change="Change in accuracy when skipped",
        ),
        Figure(
            "redundancy_by_similarity",
            "scatter.redundancy",
            "The cost of skipping a block, against the CKA of its output with its input.",
        ),
    ),
    Settings,
    needs=("model", "samples"),
    checks=("loss",),
)


@torch.no_grad()
def measure(measured: MeasuredModel, samples: int) -> Iterator[Row]:
    blocks, chosen = measured.network.blocks, measured.samples[:samples].cut(LONGEST_TEXT)
    goal, means, pooled = objective(measured), SampleMeans(), defaultdict(list)
    passed: dict[str, tuple[torch.Tensor, Any]] = {}

    def record(block: Layer, _: Any, args: Any, named: Any, output: Any) -> None:
        passed[block.name] = (
            first_tensor([*args, *named.values()]).clone(),
            _with(output, first_tensor(output)),
        )

    for batch in measured.reading.batches(chosen, goal.most_tokens):
        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(
                    block.module.register_forward_hook(partial(record, block), with_kwargs=True)
                )
            loss, accuracy = goal.score(batch, chosen)
        means.add("", "loss", loss)
        means.add("", "accuracy", accuracy)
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
            means.add(block.name, "loss_change", without[0] - loss, 0.0)
            means.add(block.name, "accuracy_change", without[1] - accuracy, 0.0)
    rows = list(means.rows(goal.note))
    yield from (each for each in rows if not each["layer"])
    for block in blocks:
        if block.name in pooled:
            sides = [torch.cat(side).numpy() for side in zip(*pooled[block.name], strict=True)]
            yield from (each for each in rows if each["layer"] == block.name)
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
    own = vars(module).get("forward")  # as accelerate's hooks set one
    module.forward = lambda *_, **__: _with(output, first_tensor(output))
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own

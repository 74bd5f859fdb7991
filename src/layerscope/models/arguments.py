"""Fitting a dict of the user's tensors to the arguments of their model."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations

import torch

from layerscope.data.user_code import signature_of
from layerscope.models.anatomy import is_users_own, unwrapped
from layerscope.models.batches import Batch, placed
from layerscope.models.calling import run
from layerscope.models.devices import input_like
from layerscope.models.padding import Inputs


def in_order_of_arguments(inputs: Inputs, model: torch.nn.Module) -> Inputs:
    """In the order in which `forward` takes them, since the first is taken to hold the samples."""
    if len(inputs) == 1:
        return inputs
    places = {name: i for i, name in enumerate(signature_of(unwrapped(model).forward).parameters)}
    return dict(sorted(inputs.items(), key=lambda item: places.get(item[0], -1)))


@torch.no_grad()
def shared_squares(inputs: Inputs, model: torch.nn.Module) -> set[str]:
    """The tensors that all samples share, although they have as many rows as there are samples.

    A causal mask or a graph's adjacency matrix can be such a one. The model shows it, by running
    on another number of samples only if the tensor stays whole.
    """
    batch = Batch.of(inputs)
    squares = {name for name, x in inputs.items() if x.shape == (batch.size, batch.size)}
    squares -= {batch.main_name}
    if batch.size == 1 or not squares or not is_users_own(unwrapped(model)):
        return set()
    fewer = batch.take([0] * (3 if batch.size == 2 else 2))

    def runs(whole: Iterable[str]) -> bool:
        tried = fewer.inputs | {name: inputs[name] for name in whole}
        with suppress(Exception):
            run(unwrapped(model), Batch(placed(tried, input_like(model)), fewer.index))
            return True
        return False

    choices = (set(names) for n in range(len(squares) + 1) for names in combinations(squares, n))
    return next(filter(runs, choices), set())

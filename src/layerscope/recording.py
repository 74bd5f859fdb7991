"""Taking activations from your own model, in your own program."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from operator import length_hint
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerscope.errors import InputError
from layerscope.models import user_batches
from layerscope.models.anatomy import unwrapped
from layerscope.models.batches import Batch
from layerscope.models.collecting import collect
from layerscope.models.inspection import inspect
from layerscope.models.pooling import choose_poolings, require_tokens_to_average
from layerscope.models.probe_draw import draw
from layerscope.models.weights import weights_hash
from layerscope.recorded_series import RecordedSeries, weight_sketch
from layerscope.rows import Layers
from layerscope.series import Checkpoint
from layerscope.store import Activations, write_snapshot

Names = Sequence[str | int] | str | int | None


def capture(
    model: torch.nn.Module,
    batches: Iterable[Any],
    pooling: str | None = None,
    layers: Names = None,
) -> Layers:
    """Each layer's activations as `{name: N x D}`, ready for `cka_matrix` and the rest.

    A batch is a tensor, an `(inputs, labels)` pair, or a dict of the model's arguments. `pooling`
    is `cls`, `mean` or `last`; by default `cls` if the model has a class token, and else `mean`.
    Rows come in the order of the batches, or of the dataset if a DataLoader shuffles it. The
    result's `sample_ids` and `labels` follow the rows.
    """
    indices, unsorted = _index_batches(batches)
    seen: list[user_batches.UserBatch] = []

    def placed() -> Iterator[Batch]:
        start = 0
        for batch in user_batches.read(batches, indices):
            seen.append(replace(batch, inputs={}))
            yield batch.placed(model, np.arange(start, start := start + len(batch.hashes)))

    with _undisturbed(model):
        stream = placed()
        first = next(stream, None)
        if first is None:
            raise InputError("there are no batches.")
        network = inspect(model, first, _names(layers))
        chosen = choose_poolings(network, False, _names(pooling))[:1]
        room = first.size * length_hint(indices or batches, 1)
        found = collect(network, _checked(network, chosen, chain([first], stream)), chosen, room)
    pooled, identity = found.pooled[chosen[0]], user_batches.identity_of(seen)
    if unsorted and indices and identity.ids:
        order = sorted(range(identity.count), key=list(chain(*indices)).__getitem__)
        identity = identity.take(order)
        for name in pooled:
            pooled[name] = pooled[name][order]
    return Layers.of(pooled, identity)


def _index_batches(batches: Any) -> tuple[list[list[Any]] | None, bool]:
    """The dataset indices of a DataLoader's batches, and whether its rows must be sorted.

    An order that varies from pass to pass is replaced by that of the dataset.
    """
    if not user_batches.has_indices(batches):
        return None, False
    first, second = (user_batches.index_batches(batches, seed) for seed in (0, 1))
    sampler = getattr(batches.batch_sampler, "sampler", batches.batch_sampler)
    by_epoch = hasattr(sampler, "set_epoch") and getattr(sampler, "shuffle", True)
    shuffles = by_epoch or first != second
    if shuffles and batches.batch_size:
        return user_batches.in_batches(sorted(chain(*first)), batches), False
    return first, shuffles


class Recorder:
    """Writes Layerscope's HDF5 files from inside a training loop. `activations:` reads them.

    It keeps its own copy of a seeded draw of `samples` from all the batches, so every record sees
    the same ones, after a restart too. Records of an earlier training are moved to a subfolder.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        batches: Iterable[Any],
        folder: str | Path,
        pooling: Names = None,
        layers: Names = None,
        token_moments: bool = True,
        samples: int = 1000,
    ) -> None:
        if samples < 1:
            raise InputError(f"`samples` must be at least 1, not {samples}.")
        self.model = model
        self.folder = Path(folder)
        self.layers = _names(layers)
        self.token_moments = token_moments
        self.pooling = _names(pooling)
        self._series = RecordedSeries(self.folder)
        with _undisturbed(model):
            self._draw = draw(batches, samples)

    def record(self, *, epoch: int | None = None, step: int | None = None) -> Path:
        """Write the model's present activations, and return the file's path."""
        number, unit = (epoch, "epoch") if step is None else (step, "step")
        if number is None or None not in (epoch, step) or number < 0 or number % 1:
            raise InputError("give either `epoch` or `step`, as a whole number from 0 up.")
        now, identity = Checkpoint(int(number), unit), self._draw.identity
        with _undisturbed(self.model):
            network = inspect(self.model, next(self._batches()), self.layers)
            poolings = choose_poolings(network, False, self.pooling)
            stream = _checked(network, poolings, self._batches())
            found = collect(network, stream, poolings, identity.count, self.token_moments, now.name)
        weights = weights_hash(unwrapped(self.model).state_dict())
        provenance: dict[str, Any] = {
            "seed": 0,
            "checkpoint": now.number,
            "unit": now.unit,
            "model": type(network.model).__name__,
            "weights_sha256": weights,
            "weight_sketch": weight_sketch(dict(network.model.named_parameters())),
            "layers": {layer.name: layer.path for layer in network.layers},
            "poolings": poolings,
        }
        self._series.make_room(now, identity, provenance)
        path = self.folder / f"{now.name}.h5"
        activations = Activations(found.pooled, identity, identity.labels, found.moments)
        write_snapshot(path, activations, weights, provenance)
        return path

    def _batches(self) -> Iterator[Batch]:
        """Copies, since a model may change its input in place."""
        for batch, rows in self._draw.batches:
            yield replace(batch, inputs=deepcopy(batch.inputs)).placed(self.model, rows)


def _names(given: Names) -> list[str] | None:
    return None if given is None else [str(name) for name in np.atleast_1d(given)]


def _checked(network: Any, poolings: list[str], batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        if batch.mask is not None:
            require_tokens_to_average(network, poolings, int(batch.mask.sum(1).min()))
        yield batch


@contextmanager
def _undisturbed(model: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each module's mode and every random generator is as it was."""
    modes = {module: module.training for module in model.modules()}
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    # A graph that is already compiled would run without our hooks.
    eager = (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else nullcontext()
    )
    try:
        with torch.random.fork_rng(devices=list(gpus)), user_batches.seeded(None), eager:
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training

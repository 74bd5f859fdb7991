"""Taking activations from your own model, in your own program."""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from operator import length_hint
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerscope.data.arrays import as_texts
from layerscope.errors import InputError
from layerscope.models.anatomy import unwrapped
from layerscope.models.batches import Batch
from layerscope.models.collecting import collect
from layerscope.models.inspection import inspect
from layerscope.models.pooling import choose_poolings, require_tokens_to_average
from layerscope.models.weights import weights_hash
from layerscope.series import Checkpoint
from layerscope.store import Activations, write_snapshot

LABEL_KEYS = ("label", "labels")
Names = Sequence[str | int] | str | int | None


def capture(
    model: torch.nn.Module,
    batches: Iterable[Any],
    pooling: str | None = None,
    layers: Names = None,
) -> dict[str, np.ndarray]:
    """Each layer's activations as `{name: N x D}`, ready for `cka_matrix` and the rest.

    A batch is a tensor, an `(inputs, labels)` pair, or a dict of the model's arguments. `pooling`
    is `cls`, `mean` or `last`; by default `cls` if the model has a class token, and else `mean`.
    """
    with _undisturbed(model):
        batches = _several(batches)
        stream = _placed(model, batches)
        first = next(stream, None)
        if first is None:
            raise InputError("there are no batches.")
        network = inspect(model, first, _names(layers))
        chosen = choose_poolings(network, False, _names(pooling))[:1]
        room = first.size * length_hint(batches, 1)
        return collect(
            network, _checked(network, chosen, chain([first], stream)), chosen, room
        ).pooled[chosen[0]]


class Recorder:
    """Writes Layerscope's HDF5 files from inside a training loop. `activations:` reads them.

    Batches are read until they hold `samples`, and kept, so every record sees the same ones.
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
        self.model = model
        self.folder = Path(folder)
        self.layers = _names(layers)
        self.token_moments = token_moments
        self.pooling = _names(pooling)
        self._batches, count = [], 0
        with _undisturbed(model):
            for batch in _several(batches):
                self._batches.append(batch)
                count += Batch(_split(batch)[0], np.arange(0)).size
                if count >= samples:
                    break
        if not self._batches:
            raise InputError("there are no batches.")
        labels = [_split(batch)[1] for batch in self._batches]
        per_sample = all(
            each is not None and np.ndim(each.cpu() if torch.is_tensor(each) else each) == 1
            for each in labels
        )
        self._labels = [text for each in labels for text in as_texts(each)] if per_sample else None

    def record(self, *, epoch: int | None = None, step: int | None = None) -> Path:
        """Write the model's present activations, and return the file's path."""
        number, unit = (epoch, "epoch") if step is None else (step, "step")
        if number is None or None not in (epoch, step) or number < 0 or number % 1:
            raise InputError("give either `epoch` or `step`, as a whole number from 0 up.")
        now = Checkpoint(int(number), unit)
        with _undisturbed(self.model):
            count = sum(batch.size for batch in _placed(self.model, self._batches))
            network = inspect(self.model, next(_placed(self.model, self._batches)), self.layers)
            poolings = choose_poolings(network, False, self.pooling)
            stream = _checked(network, poolings, _placed(self.model, self._batches))
            found = collect(network, stream, poolings, count, self.token_moments, now.name)
        weights = weights_hash(unwrapped(self.model).state_dict())
        path = self.folder / f"{now.name}.h5"
        provenance: dict[str, Any] = {
            "seed": 0,
            "checkpoint": now.number,
            "unit": now.unit,
            "model": type(network.model).__name__,
            "weights_sha256": weights,
        }
        provenance["layers"] = {layer.name: layer.path for layer in network.layers}
        write_snapshot(
            path,
            Activations(found.pooled, [str(i) for i in range(count)], self._labels, found.moments),
            weights,
            provenance,
        )
        return path


def _several(batches: Iterable[Any]) -> Iterable[Any]:
    return [batches] if isinstance(batches, torch.Tensor | Mapping) else batches


def _names(given: Names) -> list[str] | None:
    return None if given is None else [str(name) for name in np.atleast_1d(given)]


def _may_be_mask(item: Any, ids: Any) -> bool:
    if not (torch.is_tensor(item) and torch.is_tensor(ids)) or ids.is_floating_point():
        return False
    return ids.ndim == 2 and item.shape == ids.shape and bool(((item == 0) | (item == 1)).all())


def _split(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, tuple | list):
        if any(_may_be_mask(item, batch[0]) for item in batch[1:]):
            raise InputError(
                "a batch seems to hold an attention mask, but only its first item reaches the "
                "model. Give a dict with `input_ids`, `attention_mask` and, if you like, `labels`."
            )
        return _split(batch[0])[0], batch[1] if len(batch) > 1 else None
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
        return {
            k: v for k, v in batch.items() if k not in LABEL_KEYS and torch.is_tensor(v)
        }, labels
    return torch.as_tensor(batch), None


def _placed(model: torch.nn.Module, batches: Iterable[Any]) -> Iterator[Batch]:
    like, start = next(model.parameters()), 0

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)

    for given in batches:
        inputs = _split(given)[0]
        if isinstance(inputs, dict):
            if not inputs:
                raise InputError(
                    "a batch holds no tensors. With a tokenizer, pass return_tensors='pt'."
                )
            inputs = {name: moved(value) for name, value in inputs.items()}
        elif getattr(unwrapped(model), "main_input_name", None) == "input_ids":
            inputs = {"input_ids": moved(inputs)}
        else:
            inputs = moved(inputs)
        size = Batch(inputs, np.arange(0)).size
        yield Batch(inputs, np.arange(start, start + size))
        start += size


def _checked(network: Any, poolings: list[str], batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        if batch.mask is not None:
            require_tokens_to_average(network, poolings, int(batch.mask.sum(1).min()))
        yield batch


@contextmanager
def _undisturbed(model: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each module's mode and every random generator is as it was."""
    modes = {module: module.training for module in model.modules()}
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    # A graph that is already compiled would run without our hooks.
    eager = (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else nullcontext()
    )
    try:
        with torch.random.fork_rng(devices=list(gpus)), eager:
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002

"""Running the user's own model for `measure` and the Recorder, and leaving it as it was."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from layerscope.data.arrays import as_texts
from layerscope.data.samples import Samples
from layerscope.data.tokenising import Reader
from layerscope.errors import InputError
from layerscope.layers import pooling_named
from layerscope.metrics.interface.running import Keys, Measurement
from layerscope.metrics.interface.view import Row
from layerscope.models import loaders
from layerscope.models.anatomy import context_length, is_users_own, unwrapped
from layerscope.models.heads import SPARE_SAMPLES, series_classes
from layerscope.models.loading import Loaded, configured_classes
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.network import Network
from layerscope.models.pooling import Pooling, choose_poolings
from layerscope.models.reading import Reading
from layerscope.models.sample_draw import Draw, draw
from layerscope.settings.base import TOKEN_SAMPLES, checked
from layerscope.settings.sections import Data
from layerscope.storage.activations import Activations

type Names = Sequence[str | int] | str | int | None
type Poolings = Sequence[Pooling | int] | Pooling | int | None


def rows(
    measurement: Measurement,
    models: Mapping[Any, Any],
    chosen: Mapping[Any, Keys],
    batches: Any = None,
    data: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    pooling: Poolings = None,
    classes: Iterable[Any] | None = None,
    layers: Names = None,
    samples: int = 1000,
    token_samples: int = TOKEN_SAMPLES,
) -> list[Row]:
    """`models` is the whole series, and `chosen` has the keys of those to measure."""
    metric, first = measurement.metric, unwrapped(next(iter(models.values())))
    takes_batches = data is None and not {"task", "concepts"} & {*metric.needs}
    if not (isinstance(data, Mapping) if batches is None else takes_batches):
        raise InputError(
            "a model needs either `batches` of its inputs, or a task or concepts as `data`, such "
            "as data={'task': 'modular'}. `behaviour`, `controls` and `order` need the latter."
        )
    reader_for = partial(_reader, tokenizer)
    prompts = None if data is None else reader_for(first).prompts(_prompt_data(data, metric.needs))
    with undisturbed(*models.values()):
        if metric.kind != "model":
            drawn = prompts or draw(batches, samples, first)
            moments = metric.kind == "tokens" or metric.also_tokens
            options = drawn, pooling, layers, moments, "the model", token_samples
            series = [(keys, activations(models[n], *options)[0]) for n, keys in chosen.items()]
            return list(measurement.of_series(series))
        if pooling is not None:
            raise InputError(f"`{metric.name}` measures all tokens, and takes no `pooling`.")
        count = measurement.settings.get("samples", 0)
        spare = SPARE_SAMPLES if "loss" in metric.checks else 0
        every = prompts or draw(batches, count + spare, first).samples
        if not isinstance(classes, Iterable | None):
            raise InputError("`classes` must list the label of each output, as [0, 1, 2] does.")
        stated = None if classes is None else as_texts(classes)

        def at(number: Any, **more: Any) -> MeasuredModel:
            load, own = partial(_as_loaded, models[number], stated), prompts or every[:count]
            return MeasuredModel(load, own, reader_for, number, layers=as_names(layers), **more)

        numbers, found = list(chosen), list[Row]()
        is_series = "loss" in metric.checks and len(numbers) > 1
        earlier = list(models)[: list(models).index(numbers[0])]
        previous = at(earlier[-1]) if earlier else None
        with torch.inference_mode(False), torch.enable_grad():
            known = series_classes(at(numbers[0]), at(numbers[-1])) if is_series else None
            for number in numbers:
                previous = at(number, previous=previous, spare=lambda: every[count:], classes=known)
                if not found:
                    warn_of_notices(previous.network)
                found += measurement.of_model(chosen[number], previous)
        return found


def activations(
    model: Any,
    drawn: Draw | Samples,
    pooling: Poolings,
    layers: Names,
    moments: bool,
    where: str = "the model",
    token_samples: int = TOKEN_SAMPLES,
) -> tuple[Activations, Network]:
    samples = drawn if isinstance(drawn, Samples) else drawn.samples
    reading = Reading.of(unwrapped(model), samples, as_names(layers))
    warn_of_notices(reading.network)
    poolings = choose_poolings(reading.network, bool(samples.marks), as_poolings(pooling))
    found = reading.activations(samples, poolings, moments, where, token_samples=token_samples)
    if isinstance(drawn, Draw):
        found = replace(found.take(drawn.order), identity=drawn.identity)
    return found, reading.network


def as_names(given: Names) -> list[str] | None:
    return None if given is None else [str(name) for name in np.atleast_1d(given)]


def as_poolings(given: Poolings) -> list[Pooling] | None:
    listed = given if isinstance(given, list | tuple) else [given]
    return None if given is None else [x if callable(x) else pooling_named(x) for x in listed]


def warn_of_notices(network: Network) -> None:
    for notice in network.notices:
        warnings.warn(notice, stacklevel=3)


@contextmanager
def undisturbed(*models: torch.nn.Module) -> Iterator[None]:
    """Evaluation mode. Modes, small buffers, `requires_grad` and random states are restored."""
    if wrong := [type(each).__name__ for each in models if not isinstance(each, torch.nn.Module)]:
        raise InputError(f"the model must be a torch.nn.Module, not {wrong[0]}. Load it first.")
    modes = {module: module.training for model in models for module in model.modules()}
    trained = {each: each.requires_grad for model in models for each in model.parameters()}
    small = (x for model in models for x in model.buffers() if x.numel() < 2**20 and not x.is_meta)
    buffers = [(buffer, buffer.clone()) for buffer in small]
    gpus = {parameter.device for parameter in trained if parameter.is_cuda}
    # A graph that is already compiled would run without our hooks.
    compiled = "torch._dynamo" in sys.modules
    eager = torch.compiler.set_stance("force_eager") if compiled else nullcontext()
    try:
        with torch.random.fork_rng(devices=list(gpus)), loaders.seeded(None), eager:
            for model in models:
                model.eval()
            yield
    finally:
        for module, training in modes.items():
            if module.training != training:
                module.train(training)  # it may do more than set the flag, as LoRA's does
        for buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)
        for parameter, requires_grad in trained.items():
            parameter.requires_grad_(requires_grad)


def _as_loaded(model: Any, classes: list[str] | None) -> Loaded:
    """A head is taken to be trained if its classes are known, if it is a language model's, or if
    the model is the user's own."""
    model = unwrapped(model)
    known = classes or configured_classes(model)
    predicts_tokens = getattr(model, "get_output_embeddings", lambda: None)() is not None
    return Loaded(
        model, bool(known) or predicts_tokens or is_users_own(model), known, bool(classes)
    )


def _prompt_data(given: Mapping[str, Any], needs: Sequence[str]) -> Data:
    data = checked(Data, given, "data")
    if data.source not in ("task", "concepts") or {"task", "concepts", "samples"} & {*needs} - {
        data.source
    }:
        raise InputError(f"`data` with `{data.source}` does not apply to this metric.")
    return data


def _reader(tokenizer: Any, model: Any) -> Reader:
    if tokenizer is None:
        raise InputError("a task or concepts need the model's `tokenizer`.")
    return Reader(tokenizer, context_length(model, tokenizer))

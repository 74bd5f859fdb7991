"""A model's loss on its samples. It never comes from an untrained head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.models.batches import Batch
from layerscope.models.collecting import collect
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.network import Layer, Network, first_tensor
from layerscope.models.pooling import pool

MOST_LOGITS = 2**28
SPARE_SAMPLES = 1000
"""The most samples that a new head is fitted on."""
Scores = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Objective:
    score: Callable[[Batch, Samples], Scores]
    """Each sample's loss and accuracy, for a batch of these samples."""
    note: str
    most_tokens: int | None = None
    """Per batch, so that the logits of a large vocabulary fit in memory."""


def objective(measured: MeasuredModel) -> Objective:
    network = measured.network
    if (
        network.causal
        and measured.loaded.has_head
        and network.model.get_output_embeddings() is not None
    ):
        most = max(MOST_LOGITS // len(network.model.get_output_embeddings().weight), 1)
        return Objective(lambda batch, _: next_token(network, batch), "next-token loss", most)
    labels = set(measured.samples.labels or ())
    classes = list(measured.loaded.classes)
    if measured.loaded.classes_are_stated and not (
        measured.loaded.has_head and labels <= set(classes)
    ):
        raise InputError(
            "`classes` needs a model with a head, and must name every label of the data."
        )
    if measured.loaded.has_head and labels and labels <= set(classes):
        logits: Callable[[Batch], torch.Tensor] = partial(own_logits, network)
        note = "loss of the model's own head"
    else:
        logits, classes, note = fitted_head(measured)
    number = {name: i for i, name in enumerate(classes)}

    def score(batch: Batch, samples: Samples) -> Scores:
        assert samples.labels is not None
        output = logits(batch).float()
        if output.shape[1] != len(classes):
            raise InputError(
                f"the head has {output.shape[1]} outputs, but `classes` names {len(classes)}."
            )
        targets = torch.tensor(
            [number[samples.labels[i]] for i in batch.index], device=output.device
        )
        return F.cross_entropy(output, targets, reduction="none"), (
            output.argmax(1) == targets
        ).float()

    return Objective(score, note)


def own_logits(network: Network, batch: Batch) -> torch.Tensor:
    if network.causal and isinstance(batch.inputs, dict) and batch.mask is not None:
        # A decoder's classifier finds the last real token by the padding id, not by the mask.
        config, ids = network.model.config, batch.inputs["input_ids"]
        last = ids.gather(1, batch.mask.sum(1, keepdim=True) - 1).flatten().tolist()
        padding = min(set(range(batch.size + 1)) - set(last))
        batch = replace(batch, inputs=batch.inputs | {"input_ids": ids.where(batch.mask, padding)})
        own, config.pad_token_id = config.pad_token_id, padding
        try:
            return first_tensor(network.call(batch, network.model))
        finally:
            config.pad_token_id = own
    return first_tensor(network.call(batch, network.model))


def fitted_head(measured: MeasuredModel) -> tuple[Callable[[Batch], torch.Tensor], list[str], str]:
    """Logistic regression on the last layer, fitted to samples that are not measured."""
    from sklearn.linear_model import LogisticRegression

    spare, last = measured.spare(), measured.network.layers[-1]
    if len(labels := set(measured.samples.labels or ())) < 2:
        raise InputError("this model has no loss to measure: the data has fewer than two labels.")
    if labels - set(spare.labels or ()):
        raise InputError(
            "the model's head is not known to fit these labels, so a new one must be fitted on "
            "samples that are not measured, but some label has none to spare. Lower `samples`, or "
            "name the class of each of the head's outputs under `classes`."
        )
    network = replace(measured.network, layers=[last])
    pooling = "cls" if network.has_class_token else "last" if network.causal else "mean"
    features = collect(network, measured.reading.batches(spare), [pooling], len(spare)).pooled[
        pooling
    ][last.name]
    mean, spread = features.mean(0), features.std(0).mean()
    fit = LogisticRegression(C=0.1, max_iter=1000).fit((features - mean) / spread, spare.labels)
    weight, bias, centre = (
        torch.tensor(a, dtype=torch.float32, device=measured.device)
        for a in (fit.coef_ / spread, fit.intercept_, mean)
    )

    def logits(batch: Batch) -> torch.Tensor:
        pooled: list[torch.Tensor] = []

        def keep(layer: Layer, tokens: torch.Tensor) -> None:
            pooled.append(pool(pooling, layer, tokens, batch))

        with network.watching(keep):
            network.call(batch)
        scores = F.linear(pooled[0] - centre, weight, bias)
        return F.pad(scores, (1, 0)) if len(bias) == 1 else scores  # two classes share one score

    return (
        logits,
        [str(name) for name in fit.classes_],
        f"loss of a linear head fitted on {len(spare)} other samples",
    )


@contextmanager
def logits_only_at(model: Any, rows: torch.Tensor, positions: torch.Tensor) -> Iterator[None]:
    """Have a language model's head see only these tokens. Its logits are then 1 x tokens x V."""
    with model.get_output_embeddings().register_forward_pre_hook(
        lambda _, args: args[0][rows, positions][None]
    ):
        yield


def next_token(network: Network, batch: Batch) -> Scores:
    assert isinstance(batch.inputs, dict) and batch.mask is not None
    rows, positions = batch.mask[:, 1:].nonzero(as_tuple=True)
    with logits_only_at(network.model, rows, positions):
        logits = network.call(batch, network.model).logits[0].float()
    targets = batch.inputs["input_ids"][rows, positions + 1]
    counts = batch.mask[:, 1:].sum(1).clamp(min=1)
    loss = F.cross_entropy(logits, targets, reduction="none")
    right = (logits.argmax(1) == targets).float()
    zeros = logits.new_zeros(batch.size)
    return zeros.index_add(0, rows, loss) / counts, zeros.index_add(0, rows, right) / counts

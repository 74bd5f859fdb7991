"""The head that classifies samples: the model's own if that fits the labels, or else a new one."""

import gc
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn import functional as F

from layerscope.errors import InputError
from layerscope.models.anatomy import is_hugging_face, is_users_own
from layerscope.models.batches import Batch
from layerscope.models.calling import first_tensor
from layerscope.models.collecting import collect
from layerscope.models.logits import logits_of
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.network import Layer, Network
from layerscope.models.pooling import pool

SPARE_SAMPLES = 1000
"""The most samples that a new head is fitted on."""
VERIFYING_SAMPLES = 128


def head_classes(measured: MeasuredModel) -> list[str]:
    """The label that each output of the model's head stands for. Empty if it lacks any label."""
    loaded, labels = measured.loaded, set(measured.samples.labels or ())
    if not (loaded.has_head and labels) or measured.classes == []:
        return []
    classes = list(loaded.classes)
    may_be_numbered = (classes or is_users_own(loaded.module)) and all(map(str.isdigit, labels))
    if may_be_numbered and not labels <= set(classes):
        classes = measured.classes or _numbered_classes(measured)
    return classes if labels <= set(classes) else []


def series_classes(first: MeasuredModel, last: MeasuredModel) -> list[str]:
    """`head_classes` for all checkpoints from the first to the last, so that they have one loss.

    An early checkpoint's answers cannot show what its outputs stand for, so the last one's do.
    """
    earliest = first.load()
    classes = earliest.classes
    may_fit = earliest.has_head and (classes or is_users_own(earliest.module))
    del earliest
    gc.collect()  # two models may not fit in memory
    return head_classes(last) if may_fit and classes == last.loaded.classes else []


def own_logits(network: Network, batch: Batch) -> torch.Tensor:
    """A causal model that has an output for each token answers at the last one."""
    if not is_hugging_face(network.model):
        output = logits_of(network, batch)
        is_sequence = output.ndim == 3 and (network.causal or output.shape[1] == 1)
        return output[:, -1] if is_sequence else output
    if not network.causal:
        return first_tensor(network.call(batch, network.model))
    # A decoder's classifier finds the last real token by the padding id, not by the mask.
    config, ids = network.model.config, batch.main
    last = ids.gather(1, batch.mask.sum(1, keepdim=True) - 1).flatten().tolist()
    padding = min(set(range(batch.size + 1)) - set(last))
    batch = batch.with_inputs({batch.main_name: ids.where(batch.mask, padding)})
    own, config.pad_token_id = config.pad_token_id, padding
    try:
        return first_tensor(network.call(batch, network.model))
    finally:
        config.pad_token_id = own


@torch.no_grad()
def _numbered_classes(measured: MeasuredModel) -> list[str]:
    """The numbers of the model's outputs, if its answers show that the labels are those numbers.

    They must be right at least halfway from the share of the most common label to always.
    """
    labels, hits = (measured.samples.labels or [])[:VERIFYING_SAMPLES], 0
    for batch in measured.unpadded(len(labels)) if labels else ():
        logits = own_logits(measured.network, batch)
        if logits.ndim != 2:
            return []
        answers = zip(logits.argmax(1).tolist(), batch.index, strict=True)
        hits += sum(str(answer) == labels[row] for answer, row in answers)
    if not labels or hits < (len(labels) + max(Counter(labels).values())) / 2:
        return []
    return list(map(str, range(logits.shape[1])))


def fitted_head(measured: MeasuredModel) -> tuple[Callable[[Batch], torch.Tensor], list[str], str]:
    """Logistic regression on the last layer, fitted to samples that are not measured."""
    from sklearn.linear_model import LogisticRegression

    spare, last = measured.spare(), measured.network.layers[-1]
    if len(labels := set(measured.samples.labels or ())) < 2:
        raise InputError(
            "there is no loss to measure. That needs either one class label for each sample, from "
            "two or more classes, or a causal language model whose head has one output for each "
            "token of its embedding. Regression, one-hot and masked-token targets are not read."
        )
    if labels - set(spare.labels or ()):
        raise InputError(
            "the model's head is not known to fit these labels, so a new one must be fitted on "
            "samples that are not measured, but some label has none to spare. Lower `samples`, or "
            "name the class of each of the head's outputs under `classes`. Labels count as "
            "classes, so the targets of a regression cannot be used."
        )
    network = replace(measured.network, layers=[last])
    pooling = "cls" if network.has_class_token else "last" if network.causal else "mean"
    features = collect(network, measured.reading.batches(spare), [pooling], len(spare)).pooled[
        pooling
    ][last.name]
    mean, spread = features.mean(0), features.std(0).mean()
    fit = LogisticRegression(alpha=10, max_iter=1000).fit((features - mean) / spread, spare.labels)
    weight, bias, centre = (
        torch.tensor(a, dtype=torch.float32, device=measured.device)
        for a in (fit.coef_ / spread, fit.intercept_, mean)
    )

    def logits(batch: Batch) -> torch.Tensor:
        pooled: list[torch.Tensor] = []

        def keep(layer: Layer, tokens: torch.Tensor) -> None:
            pooled.append(pool(pooling, layer, tokens, batch))

        with network.watching(batch, keep):
            network.call(batch)
        scores = F.linear(pooled[0] - centre, weight, bias)
        return F.pad(scores, (1, 0)) if len(bias) == 1 else scores  # two classes share one score

    return (
        logits,
        [str(name) for name in fit.classes_],
        f"loss of a linear head fitted on {len(spare)} other samples",
    )

"""A model's loss on its samples. It never comes from an untrained head."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn import functional as F

from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.models.anatomy import is_hugging_face, is_users_own
from layerscope.models.batches import Batch
from layerscope.models.calling import first_tensor
from layerscope.models.collecting import collect
from layerscope.models.logits import logits_at, vocabulary_size
from layerscope.models.measured_model import LONGEST_TEXT, MeasuredModel
from layerscope.models.network import Layer, Network
from layerscope.models.pooling import pool

MOST_LOGITS = 2**28
SPARE_SAMPLES = 1000
"""The most samples that a new head is fitted on."""
VERIFYING_SAMPLES = 128
type Scores = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Objective:
    measured: MeasuredModel
    score: Callable[[Batch, Samples], Scores]
    """Each sample's loss and accuracy, for a batch of these samples."""
    note: str
    vocabulary: int | None = None
    is_per_token: bool = False
    """Whether a text's loss is a mean over its tokens after the first."""

    @torch.no_grad()
    def samples(self, count: int) -> Samples:
        """The first samples that have a loss. That of the very first is checked."""
        every = self.measured.samples
        short = {
            row for row, text in enumerate(every.tokens) if self.is_per_token and len(text) < 2
        }
        every = every[[row for row in range(len(every)) if row not in short]] if short else every
        if not (samples := every[:count].cut(LONGEST_TEXT)):
            raise InputError(f"the {self.note} needs texts of at least two tokens.")
        if not self.score(next(self.batches(samples[:1])), samples)[0].isfinite().all():
            raise InputError(f"the {self.note} is NaN or infinite. Has the training diverged?")
        return samples

    def most_tokens(self, budget: int) -> int:
        """In a batch: few enough that the logits of a large vocabulary fit in memory."""
        return min(budget, max(MOST_LOGITS // (self.vocabulary or 1), 1))

    def batches(self, samples: Samples, budget: int | None = None) -> Iterator[Batch]:
        """A user's own model gets no padding, since nothing has shown that its head ignores it."""
        if budget or self.vocabulary:
            budget = self.most_tokens(budget or MOST_LOGITS)
        unpadded = not is_hugging_face(self.measured.network.model)
        return self.measured.reading.batches(samples, budget, unpadded)


def objective(measured: MeasuredModel) -> Objective:
    """The user's own language model is scored on its labels, if the data has any."""
    network, first = measured.network, next(measured.unpadded(1))
    vocabulary = vocabulary_size(network, first) if measured.loaded.has_head else None
    is_own = is_users_own(network.model)
    if vocabulary and not (is_own and measured.samples.labels):
        return Objective(
            measured,
            lambda batch, _: next_token(network, batch),
            "next-token loss",
            vocabulary,
            is_per_token=True,
        )
    labels = set(measured.samples.labels or ())
    classes = list(measured.loaded.classes) or (_numbered_classes(measured) if is_own else [])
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

    return Objective(measured, score, note, vocabulary)


def own_logits(network: Network, batch: Batch) -> torch.Tensor:
    """A causal model that has an output for each token answers at the last one."""
    if not is_hugging_face(network.model):
        output = first_tensor(network.call(batch))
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


def next_token(network: Network, batch: Batch) -> Scores:
    predicted = batch.mask[:, :-1] & batch.mask[:, 1:]
    rows, positions = predicted.nonzero(as_tuple=True)
    logits = logits_at(network, batch, rows, positions)
    rows, targets = rows.to(logits.device), batch.main[rows, positions + 1].long().to(logits.device)
    counts = predicted.sum(1).clamp(min=1).to(logits.device)
    loss = F.cross_entropy(logits, targets, reduction="none")
    right = (logits.argmax(1) == targets).float()
    zeros = logits.new_zeros(batch.size)
    return zeros.index_add(0, rows, loss) / counts, zeros.index_add(0, rows, right) / counts

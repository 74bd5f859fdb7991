"""A model's loss on its samples. It never comes from a head that was made up on loading."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional as F

from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.models.anatomy import is_hugging_face, is_users_own
from layerscope.models.batches import Batch
from layerscope.models.heads import fitted_head, head_classes, own_logits
from layerscope.models.logits import logits_at, vocabulary_size
from layerscope.models.measured_model import LONGEST_TEXT, MeasuredModel
from layerscope.models.network import Network

MOST_LOGITS = 2**28
type Scores = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Objective:
    measured: MeasuredModel
    score: Callable[[Batch, Samples], Scores]
    """Each sample's loss and accuracy, for a batch of these samples."""
    note: str
    vocabulary: int | None = None
    is_per_token: bool = False
    """Whether a text's loss is a mean over its tokens."""

    @torch.no_grad()
    def samples(self, count: int) -> Samples:
        """The first samples that have a loss. That of the very first is checked."""
        every = self.measured.samples.cut(LONGEST_TEXT)
        empty = {row for row, text in enumerate(every.tokens) if len(text) < 2}
        if every.targets:
            empty = {row for row, own in enumerate(every.targets) if max(own, default=-1) < 0}
        if empty and self.is_per_token:
            every = every[[row for row in range(len(every)) if row not in empty]]
        if not (samples := every[:count]):
            needed = "one labelled token" if self.measured.samples.targets else "two tokens"
            raise InputError(f"the {self.note} needs texts of at least {needed}.")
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
    network, loaded, labels = measured.network, measured.loaded, measured.samples.labels
    vocabulary = vocabulary_size(network, next(measured.unpadded(1))) if loaded.has_head else None
    if vocabulary and not (is_users_own(network.model) and labels):
        note = "loss on the tokens' labels" if measured.samples.targets else "next-token loss"
        return Objective(measured, partial(token_scores, network), note, vocabulary, True)
    if loaded.classes_are_stated and not (
        loaded.has_head and {*(labels or ())} <= {*loaded.classes}
    ):
        raise InputError(
            "`classes` needs a model with a head, and must name every label of the data."
        )
    if classes := head_classes(measured):
        logits: Callable[[Batch], torch.Tensor] = partial(own_logits, network)
        note = "loss of the model's own head"
    else:
        logits, classes, note = fitted_head(measured)
    return Objective(measured, partial(class_scores, logits, classes), note, vocabulary)


def class_scores(
    logits: Callable[[Batch], torch.Tensor], classes: list[str], batch: Batch, samples: Samples
) -> Scores:
    assert samples.labels is not None
    output = logits(batch).float()
    if output.shape[1:] != (len(classes),):
        raise InputError(
            f"the head must have one output for each of the {len(classes)} `classes`, but its "
            f"output's shape is {tuple(output.shape)}. Without `classes`, a new head is fitted."
        )
    targets = torch.tensor([classes.index(samples.labels[i]) for i in batch.index])
    return _scores(output, targets)


def token_scores(network: Network, batch: Batch, samples: Samples) -> Scores:
    """Means over the tokens that have a target. Unless the data has any, it is the next token."""
    targets = torch.full_like(batch.main, -1, dtype=torch.long)
    if samples.targets:
        lengths = zip(batch.index, batch.mask.sum(1).tolist(), strict=True)
        given = [each for row, length in lengths for each in samples.targets[row][:length]]
        targets[batch.mask] = targets.new_tensor(given)
    else:
        targets[:, :-1] = batch.main[:, 1:].long().where(batch.mask[:, :-1] & batch.mask[:, 1:], -1)
    is_scored = targets >= 0
    rows, positions = is_scored.nonzero(as_tuple=True)
    logits = logits_at(network, batch, rows, positions)
    if (targets >= logits.shape[1]).any():
        raise InputError(
            f"the head's {logits.shape[1]} outputs do not cover the label {int(targets.max())}."
        )
    loss, right = _scores(logits, targets[rows, positions])
    counts = is_scored.sum(1).clamp(min=1).to(logits.device)
    rows, zeros = rows.to(logits.device), logits.new_zeros(batch.size)
    return zeros.index_add(0, rows, loss) / counts, zeros.index_add(0, rows, right) / counts


def _scores(logits: torch.Tensor, targets: torch.Tensor) -> Scores:
    targets = targets.to(logits.device)
    return F.cross_entropy(logits, targets, reduction="none"), (logits.argmax(1) == targets).float()

"""A seeded draw from all of the user's batches, copied so that nothing can change it later."""

import heapq
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch

from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.identity import Identity, input_hash
from layerscope.models import user_batches
from layerscope.models.batches import Batch
from layerscope.models.user_batches import UserBatch

UNSUPPORTED = (
    "a metric that runs the model takes batches of `input_ids` with their `attention_mask`, or of "
    "one tensor whose shape is the same for every sample."
)
READ_AHEAD = 100
"""A stream that has no length may be endless, so it is read for this many times the draw."""


@dataclass(frozen=True)
class Draw:
    samples: list[UserBatch]
    """One sample each, in the order in which they are run."""
    rows: list[int]
    """The row of each in the result, which keeps the order of the user's batches."""
    identity: Identity
    """Of the rows."""
    batch_size: int

    def batches(self, model: torch.nn.Module) -> Iterator[Batch]:
        """The drawn samples in batches of new tensors, since a model may change its input."""
        alike = defaultdict(list)
        for sample, row in zip(self.samples, self.rows, strict=True):
            shapes = {name: tensor.shape for name, tensor in _named(sample.inputs).items()}
            alike[str(shapes)].append((sample, row))
        for group in alike.values():
            for start in range(0, len(group), self.batch_size):
                part, rows = zip(*group[start : start + self.batch_size], strict=True)
                yield _joined(part).placed(model, np.array(rows))

    def as_samples(self, model: torch.nn.Module) -> Samples:
        """As the workflow holds them: token ids without padding, or one array of inputs."""
        identity = self.identity.take(self.rows)
        names, labels = identity.names, list(identity.labels or ()) or None
        inputs = [_named(sample.inputs_for(model)) for sample in self.samples]
        if "input_ids" in inputs[0]:
            return Samples(names, labels, tokens=[_real_tokens(each) for each in inputs])
        if len(inputs[0]) > 1 or len({x.shape for each in inputs for x in each.values()}) > 1:
            raise InputError(UNSUPPORTED)
        joined = torch.cat([x for each in inputs for x in each.values()]).cpu()
        return Samples(
            names, labels, (joined.float() if joined.is_floating_point() else joined).numpy()
        )


@dataclass(frozen=True, order=True)
class _Sample:
    rank: int
    place: int
    batch: UserBatch = field(compare=False)
    """Of this sample alone."""


def draw(batches: Any, samples: int) -> Draw:
    """Draw samples from the user's batches: the same ones each time, whatever their order."""
    indices = _drawn_indices(batches, samples) if user_batches.has_indices(batches) else None
    with user_batches.seeded(0, batches):
        stream = user_batches.read(batches, indices)
        kept, size, seen = _highest_ranked(
            stream if _ends(batches) else _limited(stream, samples), samples
        )
    total = len(user_batches.sampled_indices(batches)) if indices else seen
    if not kept:
        raise InputError("there are no batches.")
    in_order = sorted(kept, key=lambda sample: sample.place)
    identity = user_batches.identity_of([sample.batch for sample in in_order])
    # Metrics split the samples into consecutive groups, or take the first few, so they must be
    # mixed. Data that was kept whole and is not sorted by label already is.
    labels = identity.labels or []
    by_label = 1 < len(set(labels)) == len(list(groupby(labels))) < len(labels)
    order = sorted(kept) if by_label or len(kept) < total else in_order
    rows = {sample.place: row for row, sample in enumerate(in_order)}
    return Draw(
        [each.batch for each in order], [rows[each.place] for each in order], identity, size
    )


def _real_tokens(inputs: dict[str, torch.Tensor]) -> list[int]:
    ids, mask = inputs["input_ids"][0], inputs.get("attention_mask")
    others = inputs.keys() - {"input_ids", "attention_mask"}
    if any(name != "token_type_ids" or inputs[name].any() for name in others):
        raise InputError(UNSUPPORTED)
    return list((ids if mask is None else ids[mask[0] != 0]).tolist())


def _drawn_indices(loader: Any, samples: int) -> list[list[Any]]:
    """Only these are loaded. They come from the sampler, which may cover a part of the dataset."""
    every = sorted(set(user_batches.sampled_indices(loader)))
    chosen = sorted(heapq.nlargest(samples, every, key=lambda index: input_hash(str(index))))
    return user_batches.in_batches(chosen, loader)


def _ends(batches: Any) -> bool:
    return isinstance(getattr(batches, "dataset", batches), Sized)


def _limited(stream: Iterable[UserBatch], samples: int) -> Iterator[UserBatch]:
    seen = 0
    for batch in stream:
        if seen >= READ_AHEAD * samples:
            warnings.warn(
                f"the batches have no length, so the samples are drawn from the first {seen:,}.",
                stacklevel=5,
            )
            return
        seen += len(batch.hashes)
        yield batch


def _highest_ranked(stream: Iterable[UserBatch], samples: int) -> tuple[list[_Sample], int, int]:
    """The samples whose inputs rank highest by a hash, the largest batch size, and the total."""
    heap: list[_Sample] = []
    place, size, repeats = 0, 1, defaultdict[int, int](int)
    for batch in stream:
        size = max(size, len(batch.hashes))
        for row, value in enumerate(batch.hashes):
            repeats[value] += 1  # or all the copies of an input would be drawn together
            rank = input_hash(f"{value} {repeats[value]}")
            if len(heap) < samples or rank > heap[0].rank:
                push = heapq.heappush if len(heap) < samples else heapq.heapreplace
                push(heap, _Sample(rank, place + row, _copy_of_row(batch, row)))
        place += len(batch.hashes)
    return heap, size, place


def _named(inputs: user_batches.Inputs) -> dict[str, torch.Tensor]:
    return inputs if isinstance(inputs, dict) else {"": inputs}


def _copy_of_row(batch: UserBatch, row: int) -> UserBatch:
    one, size = slice(row, row + 1), len(batch.hashes)
    copied = {
        name: (tensor[one] if tensor.shape[:1] == (size,) else tensor).detach().clone()
        for name, tensor in _named(batch.inputs).items()
    }
    labels, indices = batch.labels and batch.labels[one], batch.indices and batch.indices[one]
    return UserBatch(copied.get("", copied), batch.hashes[one], labels, indices)


def _joined(samples: Sequence[UserBatch]) -> UserBatch:
    """A tensor that was not one per sample, such as shared positions, is taken from the first."""
    parts = [_named(sample.inputs) for sample in samples]
    inputs = {
        name: torch.cat([part[name] for part in parts]) if first.shape[:1] == (1,) else first
        for name, first in parts[0].items()
    }
    return UserBatch(inputs.get("", inputs), [], None, None)

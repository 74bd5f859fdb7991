"""A seeded draw from all of the user's batches, copied so that nothing can change it later."""

import heapq
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from layerscope.errors import InputError
from layerscope.identity import Identity, input_hash
from layerscope.models import user_batches
from layerscope.models.user_batches import UserBatch

READ_AHEAD = 100
"""A stream that has no length may be endless, so it is read for this many times the draw."""


@dataclass(frozen=True)
class Draw:
    batches: list[tuple[UserBatch, np.ndarray]]
    """In a random order, each with the rows that its samples have in the result."""
    identity: Identity


@dataclass(frozen=True, order=True)
class _Sample:
    rank: int
    place: int
    batch: UserBatch = field(compare=False)
    """Of this sample alone."""


def draw(batches: Any, samples: int) -> Draw:
    """The same samples whenever it is called, in whatever order they come."""
    indices = _drawn_indices(batches, samples) if user_batches.has_indices(batches) else None
    with user_batches.seeded(0, batches):
        stream = user_batches.read(batches, indices)
        kept, size = _highest_ranked(
            stream if _ends(batches) else _limited(stream, samples), samples
        )
    if not kept:
        raise InputError("there are no batches.")
    in_order = sorted(kept, key=lambda sample: sample.place)
    rows = {sample.place: row for row, sample in enumerate(in_order)}
    alike = defaultdict(list)
    for sample in sorted(kept):  # by rank, so that the groups of a jackknife are random ones
        alike[str({k: v.shape for k, v in _named(sample.batch.inputs).items()})].append(sample)
    parts = [group[i : i + size] for group in alike.values() for i in range(0, len(group), size)]
    return Draw(
        [(_joined(part), np.array([rows[each.place] for each in part])) for part in parts],
        user_batches.identity_of([sample.batch for sample in in_order]),
    )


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


def _highest_ranked(stream: Iterable[UserBatch], samples: int) -> tuple[list[_Sample], int]:
    """The samples whose inputs rank highest by a hash, and the size of the largest batch."""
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
    return heap, size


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


def _joined(samples: list[_Sample]) -> UserBatch:
    """A tensor that was not one per sample, such as shared positions, is taken from the first."""
    parts = [_named(sample.batch.inputs) for sample in samples]
    inputs = {
        name: torch.cat([part[name] for part in parts]) if first.shape[:1] == (1,) else first
        for name, first in parts[0].items()
    }
    return UserBatch(inputs.get("", inputs), [], None, None)

"""A seeded draw from all of the user's batches, copied so that nothing can change it later."""

import heapq
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean
from typing import Any

import torch

from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.identity import Identity, input_hash
from layerscope.models import loaders, user_batches
from layerscope.models.anatomy import is_hugging_face, unwrapped
from layerscope.models.batches import Batch
from layerscope.models.padding import ENCODER, Inputs, holds_tokens
from layerscope.models.user_batches import UserBatch

READ_AHEAD = 100
"""A stream that has no length may be endless, so it is read for this many times the draw."""


@dataclass(frozen=True)
class Draw:
    samples: Samples
    """In the order in which they are run. Without indices, a sample's id is its place."""
    order: list[int]
    """Which of them stands in each row of a result, which keeps the order of the batches."""
    identity: Identity
    """Of those rows."""


@dataclass(frozen=True, order=True)
class _Sample:
    rank: int
    place: int
    batch: UserBatch = field(compare=False)
    """Of this sample alone."""


def draw(batches: Any, samples: int, model: torch.nn.Module, seed: int = 0) -> Draw:
    """Draw samples from the user's batches: the same ones each time, whatever their order."""
    salt = [str(seed)] * bool(seed)

    def rank(text: str) -> int:
        return input_hash(*salt, text)

    indices = _drawn_indices(batches, samples, rank) if loaders.has_indices(batches) else None
    with loaders.seeded(0, batches):
        stream = user_batches.read(batches, model, indices)
        kept, size, seen = _highest_ranked(
            stream if _ends(batches) else _limited(stream, samples), samples, rank
        )
    total = len(loaders.sampled_indices(batches)) if indices else seen
    if not kept:
        raise InputError("there are no batches.")
    in_order = sorted(kept, key=lambda sample: sample.place)
    identity = user_batches.identity_of([sample.batch for sample in in_order])
    # Metrics split the samples into consecutive groups, or take the first few, so they must be
    # mixed. Data that was kept whole and is not sorted by label already is.
    labels = identity.labels or []
    by_label = 1 < len(set(labels)) == len(list(groupby(labels))) < len(labels)
    run = sorted(kept) if by_label or len(kept) < total else in_order
    own = user_batches.identity_of([sample.batch for sample in run])
    drawn = Samples(
        list(own.ids or (str(sample.place) for sample in run)),
        list(own.labels or ()) or None,
        targets=_targets([sample.batch for sample in run], model),
        hashes=list(own.hashes or ()),
        facts={"batch_size": size, "total": total},
        **_stored([sample.batch.inputs for sample in run], model),
    )
    return Draw(drawn, sorted(range(len(run)), key=lambda row: run[row].place), identity)


def _stored(inputs: list[Inputs], model: torch.nn.Module) -> dict[str, Any]:
    """A Hugging Face model's texts lose their padding, and can then be batched by length."""
    if is_hugging_face(unwrapped(model)) and all(tokens := list(map(_plain_text, inputs))):
        return {"tokens": tokens}
    narrow = (torch.float16, torch.bfloat16)
    return {
        "inputs": [
            {name: (x.float() if x.dtype in narrow else x).numpy() for name, x in each.items()}
            for each in inputs
        ]
    }


def _targets(samples: list[UserBatch], model: torch.nn.Module) -> list[list[int]]:
    """The label of each position's output. Empty if the next-token loss is to be used.

    Labels that repeat the input, as transformers takes them, are shifted by one position. A Hugging
    Face model's head predicts the next token, so labels of any other kind are not meant for it.
    """
    labels, tokens = [], []
    for sample in samples:
        if sample.targets is None:
            return []
        batch = Batch.of(sample.inputs)
        labels.append(sample.targets[batch.mask].tolist())
        tokens.append(batch.main[batch.mask].tolist())

    def share_equal(ahead: int) -> float:
        texts = zip(labels, tokens, strict=True)
        pairs = (pair for own, text in texts for pair in zip(own, text[ahead:], strict=False))
        return fmean([label == token for label, token in pairs if label >= 0] or [0])

    same, following = share_equal(0), share_equal(1)
    is_hub_model = is_hugging_face(unwrapped(model))
    if same > (0.5 if is_hub_model else 0.99) and same >= following:
        is_plain = all(own[1:] == text[1:] for own, text in zip(labels, tokens, strict=True))
        return [] if is_plain else [[*own[1:], -1] for own in labels]
    return [] if is_hub_model and following <= 0.5 else labels


def _plain_text(inputs: Inputs) -> list[int]:
    """The real tokens of a sample that has no other inputs and no gaps in its mask."""
    sample = Batch.of(inputs).padded_on_the_right()
    if not (holds_tokens(sample.main) and inputs.keys() <= {"", "input_ids", "attention_mask"}):
        return []
    [length] = sample.extents[0][ENCODER]
    return sample.main[0, :length].tolist() if sample.mask[0, :length].all() else []


def _drawn_indices(loader: Any, samples: int, rank: Callable[[str], int]) -> list[list[Any]]:
    """Only these are loaded. They come from the sampler, which may cover a part of the dataset."""
    every = sorted(set(loaders.sampled_indices(loader)))
    chosen = sorted(heapq.nlargest(samples, every, key=lambda index: rank(str(index))))
    return loaders.in_batches(chosen, loader)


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


def _highest_ranked(
    stream: Iterable[UserBatch], samples: int, rank_of: Callable[[str], int]
) -> tuple[list[_Sample], int, int]:
    """The samples whose inputs rank highest by a hash, the largest batch size, and the total."""
    heap: list[_Sample] = []
    place, size, repeats = 0, 1, defaultdict[int, int](int)
    for batch in stream:
        size = max(size, len(batch.hashes))
        for row, value in enumerate(batch.hashes):
            repeats[value] += 1  # or all the copies of an input would be drawn together
            rank = rank_of(f"{value} {repeats[value]}")
            if len(heap) < samples or rank > heap[0].rank:
                push = heapq.heappush if len(heap) < samples else heapq.heapreplace
                push(heap, _Sample(rank, place + row, _copy_of_row(batch, row)))
        place += len(batch.hashes)
    return heap, size, place


def _copy_of_row(batch: UserBatch, row: int) -> UserBatch:
    one, size = slice(row, row + 1), len(batch.hashes)
    copied = {
        name: (tensor[one] if tensor.shape[:1] == (size,) else tensor).detach().to("cpu", copy=True)
        for name, tensor in batch.inputs.items()
    }
    labels, indices = batch.labels and batch.labels[one], batch.indices and batch.indices[one]
    targets = None if batch.targets is None else batch.targets[one].to("cpu", copy=True)
    return UserBatch(copied, batch.hashes[one], labels, indices, targets)

"""Which samples a DataLoader gives, and loading them under a fixed seed."""

import random
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from itertools import batched, chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset


def has_indices(batches: Any) -> bool:
    """Whether this is a DataLoader that takes each batch from its dataset by index."""
    return (
        isinstance(batches, DataLoader)
        and not isinstance(batches.dataset, IterableDataset)
        and batches.batch_sampler is not None
    )


def index_batches(loader: Any, seed: int) -> list[list[Any]]:
    """One pass of the loader's batch sampler. An endless one ends after as many as the dataset."""
    with seeded(seed, loader):
        passes = islice(loader.batch_sampler, _most(loader))
        return [list(map(_plain, batch)) for batch in passes]


def sampled_indices(loader: Any) -> list[Any]:
    """What a pass can give, the incomplete batch that `drop_last` leaves out included."""
    if loader.batch_size is None:  # it has a batch sampler of its own
        return list(chain(*index_batches(loader, 0)))
    with seeded(0, loader):
        return list(map(_plain, islice(loader.sampler, _most(loader))))


def _most(loader: Any) -> int | None:
    return len(loader.dataset) if isinstance(loader.dataset, Sized) else None


def _plain(index: Any) -> Any:
    return index.item() if isinstance(index, torch.Tensor | np.generic) else index


def in_batches(indices: list[Any], loader: Any) -> list[list[Any]]:
    size = loader.batch_size or 1  # other samples than a batch sampler's own may not collate
    return list(map(list, batched(indices, size, strict=False)))


@contextmanager
def seeded(seed: int | None, loader: Any = None) -> Iterator[None]:
    """Seed every generator that loading may draw from, unless `seed` is None, and restore each."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    own = (getattr(each, "generator", None) for each in (loader, sampler))
    generators = [torch.default_generator, *(g for g in own if isinstance(g, torch.Generator))]
    states = [generator.get_state() for generator in generators]
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        if seed is not None:
            for generator in generators:
                generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002

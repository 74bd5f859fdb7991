"""The user's own batches: their inputs, their labels, and which sample each row is."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from layerscope.data.arrays import as_texts
from layerscope.errors import InputError
from layerscope.identity import Identity, input_hash
from layerscope.models.arguments import in_order_of_arguments, shared_squares
from layerscope.models.batches import Batch, placed
from layerscope.models.devices import input_like
from layerscope.models.loaders import seeded
from layerscope.models.padding import Inputs, half_of, holds_tokens, real_values

LABEL_KEYS = ("label", "labels")
IGNORED_LABEL = -100


@dataclass(frozen=True)
class UserBatch:
    inputs: Inputs
    hashes: list[int]
    labels: list[str] | None
    indices: Sequence[Any] | None
    """Into the dataset, if the batch came from a DataLoader."""
    targets: torch.Tensor | None
    """The labels, if there is one for each token."""

    def placed(self, model: torch.nn.Module, rows: np.ndarray) -> Batch:
        """On the model's device. `rows` are the places of its samples in the result."""
        return Batch(placed(self.inputs, input_like(model)), rows)


def identity_of(batches: Sequence[UserBatch]) -> Identity:
    def joined(name: str) -> Any:
        parts = [getattr(batch, name) for batch in batches]
        return None if any(part is None for part in parts) else list(chain(*parts))

    hashes, indices = joined("hashes"), joined("indices")
    return Identity(len(hashes), indices and as_texts(indices), hashes, joined("labels"))


def read(
    batches: Any, model: torch.nn.Module, indices: list[list[Any]] | None = None
) -> Iterator[UserBatch]:
    """The user's batches. With `indices`, a DataLoader loads those batches of its dataset."""
    in_order = indices is not None and _collates_in_order(batches, indices)
    if indices is not None:
        batches = copy.copy(batches)
        vars(batches).update(batch_sampler=indices, _iterator=None, generator=None, in_order=True)
    elif isinstance(batches, torch.Tensor | np.ndarray | Mapping) or _is_labelled_batch(batches):
        batches = [batches]
    elif not isinstance(batches, Iterable):
        raise InputError(
            f"`batches` must be batches of inputs, not {type(batches).__name__}. Wrap a Dataset in "
            "a DataLoader. A metric's own setting `batches` goes under `settings`."
        )
    for i, batch in enumerate(batches):
        inputs, labels = _split(batch)
        inputs = in_order_of_arguments(inputs, model)
        whole = Batch.of(inputs)
        size, shared = whole.size, shared_squares(inputs, model)
        # A `collate_fn` may move, drop or add samples. The indices then say nothing of the rows.
        known = indices[i] if indices and in_order and len(indices[i]) == size else None
        targets, labels = _token_labels(labels, whole), _one_label_each(labels, size)
        # In batches of another size, a shared tensor no longer looks like one row per sample.
        for rows in (slice(size - 1), slice(size - 1, size)) if shared else [slice(size)]:
            own = {
                name: x[rows] if x.shape[:1] == (size,) and name not in shared else x
                for name, x in inputs.items()
            }
            part: Any = (None if each is None else each[rows] for each in (labels, known, targets))
            yield UserBatch(own, _hashes(own), *part)


def _is_labelled_batch(given: Any) -> bool:
    """Whether it is `(inputs, labels)`, and not two batches, which would be of one kind."""
    if not (
        isinstance(given, tuple | list) and len(given) == 2 and all(map(torch.is_tensor, given))
    ):
        return False
    x, y = given
    if x.shape[:1] != y.shape[:1]:
        return False
    if x.ndim != y.ndim or x.is_floating_point() != y.is_floating_point():
        return True
    if holds_tokens(x) and x.shape[1] > 2 and torch.equal(x[:, 1:], y[:, :-1]):
        return True
    is_from_split = x._base is not None and x._base is y._base
    if isinstance(given, tuple) and x.shape == y.shape and not is_from_split:
        raise InputError(
            "two tensors of one shape may be inputs with their labels, or two batches. Give "
            "[(inputs, labels)] for the first, or a list of the two for the second."
        )
    return False


def _token_labels(labels: Any, batch: Batch) -> torch.Tensor | None:
    is_per_token = torch.is_tensor(labels) and holds_tokens(labels) and holds_tokens(batch.main)
    return labels if is_per_token and labels.shape == batch.mask.shape else None


def _one_label_each(labels: Any, size: int) -> list[str] | None:
    labels = labels[:, 0] if getattr(labels, "shape", None) == (size, 1) else labels
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if not isinstance(labels, list | tuple) or len(labels) != size:
        return None
    return as_texts(labels) if all(map(np.isscalar, labels)) else None


def _collates_in_order(loader: Any, indices: list[list[Any]]) -> bool:
    """False if its `collate_fn` sorts a batch, as by length. A few batches are tried both ways."""
    if loader.collate_fn is default_collate:
        return True
    for batch in indices[:3]:
        with seeded(0, loader):
            samples = [loader.dataset[index] for index in batch]
            forward, backward = (
                _hashes(_split(loader.collate_fn(copy.deepcopy(each)))[0])
                for each in (samples, samples[::-1])
            )
        if sorted(forward) == sorted(backward) and forward != backward[::-1]:
            return False
    return True


def _may_be_mask(item: Any, ids: Any) -> bool:
    if not (torch.is_tensor(item) and torch.is_tensor(ids)) or ids.is_floating_point():
        return False
    return ids.ndim == 2 and item.shape == ids.shape and bool(((item == 0) | (item == 1)).all())


def _split(batch: Any) -> tuple[Inputs, Any]:
    if isinstance(batch, str):
        raise InputError(
            "a batch holds raw text. Tokenize it first: tokenizer(texts, padding=True, "
            "return_tensors='pt')."
        )
    if isinstance(batch, tuple | list):
        if any(_may_be_mask(item, batch[0]) for item in batch[1:]):
            raise InputError(
                "a batch seems to hold an attention mask, but only its first item reaches the "
                "model. Give a dict with `input_ids`, `attention_mask` and, if you like, `labels`."
            )
        return _split(batch[0])[0], batch[1] if len(batch) > 1 else None
    if isinstance(batch, Mapping):
        inputs = {k: v for k, v in batch.items() if k not in LABEL_KEYS and torch.is_tensor(v)}
        if not inputs:
            raise InputError(
                "a batch holds no tensors. With a tokenizer, pass return_tensors='pt'."
            )
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
        return _with_decoder_mask(inputs, labels), labels
    return {"": torch.as_tensor(batch)}, None


def _with_decoder_mask(inputs: Inputs, labels: Any) -> Inputs:
    """The collators of transformers give the decoder no mask, but mark its padding in `labels`."""
    ids = inputs.get("decoder_input_ids")
    if ids is None or not torch.is_tensor(labels) or labels.shape != ids.shape:
        return inputs
    return inputs | {"decoder_attention_mask": (labels != IGNORED_LABEL).long()} | inputs


def _hashes(inputs: Inputs) -> list[int]:
    """A hash of each sample's values, without padding, whatever its batch and precision."""
    batch = Batch.of(inputs)
    masks, columns = {mask.name for mask in batch.masks.values()}, []
    for name, tensor in sorted(inputs.items()):
        if name not in masks and tensor.shape[:1] == (batch.size,):
            kind = torch.float32 if tensor.is_floating_point() else torch.int64
            columns.append(
                real_values(tensor.detach().to("cpu", kind), batch.masks.get(half_of(name)))
            )
    return [input_hash(*sample) for sample in zip(*columns, strict=True)]

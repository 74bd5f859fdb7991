"""Taking activations from your own model, in your own program."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from operator import length_hint
from typing import Any

import numpy as np
import torch

from layerscope.api.models import (
    Names,
    as_names,
    as_poolings,
    undisturbed,
    warn_of_notices,
)
from layerscope.api.rows import Layers
from layerscope.errors import InputError
from layerscope.models import loaders, user_batches
from layerscope.models.batches import Batch
from layerscope.models.collecting import collect
from layerscope.models.inspection import inspect
from layerscope.models.pooling import Pooling, choose_poolings
from layerscope.models.token_draw import TokenDraw
from layerscope.settings.base import TOKEN_SAMPLES
from layerscope.storage.activations import Activations


def capture(
    model: torch.nn.Module,
    batches: Iterable[Any],
    pooling: Pooling | int | None = None,
    layers: Names = None,
    token_samples: int = TOKEN_SAMPLES,
) -> Layers:
    """Run a model on some batches, and return each layer's activations.

    The model runs in evaluation mode and without gradients, and is left as it was.

    Parameters
    ----------
    model : torch.nn.Module
        A timm or Hugging Face model, or your own.
    batches : iterable
        A DataLoader or any other iterable of batches, or one batch. A batch is a tensor, an
        ``(inputs, labels)`` pair, or a dict of the model's arguments. An attention mask needs the
        dict.
    pooling : {"cls", "mean", "last", "none"}, int or function, optional
        How a sample's tokens become one vector: the class token, their mean, or the last real
        token. The default is ``"cls"`` if the model has a class token, and ``"mean"`` otherwise.
        With ``"none"`` each real token is a row. A number is a position among the real tokens,
        from the end if it is negative. A function takes samples x tokens x features, and a mask
        if it has a second argument, and returns samples x features.
    layers : str, int or list, optional
        Which layers to keep: names such as ``"block_03"``, block numbers, the path of any
        submodule, or a glob such as ``"*.mlp"``. By default the embeddings, every block and the
        final norm.
    token_samples : int
        With ``pooling="none"``: the most tokens to keep. They are drawn with a fixed seed.

    Returns
    -------
    dict
        ``{layer name: N x D float32 array}``, in order of depth. Rows are in the order of the
        batches, or of the dataset if a DataLoader shuffles it. The attributes `sample_ids` and
        `labels` have one entry per row, in the same order. Two captures are matched by their inputs
        when they are compared. If the rows are tokens, `token_rows` gives the sample, position and
        token id of each.

    Examples
    --------
    >>> import timm, torch, layerscope as ls
    >>> model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2)
    >>> layers = ls.capture(model, [torch.randn(8, 3, 32, 32)], pooling="mean")
    >>> list(layers)
    ['patch_embed', 'pos_embed', 'block_01', 'block_02', 'final_norm']
    >>> layers["block_02"].shape
    (8, 192)
    """
    indices, unsorted = _index_batches(batches)
    seen: list[user_batches.UserBatch] = []
    hashes: list[int] = []

    def placed() -> Iterator[Batch]:
        for batch in user_batches.read(batches, model, indices):
            seen.append(replace(batch, inputs={}, targets=None))
            hashes.extend(batch.hashes)
            yield batch.placed(model, np.arange(len(hashes) - len(batch.hashes), len(hashes)))

    with undisturbed(model):
        stream = placed()
        if not (examples := list(islice(stream, 1))):
            raise InputError("there are no batches.")
        if not examples[0].main.is_floating_point() and examples[0].is_text:
            examples += stream  # token ids are small, and the longest text shows the most
        network = inspect(model, examples, as_names(layers))
        warn_of_notices(network)
        chosen = choose_poolings(network, False, as_poolings(pooling))[:1]
        room = examples[0].size * length_hint(indices or batches, 1)
        token_draw = TokenDraw(at_least_one(token_samples, "token_samples"), hashes)
        found = collect(network, chain(examples, stream), chosen, room, token_draw=token_draw)
    result = Activations(found.pooled, user_batches.identity_of(seen), token_rows=found.token_rows)
    if unsorted and indices and result.identity.ids:
        result = result.take(sorted(range(len(hashes)), key=list(chain(*indices)).__getitem__))
    return Layers.of(result)


def at_least_one(given: int, name: str) -> int:
    if given < 1:
        raise InputError(f"`{name}` must be at least 1, not {given}.")
    return given


def _index_batches(batches: Any) -> tuple[list[list[Any]] | None, bool]:
    """The dataset indices of a DataLoader's batches, and whether its rows must be sorted.

    An order that varies from pass to pass is replaced by that of the dataset.
    """
    if not loaders.has_indices(batches):
        return None, False
    first, second = (loaders.index_batches(batches, seed) for seed in (0, 1))
    sampler = getattr(batches.batch_sampler, "sampler", batches.batch_sampler)
    by_epoch = hasattr(sampler, "set_epoch") and getattr(sampler, "shuffle", True)
    shuffles = by_epoch or first != second
    if shuffles and batches.batch_size:
        return loaders.in_batches(sorted(chain(*first)), batches), False
    return first, shuffles

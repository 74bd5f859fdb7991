"""Taking activations from your own model, in your own program."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from operator import length_hint
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerscope.api.models import (
    Names,
    Poolings,
    activations,
    as_names,
    as_poolings,
    undisturbed,
    warn_of_notices,
)
from layerscope.api.recorded_series import RecordedSeries, weight_sketch
from layerscope.api.rows import Layers
from layerscope.errors import InputError
from layerscope.models import user_batches
from layerscope.models.batches import Batch
from layerscope.models.collecting import collect
from layerscope.models.inspection import inspect
from layerscope.models.pooling import Pooling, choose_poolings
from layerscope.models.sample_draw import draw
from layerscope.models.token_draw import TokenDraw
from layerscope.models.weights import model_hash
from layerscope.settings.base import TOKEN_SAMPLES
from layerscope.storage.activations import Activations, write_activations
from layerscope.storage.series import Checkpoint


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
            seen.append(replace(batch, inputs={}))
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
        token_draw = TokenDraw(_count(token_samples, "token_samples"), hashes)
        found = collect(network, chain(examples, stream), chosen, room, token_draw=token_draw)
    result = Activations(found.pooled, user_batches.identity_of(seen), token_rows=found.token_rows)
    if unsorted and indices and result.identity.ids:
        result = result.take(sorted(range(len(hashes)), key=list(chain(*indices)).__getitem__))
    return Layers.of(result)


def _count(given: int, name: str) -> int:
    if given < 1:
        raise InputError(f"`{name}` must be at least 1, not {given}.")
    return given


def _index_batches(batches: Any) -> tuple[list[list[Any]] | None, bool]:
    """The dataset indices of a DataLoader's batches, and whether its rows must be sorted.

    An order that varies from pass to pass is replaced by that of the dataset.
    """
    if not user_batches.has_indices(batches):
        return None, False
    first, second = (user_batches.index_batches(batches, seed) for seed in (0, 1))
    sampler = getattr(batches.batch_sampler, "sampler", batches.batch_sampler)
    by_epoch = hasattr(sampler, "set_epoch") and getattr(sampler, "shuffle", True)
    shuffles = by_epoch or first != second
    if shuffles and batches.batch_size:
        return user_batches.in_batches(sorted(chain(*first)), batches), False
    return first, shuffles


class Recorder:
    """Store a model's activations from inside your own training loop, one file per checkpoint.

    A run with ``activations: "folder/*.h5"`` reads the files. Recording leaves the model's mode,
    its gradients and the random state as they were. With several processes, record on one.

    Parameters
    ----------
    model : torch.nn.Module
        The model that you train.
    batches : iterable
        As for `capture`. The Recorder keeps its own copy of a random draw from all the batches, so
        every record sees the same samples, also after a restart.
    folder : str or Path
        Where the files go. The files of an earlier training are moved to a subfolder.
    pooling : str, int, function or list, optional
        One or more poolings, as for `capture`. By default those of ``"cls"``, ``"mean"`` and
        ``"last"`` that suit the model.
    layers : str, int or list, optional
        As for `capture`.
    token_moments : bool
        Whether to store the covariances over tokens, which `token_covariance` and `spectrum` use.
    samples : int
        How many samples to draw.
    token_samples : int
        As for `capture`.

    Examples
    --------
    >>> import timm, torch, layerscope as ls
    >>> model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2)
    >>> recorder = ls.Recorder(model, [torch.randn(8, 3, 32, 32)], "recorded")
    >>> for epoch in range(2):
    ...     print(recorder.record(epoch=epoch))  # and train for an epoch
    recorded/epoch_000.h5
    recorded/epoch_001.h5
    """

    def __init__(
        self,
        model: torch.nn.Module,
        batches: Iterable[Any],
        folder: str | Path,
        pooling: Poolings = None,
        layers: Names = None,
        token_moments: bool = True,
        samples: int = 1000,
        token_samples: int = TOKEN_SAMPLES,
    ) -> None:
        self.model = model
        self.folder = Path(folder)
        self.layers = as_names(layers)
        self.token_moments = token_moments
        self.pooling = as_poolings(pooling)
        self.token_samples = _count(token_samples, "token_samples")
        self._series = RecordedSeries(self.folder)
        with undisturbed(model):
            self._draw = draw(batches, _count(samples, "samples"), model)

    def record(self, *, epoch: int | None = None, step: int | None = None) -> Path:
        """Write the model's present activations to a file.

        Parameters
        ----------
        epoch, step : int
            How far training has come. Give one of the two. It names the file.

        Returns
        -------
        Path
            The file that was written.
        """
        number, unit = (epoch, "epoch") if step is None else (step, "step")
        if number is None or None not in (epoch, step) or number < 0 or number % 1:
            raise InputError("give either `epoch` or `step`, as a whole number from 0 up.")
        now, identity = Checkpoint(int(number), unit), self._draw.identity
        with undisturbed(self.model):
            options = self.pooling, self.layers, self.token_moments, now.name, self.token_samples
            found, network = activations(self.model, self._draw, *options)
        weights = model_hash(network.model)
        provenance: dict[str, Any] = {
            "seed": 0,
            "checkpoint": now.number,
            "unit": now.unit,
            "model": type(network.model).__name__,
            "weights_sha256": weights,
            "weight_sketch": weight_sketch(dict(network.model.named_parameters())),
            "layers": {layer.name: layer.path for layer in network.layers},
            "poolings": list(found.pooled),
        }
        self._series.make_room(now, identity, provenance)
        path = self.folder / f"{now.name}.h5"
        write_activations(path, found, weights, provenance)
        return path

"""One pass over the samples. Tokens are pooled batch by batch, and never all kept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from layerscope.errors import InputError, NotFinite
from layerscope.layers import EACH_TOKEN
from layerscope.models.batches import Batch
from layerscope.models.devices import full_precision
from layerscope.models.moments import Arrays, Covariances
from layerscope.models.network import Layer, Network
from layerscope.models.pooling import Pooling, name_of, pool, require_tokens_to_average
from layerscope.models.token_draw import TokenDraw


@dataclass(frozen=True)
class Collected:
    pooled: dict[str, Arrays]
    """N x D, by pooling and layer."""
    moments: dict[str, Arrays] = field(default_factory=dict)
    """By layer."""
    token_rows: np.ndarray | None = None
    """If each token is a sample: the sample, position and token id of each row."""


def collect(
    network: Network,
    batches: Iterable[Batch],
    poolings: Sequence[Pooling],
    samples: int,
    where: str = "the model",
    covariances: Covariances | None = None,
    token_draw: TokenDraw | None = None,
) -> Collected:
    """`samples` is a first guess at their number. `token_draw` serves the pooling `none`."""
    sums: dict[tuple[str, str], np.ndarray] = {}
    counts, total = np.zeros(samples, np.float32), 0
    pending: dict[tuple[str, str], torch.Tensor] = {}

    def reduce(layer: Layer, tokens: torch.Tensor) -> None:
        for pooling in poolings:
            if token_draw and pooling == EACH_TOKEN:
                token_draw.add(layer, tokens, batch)
            else:
                pending[name_of(pooling), layer.name] = pool(pooling, layer, tokens, batch)
        if covariances:
            covariances.add(layer, tokens, batch)

    with torch.no_grad(), full_precision(network.like.device):
        for batch in network.safe_batches(batches):
            require_tokens_to_average(network, poolings, batch)
            with network.watching(batch, reduce):
                network.call(batch)
            total = max(total, int(batch.index.max()) + 1)
            counts = _with_room(counts, total)
            np.add.at(counts, batch.index, 1)
            for key, vectors in pending.items():  # after the pass, so that a GPU never waits in it
                values = _finite(vectors.cpu().numpy(), where, key[1])
                if key not in sums:
                    sums[key] = np.zeros((len(counts), values.shape[1]), np.float32)
                if values.shape[1] != sums[key].shape[1]:
                    raise InputError(f"{where}: the width of {key[1]} varies between samples.")
                sums[key] = _with_room(sums[key], total)
                if batch.marks is None:
                    sums[key][batch.index] = values
                else:
                    np.add.at(sums[key], batch.index, values)
        moments = covariances.result() if covariances else {}
    drawn, token_rows = token_draw.result() if token_draw and EACH_TOKEN in poolings else ({}, None)

    def rows(pooling: str, layer: str) -> np.ndarray:
        if pooling == EACH_TOKEN:
            return _finite(drawn[layer], where, layer)
        summed = sums[pooling, layer][:total]
        return np.divide(summed, counts[:total, None], out=summed)

    names = [layer.name for layer in network.layers]
    pooled = {p: {name: rows(p, name) for name in names} for p in map(name_of, poolings)}
    return Collected(pooled, moments, token_rows)


def _finite(values: np.ndarray, where: str, layer: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise NotFinite(f"{where}, layer {layer}: the activations hold NaN or infinity.")
    return values


def _with_room(buffer: np.ndarray, least: int) -> np.ndarray:
    if len(buffer) >= least:
        return buffer
    grown = np.zeros((2 * least, *buffer.shape[1:]), buffer.dtype)  # untouched pages cost nothing
    grown[: len(buffer)] = buffer
    return grown

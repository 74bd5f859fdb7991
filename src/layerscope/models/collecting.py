"""One pass over the samples. Tokens are pooled batch by batch, and never all kept."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from layerscope.errors import InputError
from layerscope.models.batches import Batch
from layerscope.models.devices import full_precision, where_float64_works
from layerscope.models.moments import MAX_POSITIONS, Arrays, FeatureMoments, TokenMoments
from layerscope.models.network import Layer, Network
from layerscope.models.pooling import content_tokens, pool


@dataclass(frozen=True)
class Collected:
    pooled: dict[str, Arrays]
    """N x D, by pooling and layer."""
    moments: dict[str, Arrays] = field(default_factory=dict)
    """By layer."""


def collect(
    network: Network,
    batches: Iterable[Batch],
    poolings: Sequence[str],
    samples: int,
    moments: bool = False,
    where: str = "the model",
) -> Collected:
    """`samples` must be exact if `moments` are wanted; otherwise it is only a first guess."""
    sums = {
        (p, layer.name): np.zeros((samples, layer.width), np.float32)
        for p in poolings
        for layer in network.layers
    }
    counts, total = np.zeros(samples, np.float32), 0
    streams: dict[str, FeatureMoments | TokenMoments] = {}
    pending: dict[tuple[str, str], torch.Tensor] = {}

    def reduce(layer: Layer, tokens: torch.Tensor) -> None:
        for pooling in poolings:
            pending[pooling, layer.name] = pool(pooling, layer, tokens, batch)
        if not moments or (layer.tokens == 1 and not network.text):
            return
        if network.text or layer.tokens > MAX_POSITIONS:
            tokens = (
                tokens[content_tokens(layer, tokens, batch)]
                if network.text
                else tokens.flatten(0, 1)
            )
        tokens = where_float64_works(tokens)
        if layer.name not in streams and len(tokens):
            streams[layer.name] = (
                TokenMoments(tokens, samples) if tokens.ndim == 3 else FeatureMoments(tokens)
            )
        if len(tokens):
            streams[layer.name].add(tokens)

    with network.watching(reduce), torch.no_grad(), full_precision(network.parameter.device):
        for batch in batches:
            pending.clear()
            network.call(batch)
            for _, name in sums.keys() - pending.keys():
                raise InputError(f"{where}: the layer {name} did not run on every batch.")
            total = max(total, int(batch.index.max()) + 1)
            if total > len(counts):
                counts = _grown(counts, total)
                for key in sums:
                    sums[key] = _grown(sums[key], total)
            np.add.at(counts, batch.index, 1)
            for key, vectors in pending.items():  # after the pass, so that a GPU never waits in it
                values = vectors.cpu().numpy()
                if not np.isfinite(values).all():
                    raise InputError(
                        f"{where}, layer {key[1]}: the activations hold NaN or infinity."
                    )
                if batch.marks is None:
                    sums[key][batch.index] = values
                else:
                    np.add.at(sums[key], batch.index, values)
        reduced = {name: stream.result() for name, stream in streams.items()}
    pooled: dict[str, Arrays] = {pooling: {} for pooling in poolings}
    for (pooling, name), summed in sums.items():
        pooled[pooling][name] = np.divide(summed[:total], counts[:total, None], out=summed[:total])
    return Collected(pooled, reduced)


def _grown(buffer: np.ndarray, least: int) -> np.ndarray:
    grown = np.zeros((2 * least, *buffer.shape[1:]), buffer.dtype)  # untouched pages cost nothing
    grown[: len(buffer)] = buffer
    return grown

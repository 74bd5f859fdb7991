"""Where does each block attend? Entropy is 1 for attention that is spread evenly, and 0 for
attention on one token. Each chance level is the value for even attention over the keys that the
block's own mask leaves visible, such as a sliding window.

    entropy        the entropy of a query's weights, divided by log(number of visible keys)
    sparsity       the share of visible keys that get under a tenth of an even share
    distance       between query and key, in patches or tokens, without class tokens
    first_token    the weight on token 0: the class token, or a text's first token
    sink           the weight on whichever token gets the most
    head_likeness  the mean cosine between the attention maps of two heads
    rollout        how much each input token contributes to the output (Abnar and Zuidema, 2020)

Each of the first five is a mean over queries, samples and heads, and `head_<name>` gives it for
each head. Rollout multiplies the blocks' mean maps, each averaged with the identity. The weights
are those that the model really applies, even in a fused kernel. The metric follows section 7.3 of
TGO-II. Each block must attend once, with all heads in one softmax over all its tokens. So it does
not apply to convolutional nets, windowed attention, attention sinks or one module for each head.

Patches lie on the grid of the convolution that made them. If there is no such grid, those of an
image are taken to be square, and any other tokens to lie on a line.
"""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch.nn import functional as F

from layerscope.metrics.interface.declaration import (
    Figure,
    Metric,
    ModelSettings,
    by_checkpoint,
    by_layer,
)
from layerscope.metrics.interface.sample_means import SampleMeans
from layerscope.metrics.interface.view import Row, row
from layerscope.models.grids import Grids
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.network import Layer
from layerscope.models.padding import DECODER
from layerscope.models.pooling import real_tokens
from layerscope.models.watching_attention import Attention, require_attention, watching_attention


class Settings(ModelSettings):
    examples: int = Field(6, ge=1, le=32)
    """For how many samples the rollout is computed."""


METRIC = Metric(
    __name__,
    "model",
    (
        by_layer(
            "attention_by_layer",
            entropy="Entropy (0 to 1)",
            sparsity="Sparsity",
            distance="Mean distance",
            first_token="Weight on the first token",
            sink="Weight on the top token",
            head_likeness="Similarity of heads",
        ),
        by_checkpoint("attention_by_epoch", entropy="Entropy (0 to 1)", distance="Mean distance"),
        Figure(
            "attention_heads",
            "heatmaps.heads",
            "Each head's entropy, distance and weight on its top token, at the last checkpoint.",
        ),
        Figure(
            "attention_rollout",
            "heatmaps.rollout",
            "How much each input token contributes to the output (attention rollout).",
            reads="images",
        ),
    ),
    Settings,
    needs=("model", "samples"),
    checks=("attention",),
)


def measure(measured: MeasuredModel, samples: int, examples: int) -> Iterator[Row]:
    require_attention(measured.reading, measured.samples, "attention")
    network, means = measured.network, SampleMeans()
    rollouts: list[Row] = []
    flow: torch.Tensor | None = None

    def reduce(block: Layer, attention: Attention) -> None:
        nonlocal flow
        weights, visible = attention
        if not (real := real_tokens(block, weights[:, 0], batch)[0]).all():
            # Some models attend to their padding, or to tokens that they append.
            weights, visible = (x[..., real, :][..., real] for x in attention)
            weights = weights / weights.sum(3, keepdim=True)
        if (size := len(visible)) < 2:
            return
        causal = network.causal or block.half == DECODER
        count = size - (block.added if causal else block.prefix)
        places = grids.places(count).to(weights.device)
        own, even = (
            per_head(w, visible, torch.cdist(places, places))
            for w in (weights, (visible / visible.sum(1, keepdim=True))[None, None])
        )
        for name, values in own.items():
            means.add(block.name, name, values.mean(1), even[name][0])
            for head, column in enumerate(values.cpu().T, 1):
                means.add(block.name, f"head_{name}", column, head=head)
        if weights.shape[1] > 1:
            means.add(block.name, "head_likeness", likeness(weights))
        if len(drawn) and block.half != DECODER:
            step = (weights[drawn].mean(1) + torch.eye(size, device=weights.device)) / 2
            flow = step if flow is None or flow.shape != step.shape else step @ flow.to(step.device)

    for batch in measured.unpadded(samples):
        drawn, flow = np.flatnonzero(batch.index < examples).tolist(), None
        grids = Grids(network, batch)
        with grids.watching(), watching_attention(network, batch, reduce), torch.no_grad():
            network.call(batch)
        if flow is not None:
            rollouts += [
                each
                for i, matrix in zip(batch.index[drawn], flow, strict=True)
                for each in rollout(measured, grids, int(i), matrix)
            ]
    names = {block.name for block in measured.blocks}  # the rollout needs every block
    yield from (each for each in means.rows() if each["layer"] in names)
    yield from sorted(rollouts, key=lambda each: each["example"])


def per_head(
    weights: torch.Tensor, visible: torch.Tensor, distances: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Each statistic of the attention weights, by name, as samples x heads.

    `weights` is samples x heads x queries x keys. `visible` marks the keys that each query may
    attend to, and `distances` says how far each key lies from each query.
    """
    chooses = visible.sum(1) > 1  # a causal model's first query has no choice
    w, keys = weights[:, :, chooses], visible[chooses].sum(1)
    has_place = chooses[-len(distances) :]
    placed = weights[:, :, -len(distances) :, -len(distances) :][:, :, has_place]
    received = w.mean(2)
    return {
        "entropy": (-(w * w.clamp_min(1e-30).log()).sum(3) / keys.log()).mean(2),
        "sparsity": (1 - (w >= 0.1 / keys[:, None]).sum(3) / keys).mean(2),
        "distance": ((placed * distances[has_place]).sum(3) / placed.sum(3)).nanmean(2),
        "first_token": received[..., 0],
        "sink": received.amax(2),
    }


def likeness(weights: torch.Tensor) -> torch.Tensor:
    heads = weights.shape[1]
    return (F.normalize(weights.flatten(2), dim=2).sum(1).square().sum(1) - heads) / (
        heads * (heads - 1)
    )


def rollout(
    measured: MeasuredModel, grids: Grids, example: int, flow: torch.Tensor
) -> Iterator[Row]:
    network = measured.network
    last = [block for block in network.blocks if block.half != DECODER][-1]
    shares = flow[-1] if network.causal else flow[0] if network.has_class_token else flow.mean(0)
    shares = shares[last.added :]
    keys = {
        "layer": last.name,
        "example": example,
        "sample_id": measured.samples.ids[example],
    }
    places = grids.places(len(shares))
    is_image = places.shape[1] == 2 and not network.sequence
    for position, share in enumerate(shares.tolist()):
        line, column = places[position].tolist() if is_image else (None, position)
        yield row("rollout", share, row=line, column=column, **keys)

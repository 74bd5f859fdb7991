"""Where does each block attend? Entropy is 1 for attention that is spread evenly, and 0 for
attention on one token. Each chance level is the value for even attention.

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
TGO-II, and does not apply to convolutional nets or windowed attention.
"""

from collections.abc import Iterator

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
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.network import Layer
from layerscope.models.watching_attention import require_attention, watching_attention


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

    def reduce(block: Layer, weights: torch.Tensor) -> None:
        nonlocal flow
        size = weights.shape[-1]
        prefix = 0 if network.causal else block.prefix
        visible = (
            weights.new_ones(size, size).tril() if network.causal else weights.new_ones(size, size)
        )
        places = measured.places(size - prefix)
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
        if len(drawn):
            step = (weights[: len(drawn)].mean(1) + torch.eye(size, device=weights.device)) / 2
            flow = step if flow is None or flow.shape != step.shape else step @ flow

    for batch in measured.unpadded(samples):
        drawn, flow = batch.index[batch.index < examples], None
        if network.text and batch.mask is not None and batch.mask.shape[1] < 2:
            continue
        with watching_attention(network, reduce), torch.no_grad():
            network.call(batch)
        if flow is not None:
            rollouts += [
                each
                for i, matrix in zip(drawn, flow, strict=True)
                for each in rollout(measured, int(i), matrix)
            ]
    yield from means.rows()
    yield from rollouts


def per_head(
    weights: torch.Tensor, visible: torch.Tensor, distances: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Each statistic of the attention weights, by name, as samples x heads.

    `weights` is samples x heads x queries x keys. `visible` marks the keys that each query may
    attend to, and `distances` says how far each key lies from each query.
    """
    first = int(visible[0].sum() == 1)  # a causal model's first query has no choice
    w, keys = weights[:, :, first:], visible[first:].sum(1)
    placed = weights[:, :, -len(distances) :, -len(distances) :][:, :, first:]
    received = w.mean(2)
    return {
        "entropy": (-(w * w.clamp_min(1e-30).log()).sum(3) / keys.log()).mean(2),
        "sparsity": (1 - (w >= 0.1 / keys[:, None]).sum(3) / keys).mean(2),
        "distance": ((placed * distances[first:]).sum(3) / placed.sum(3)).nanmean(2),
        "first_token": received[..., 0],
        "sink": received.amax(2),
    }


def likeness(weights: torch.Tensor) -> torch.Tensor:
    heads = weights.shape[1]
    return (F.normalize(weights.flatten(2), dim=2).sum(1).square().sum(1) - heads) / (
        heads * (heads - 1)
    )


def rollout(measured: MeasuredModel, example: int, flow: torch.Tensor) -> Iterator[Row]:
    network = measured.network
    shares = flow[-1] if network.causal else flow[0] if network.has_class_token else flow.mean(0)
    shares = shares if network.text else shares[network.blocks[-1].prefix :]
    keys = {
        "layer": network.blocks[-1].name,
        "example": example,
        "sample_id": measured.samples.ids[example],
    }
    for share, (line, column) in zip(
        shares.tolist(), measured.places(len(shares)).tolist(), strict=True
    ):
        yield row("rollout", share, row=None if network.text else line, column=column, **keys)

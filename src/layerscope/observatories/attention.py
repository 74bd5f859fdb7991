"""Where attention goes (TGO-II, section 7.3), from the weights that the model really applies.

Each statistic is a mean over queries and samples: per head as `head_<name>`, and over heads.

    entropy        of a query's weights, over the most that its visible keys allow
    sparsity       the share of visible keys that get under a tenth of an even share
    distance       between query and key, in patches or words; class tokens are left out
    first_token    the weight on token 0: the class token, or a text's first
    sink           the weight on whichever token gets most
    head_likeness  the mean cosine between two heads' maps

Chance is uniform attention. `rollout` (Abnar and Zuidema, 2020) multiplies the blocks' mean
maps, each averaged with the identity, and reads the row that the model's output comes from.
"""

from collections.abc import Iterator

import torch
from torch.nn import functional as F

from layerscope.measuring import Row, row
from layerscope.models.network import Layer
from layerscope.models.subject import Subject
from layerscope.models.tally import Tally
from layerscope.models.watching_attention import require_attention, watching_attention


def observe(subject: Subject, samples: int, examples: int) -> Iterator[Row]:
    require_attention(subject.reading, subject.samples, "attention")
    network, tally = subject.network, Tally()
    rollouts: list[Row] = []
    flow: torch.Tensor | None = None

    def reduce(block: Layer, weights: torch.Tensor) -> None:
        nonlocal flow
        size = weights.shape[-1]
        prefix = 0 if network.causal else block.prefix
        visible = (
            weights.new_ones(size, size).tril() if network.causal else weights.new_ones(size, size)
        )
        places = subject.places(size - prefix)
        own, even = (
            per_head(w, visible, torch.cdist(places, places))
            for w in (weights, (visible / visible.sum(1, keepdim=True))[None, None])
        )
        for name, values in own.items():
            tally.add(block.name, name, values.mean(1), even[name][0])
            for head, column in enumerate(values.cpu().T, 1):
                tally.add(block.name, f"head_{name}", column, head=head)
        if weights.shape[1] > 1:
            tally.add(block.name, "head_likeness", likeness(weights))
        if len(drawn):
            step = (weights[: len(drawn)].mean(1) + torch.eye(size, device=weights.device)) / 2
            flow = step if flow is None or flow.shape != step.shape else step @ flow

    for batch in subject.unpadded(samples):
        drawn, flow = batch.index[batch.index < examples], None
        if network.text and batch.mask is not None and batch.mask.shape[1] < 2:
            continue
        with watching_attention(network, reduce), torch.no_grad():
            network.call(batch)
        if flow is not None:
            rollouts += [
                each
                for i, matrix in zip(drawn, flow, strict=True)
                for each in rollout(subject, int(i), matrix)
            ]
    yield from tally.rows()
    yield from rollouts


def per_head(
    weights: torch.Tensor, visible: torch.Tensor, distances: torch.Tensor
) -> dict[str, torch.Tensor]:
    """From samples x heads x queries x keys to samples x heads."""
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


def rollout(subject: Subject, example: int, flow: torch.Tensor) -> Iterator[Row]:
    network = subject.network
    shares = flow[-1] if network.causal else flow[0] if network.has_class_token else flow.mean(0)
    shares = shares if network.text else shares[network.blocks[-1].prefix :]
    keys = {
        "layer": network.blocks[-1].name,
        "example": example,
        "sample_id": subject.samples.ids[example],
    }
    for share, (line, column) in zip(
        shares.tolist(), subject.places(len(shares)).tolist(), strict=True
    ):
        yield row("rollout", share, row=None if network.text else line, column=column, **keys)

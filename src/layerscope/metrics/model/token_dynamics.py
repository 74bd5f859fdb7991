"""How do the tokens of one sample relate to one another, and how do they move through the layers? A
`token_cosine` near 1 means that the tokens have become alike. A drift near 0 means that they stayed
put.

    token_cosine          the mean cosine between two tokens
    layer_drift           1 minus the cosine of a token with itself in the layer before
    checkpoint_drift      the same, with the checkpoint that was measured before
    neighbourhood         the share of a token's nearest tokens that it also had in the layer before
    local_dimension       the maximum-likelihood dimension of the distinct tokens
    outsized_share        the share of all tokens that are over ten times the median length
    coupling_at_distance  the Pearson correlation of two tokens, by their distance apart
    trajectory            the first sample's normalised tokens, in one PCA of all layers together

Each value is a mean over samples. Chance levels, where given, are computed by pairing tokens from
two different samples. Among equal tokens, such as blank patches, the earlier one counts as the
nearer. The metric follows section 7.2 of TGO-II.
"""

import math
from collections.abc import Iterator

import torch
from torch.nn import functional as F

from layerscope.layers import evenly
from layerscope.metrics.interface.declaration import (
    Figure,
    Metric,
    ModelSettings,
    by_checkpoint,
    by_layer,
)
from layerscope.metrics.interface.sample_means import SampleMeans
from layerscope.metrics.interface.view import Row, row
from layerscope.models.batches import Batch
from layerscope.models.devices import where_float64_works
from layerscope.models.grids import Grids
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.moments import MAX_POSITIONS
from layerscope.models.network import Layer, Network
from layerscope.models.pooling import real_tokens
from layerscope.numerics.arrays import OUTLIER_LENGTH, centred
from layerscope.numerics.principal import plane

METRIC = Metric(
    __name__,
    "model",
    (
        by_layer(
            "token_dynamics_by_layer",
            token_cosine="Cosine between tokens",
            layer_drift="Drift from the layer before",
            checkpoint_drift="Drift between checkpoints",
            neighbourhood="Share of neighbours kept",
            local_dimension="Local dimension",
            outsized_share="Share of outlier tokens",
        ),
        by_checkpoint(
            "token_dynamics_by_epoch",
            token_cosine="Cosine between tokens",
            checkpoint_drift="Drift between checkpoints",
        ),
        Figure(
            "coupling_by_distance",
            "curves.by_distance",
            "Correlation between two tokens against their distance, in the image or the text.",
            shows=("coupling_at_distance",),
        ),
        Figure(
            "token_trajectories",
            "scatter.trajectories",
            "The paths of one sample's tokens through the layers, in one projection.",
        ),
    ),
    ModelSettings,
    needs=("model", "samples"),
)

NEIGHBOURS = 5
FARTHEST = 32
TRACED_TOKENS = 16


def measure(measured: MeasuredModel, samples: int) -> Iterator[Row]:
    means, previous = SampleMeans(), measured.previous
    traced: dict[str, torch.Tensor] = {}
    strangers: dict[str, torch.Tensor] = {}
    for batch in measured.unpadded(samples):
        earlier = layer_tokens(previous.chosen, batch) if previous else {}
        below, grids = None, Grids(measured.chosen, batch)
        with grids.watching():
            layers = layer_tokens(measured.chosen, batch)
        for layer, tokens in layers.items():
            name, x = layer.name, tokens[:, layer.prefix :]
            lengths = tokens.norm(dim=2)
            means.add(
                name,
                "outsized_share",
                (lengths > OUTLIER_LENGTH * lengths.quantile(0.5, 1, keepdim=True)).float().mean(1),
            )
            if x.shape[1] < 2:
                continue
            traced.setdefault(name, x[0].cpu())
            other = x.roll(1, 0) if len(x) > 1 else strangers.get(name, x * math.nan)
            strangers[name] = x[-1:].clone()
            means.add(
                name,
                "token_cosine",
                mean_cosine(x),
                (_mean_direction(x) * _mean_direction(other)).sum(1),
            )
            for then in (
                tokens[:, old.prefix :] for old, tokens in earlier.items() if old.name == name
            ):
                means.add(name, "checkpoint_drift", drift(x, then))
            if below is not None and below[0].shape == x.shape:
                means.add(name, "layer_drift", drift(x, below[0]))
            near = None
            if x.shape[1] <= MAX_POSITIONS:
                _add_coupling(means, name, x, other, grids.places(x.shape[1]).to(x.device))
            if NEIGHBOURS < x.shape[1] <= MAX_POSITIONS:
                near, dimension = neighbours_and_dimension(where_float64_works(x))
                means.add(name, "local_dimension", dimension)
                if below is not None and below[1] is not None and below[1].shape == near.shape:
                    kept = (near[..., None] == below[1][..., None, :]).any(3).float().mean((1, 2))
                    means.add(name, "neighbourhood", kept, NEIGHBOURS / (x.shape[1] - 1))
            below = x, near
    yield from means.rows()
    yield from trajectories(traced)


def layer_tokens(network: Network, batch: Batch) -> dict[Layer, torch.Tensor]:
    """Each layer's real tokens. The samples of the batch must be equally long."""
    found: dict[Layer, torch.Tensor] = {}

    def keep(layer: Layer, tokens: torch.Tensor) -> None:
        real = real_tokens(layer, tokens, batch)[0]
        found[layer] = tokens[:, real].to(batch.main.device, torch.float32)

    network.visit(batch, keep)
    return found


def _mean_direction(x: torch.Tensor) -> torch.Tensor:
    return F.normalize(x, dim=2).mean(1)


def mean_cosine(x: torch.Tensor) -> torch.Tensor:
    unit, count = F.normalize(x, dim=2), x.shape[1]
    return (unit.sum(1).square().sum(1) - unit.square().sum((1, 2))) / (count * (count - 1))


def drift(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return 1 - F.cosine_similarity(x, y, dim=2).mean(1)


def neighbours_and_dimension(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    y = x.double() - x.double().mean(1, keepdim=True)
    distances = torch.cdist(y, y)
    largest = distances.amax((1, 2), keepdim=True)
    positions = torch.arange(x.shape[1], device=x.device)
    first_copy = (distances <= 1e-6 * largest).byte().argmax(2)
    repeated = first_copy < positions
    # Of equal tokens the earlier is nearer. Left to rounding, the choice would vary by device.
    distances = distances.take_along_dim(first_copy[:, None], 2)
    distances.diagonal(dim1=1, dim2=2).fill_(math.inf)
    near = (distances + 1e-14 * largest * positions).topk(NEIGHBOURS, largest=False).indices
    radii = (
        distances.masked_fill(repeated[:, None], math.inf).topk(NEIGHBOURS, largest=False).values
    )
    inverses = (radii[..., -1:] / radii[..., :-1]).log().mean(2).masked_fill(repeated, 0)
    enough = (~repeated).sum(1) > NEIGHBOURS
    return near, ((~repeated).sum(1) / inverses.sum(1)).where(enough, math.nan)


def _add_coupling(
    means: SampleMeans, name: str, x: torch.Tensor, other: torch.Tensor, places: torch.Tensor
) -> None:
    def by_distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        a, b = (
            F.normalize(each - each.mean(2, keepdim=True), dim=2)
            for each in (a, b[:, : a.shape[1]])
        )
        bins = (
            torch.cdist(places, places[: b.shape[1]])
            .round()
            .long()
            .flatten()
            .clamp(max=FARTHEST + 1)
        )
        sums = a.new_zeros(len(a), FARTHEST + 2).index_add(1, bins, (a @ b.mT).flatten(1))
        return (sums / bins.bincount(minlength=FARTHEST + 2)).cpu()

    own, chance = by_distance(x, x), by_distance(x, other)
    for distance in range(1, FARTHEST + 1):
        if not own[0, distance].isnan():
            means.add(
                name,
                "coupling_at_distance",
                own[:, distance],
                chance[:, distance],
                distance=distance,
            )


def trajectories(traced: dict[str, torch.Tensor]) -> Iterator[Row]:
    alike = {name: x for name, x in traced.items() if x.shape == list(traced.values())[-1].shape}
    if len(alike) > 1:
        stacked = F.normalize(torch.stack(list(alike.values())), dim=2)
        positions = evenly(range(stacked.shape[1]), TRACED_TOKENS)
        points = plane(centred(stacked[:, positions].flatten(0, 1).numpy())).reshape(
            len(alike), -1, 2
        )
        for name, layer in zip(alike, points, strict=True):
            yield from (
                row("trajectory", x, y=y, layer=name, position=p)
                for p, (x, y) in zip(positions, layer, strict=True)
            )

"""Covariances over tokens, accumulated batch by batch on the model's device."""

import math

import numpy as np
import torch

from layerscope.models.batches import Batch
from layerscope.models.devices import where_float64_works
from layerscope.models.network import Layer
from layerscope.models.pooling import content_tokens
from layerscope.numerics.coupling import (
    TokenSums,
    add_square,
    centred_scatter,
    coupling,
    covariance_parts,
    expected_magnitude,
    from_pilot,
    mirrored,
)
from layerscope.numerics.intervals import jackknife_margin

MAX_POSITIONS = 1400
GROUPS = 8
KEPT_IMAGES = 16
type Arrays = dict[str, np.ndarray]


class Covariances:
    """The moments of every layer. Positions are compared only if all samples have the same."""

    def __init__(self, samples: int, have_one_shape: bool) -> None:
        self.samples, self.have_one_shape = samples, have_one_shape
        self._streams: dict[str, FeatureMoments | TokenMoments] = {}

    def add(self, layer: Layer, tokens: torch.Tensor, batch: Batch) -> None:
        if layer.tokens == 1 and not batch.is_text:
            return
        if batch.masks:
            tokens = tokens[content_tokens(layer, tokens, batch)]
        elif layer.tokens > MAX_POSITIONS or not self.have_one_shape:
            tokens = tokens.flatten(0, 1)
        if len(tokens := where_float64_works(tokens)):
            if layer.name not in self._streams:
                self._streams[layer.name] = (
                    TokenMoments(tokens, self.samples)
                    if tokens.ndim == 3
                    else FeatureMoments(tokens)
                )
            self._streams[layer.name].add(tokens)

    def result(self) -> dict[str, Arrays]:
        return {name: stream.result() for name, stream in self._streams.items()}


class FeatureMoments:
    """The D x D covariance of tokens that have no common positions, as in text."""

    def __init__(self, first: torch.Tensor) -> None:
        self.pilot = first.float().mean(0)
        self.count, width = 0, first.shape[1]
        self.sum = first.new_zeros(width, dtype=torch.float64)
        self.squares = first.new_zeros((width, width), dtype=torch.float64)

    def add(self, tokens: torch.Tensor) -> None:
        y = tokens - self.pilot
        self.count += len(y)
        self.sum += y.sum(0)
        add_square(self.squares, y.T)

    def result(self) -> Arrays:
        scatter = mirrored(self.squares) - torch.outer(self.sum, self.sum) / self.count
        return {"feature_covariance": (scatter / (self.count - 1)).float().cpu().numpy()}


class TokenMoments:
    """For images: the feature covariance, and the T x T token covariance under both centrings.

    Consecutive groups of images are summed apart, for a jackknife. A few images are kept whole,
    to learn how much the product of tokens from two different images varies.
    """

    def __init__(self, first: torch.Tensor, samples: int) -> None:
        width = first.shape[2]
        # The median keeps a token that is the same in every image at exactly zero.
        # `median` itself is refused on a GPU when deterministic algorithms are asked for.
        self.pilot = first[:9].float().sort(0).values[len(first[:9]) // 2].clone()
        self.per_group, self.seen = math.ceil(samples / GROUPS), 0
        groups = math.ceil(samples / self.per_group)
        self.counts = [0] * groups
        self.groups = [TokenSums.empty(self.pilot) for _ in range(groups)]
        self.features = first.new_zeros((width, width), dtype=torch.float64)
        self.kept: list[torch.Tensor] = []

    def add(self, tokens: torch.Tensor) -> None:
        while len(tokens):
            group, used = divmod(self.seen, self.per_group)
            part, tokens = tokens[: self.per_group - used], tokens[self.per_group - used :]
            y = from_pilot(part, self.pilot)
            add_square(self.features, y.flatten(0, 1).T)
            self.groups[group].add(y)
            self.counts[group] += len(part)
            if self.seen < KEPT_IMAGES:
                self.kept.append(y[:, : KEPT_IMAGES - self.seen].transpose(0, 1).clone())
            self.seen += len(part)

    def result(self) -> Arrays:
        (size, width), count = self.pilot.shape, self.seen
        counts = self.features.new_tensor(self.counts)[:, None, None]

        def mean_of(name: str) -> torch.Tensor:
            """The mean of this moment over all images, then with each group of them left out."""
            sums = torch.stack([getattr(group, name) for group in self.groups])
            total = sums.sum(0, keepdim=True)
            return torch.cat([total / count, (total - sums) / (count - counts)])

        means = TokenSums(*map(mean_of, ("tokens", "products", "offsets")))
        shift = means.tokens[0]
        between = self.pilot + shift - (self.pilot + shift).mean(0)
        scatter = mirrored(self.features) + count * (between.T @ between - shift.T @ shift)
        arrays = {"feature_covariance": (scatter / (count * size - 1)).float().cpu().numpy()}

        kept = torch.cat(self.kept) - (shift - shift.mean(1, keepdim=True)).float()
        # A root mean square of n values falls short by a factor of about 1 - 1 / (4 n).
        crossed = (kept @ kept.roll(1, 0).mT).double().square().mean(0) * (1 + 1 / (2 * len(kept)))
        for center in ("features", "tokens"):
            mean, varying = covariance_parts(self.pilot, means, center)
            fixed = mean @ mean.mT
            independent = centred_scatter(varying[0].diagonal().diag(), center)
            mixed = (mean[0].float() @ kept.mT).double().square().mean(0)
            residual = centred_scatter(varying, center)
            arrays[f"{center}/covariance"] = (
                ((fixed[0] + residual[0]) / (width - 1)).float().cpu().numpy()
            )
            arrays |= _summary(
                f"{center}/coupling",
                fixed + residual,
                fixed[0] + independent,
                (crossed + mixed + mixed.T) / count,
            )
            arrays |= _summary(
                f"{center}/coupling_residual", residual, independent, crossed / count
            )
        return arrays


def _summary(
    name: str, matrices: torch.Tensor, by_chance: torch.Tensor, variance: torch.Tensor
) -> Arrays:
    """Coupling, its margin, and its mean if each position came from a different image."""
    values = coupling(matrices).cpu().numpy()
    chance = coupling(expected_magnitude(by_chance, variance.sqrt().fill_diagonal_(0)))
    found = np.array([values[0], jackknife_margin(values[1:]), float(chance)])
    return {name: found, f"{name}_left_out": values[1:]}

"""Covariances over tokens, accumulated batch by batch on the model's device.

Tokens are taken relative to a pilot, the first batch's mean, before any product. Products run in
float32 and are summed in float64, and the means are put back in float64 at the end.
"""

import math
from functools import partial

import numpy as np
import torch

from layerscope.numerics.coupling import coupling, expected_magnitude
from layerscope.numerics.intervals import jackknife_margin

MAX_POSITIONS = 1400
GROUPS = 8
KEPT_IMAGES = 16
Arrays = dict[str, np.ndarray]


def _add_square(total: torch.Tensor, x: torch.Tensor) -> None:
    """Add the lower blocks of x x^T; `_mirrored` completes them. That saves 40% of the work."""
    step = len(x) if x.is_cuda or len(x) < 128 else -(-len(x) // 96) * 16
    for start in range(0, len(x), step):
        total[start:, start : start + step] += x[start:] @ x[start : start + step].T


def _mirrored(lower: torch.Tensor) -> torch.Tensor:
    return lower.tril() + lower.tril(-1).mT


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
        _add_square(self.squares, y.T)

    def result(self) -> Arrays:
        scatter = _mirrored(self.squares) - torch.outer(self.sum, self.sum) / self.count
        return {"feature_covariance": (scatter / (self.count - 1)).float().cpu().numpy()}


class TokenMoments:
    """For images: the feature covariance, and the T x T token covariance under both centrings.

    Consecutive groups of images are summed apart, for a jackknife. A few images are kept whole,
    to learn how much the product of tokens from two different images varies.
    """

    def __init__(self, first: torch.Tensor, samples: int) -> None:
        _, size, width = first.shape
        # The median keeps a token that is the same in every image at exactly zero.
        # `median` itself is refused on a GPU when deterministic algorithms are asked for.
        self.pilot = first[:9].float().sort(0).values[len(first[:9]) // 2].clone()
        self.per_group, self.seen = math.ceil(samples / GROUPS), 0
        groups = math.ceil(samples / self.per_group)
        zeros = partial(torch.zeros, dtype=torch.float64, device=first.device)
        self.counts, self.sums = zeros(groups, 1, 1), zeros(groups, size, width)
        self.features = zeros(width, width)
        self.products = zeros(groups, size, size)
        self.offsets = zeros(groups, size, size)
        self.kept: list[torch.Tensor] = []

    def add(self, tokens: torch.Tensor) -> None:
        while len(tokens):
            group, used = divmod(self.seen, self.per_group)
            part, tokens = tokens[: self.per_group - used], tokens[self.per_group - used :]
            count, size, width = part.shape
            # Position first, so that both sums below are single products of the same memory.
            y = torch.sub(
                part.transpose(0, 1),
                self.pilot[:, None],
                out=self.pilot.new_empty(size, count, width),
            )
            self.counts[group] += count
            self.sums[group] += y.sum(1)
            _add_square(self.features, y.view(-1, width).T)
            offsets = y.mean(2, keepdim=True)
            y -= offsets
            _add_square(self.products[group], y.view(size, -1))
            self.offsets[group] += width * offsets[..., 0] @ offsets[..., 0].T
            if self.seen < KEPT_IMAGES:
                self.kept.append(y[:, : KEPT_IMAGES - self.seen].transpose(0, 1).clone())
            self.seen += count

    def result(self) -> Arrays:
        (size, width), count = self.pilot.shape, self.seen
        shift = self.sums.sum(0) / count
        between = self.pilot + shift - (self.pilot + shift).mean(0)
        scatter = _mirrored(self.features) + count * (between.T @ between - shift.T @ shift)
        arrays = {"feature_covariance": (scatter / (count * size - 1)).float().cpu().numpy()}

        def means(sums: torch.Tensor) -> torch.Tensor:
            """Over all images, then with each group left out."""
            total = sums.sum(0, keepdim=True)
            return torch.cat([total / count, (total - sums) / (count - self.counts)])

        shifts, products = means(self.sums), means(_mirrored(self.products))
        level = shifts - shifts.mean(2, keepdim=True)
        kept = torch.cat(self.kept) - level[0].float()
        # A root mean square of n values falls short by a factor of about 1 - 1 / (4 n).
        crossed = (kept @ kept.roll(1, 0).mT).double().square().mean(0) * (1 + 1 / (2 * len(kept)))
        for center, axis in (("features", 2), ("tokens", 1)):
            mean = self.pilot + shifts
            mean = mean - mean.mean(axis, keepdim=True)
            if center == "features":
                varying, around = products - level @ level.mT, _same
            else:
                varying = products + means(self.offsets) - shifts @ shifts.mT
                around = _across_tokens
            fixed, independent = mean @ mean.mT, around(varying[0].diagonal().diag())
            mixed = (mean[0].float() @ kept.mT).double().square().mean(0)
            residual = around(varying)
            arrays[f"{center}/covariance"] = (
                ((fixed[0] + residual[0]) / (width - 1)).float().cpu().numpy()
            )
            arrays[f"{center}/coupling"] = _summary(
                fixed + residual, fixed[0] + independent, (crossed + mixed + mixed.T) / count
            )
            arrays[f"{center}/coupling_residual"] = _summary(residual, independent, crossed / count)
        return arrays


def _same(matrices: torch.Tensor) -> torch.Tensor:
    return matrices


def _across_tokens(matrices: torch.Tensor) -> torch.Tensor:
    rows = matrices - matrices.mean(-1, keepdim=True)
    return rows - rows.mean(-2, keepdim=True)


def _summary(matrices: torch.Tensor, by_chance: torch.Tensor, variance: torch.Tensor) -> np.ndarray:
    """Coupling, its margin, and its mean if each position came from a different image."""
    values = coupling(matrices).cpu().numpy()
    chance = coupling(expected_magnitude(by_chance, variance.sqrt().fill_diagonal_(0)))
    return np.array([values[0], jackknife_margin(values[1:]), float(chance)])

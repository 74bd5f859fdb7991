"""The loss around a checkpoint (TGO-II, section 7.4), on the probe set, in evaluation mode.

gradient_norm       of the mean gradient: for each block, and with no layer for the whole
gradient_alignment  the mean cosine between the gradients of two batches
noise_scale         tr(covariance of a sample's gradient) / |gradient|^2 (McCandlish et al., 2018)
hessian_eigenvalue  the largest, by `rank`; the interval is the spread over batches along it
hessian_trace       by Hutchinson's estimator
hessian_density     Lanczos nodes, each with its `weight`
path_loss           on the straight line from the checkpoint before (`x` = 0) to this (1)
slice_loss          on a plane of two random, filter-normalised directions (Li et al., 2018)
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.measuring import Row, row
from layerscope.models.objective import objective
from layerscope.models.subject import LONGEST_TEXT, Subject
from layerscope.numerics import curvature
from layerscope.numerics.intervals import Estimate, mean_of

TOKENS_PER_BATCH = 1024
"""A second derivative holds several times the memory of a forward pass."""
SLICE_RADIUS = 0.5


class Surface:
    """The mean loss of some samples, as a function of the model's parameters."""

    def __init__(self, subject: Subject, samples: int, batches: int) -> None:
        size = min(samples, len(subject.samples)) // batches
        if not size:
            raise InputError(f"optimization: {batches} batches need at least as many samples.")
        self.subject, self.goal = subject, objective(subject)
        self.whole = subject.samples[: batches * size].cut(LONGEST_TEXT)
        self.parts = [self.whole[i * size : (i + 1) * size] for i in range(batches)]
        self.parameters = list(subject.loaded.module.requires_grad_().parameters())
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.bar = tqdm(desc="optimization", unit=" passes", delay=10, mininterval=2)

    def _losses(self, samples: Samples) -> Iterator[torch.Tensor]:
        budget = TOKENS_PER_BATCH * (8 if self.parameters[0].is_cuda else 1)
        for batch in self.subject.reading.batches(samples, budget):
            yield self.goal.score(batch, samples)[0].sum() / len(samples)
            self.bar.update()

    def _derivatives(self, of: Any, **options: Any) -> Sequence[torch.Tensor]:
        return torch.autograd.grad(of, self.parameters, materialize_grads=True, **options)

    def _pieces(self, vector: torch.Tensor) -> list[torch.Tensor]:
        pieces = zip(vector.split(self.sizes), self.parameters, strict=True)
        return [piece.view_as(parameter).to(parameter.dtype) for piece, parameter in pieces]

    def _summed(
        self, samples: Samples, derive: Callable[[torch.Tensor], Sequence[torch.Tensor]]
    ) -> torch.Tensor:
        """In place: on a large model, copies of the parameters cost more than the products."""
        total = torch.zeros(sum(self.sizes), device=self.subject.device)
        for loss in self._losses(samples):
            for piece, derivative in zip(total.split(self.sizes), derive(loss), strict=True):
                piece += derivative.reshape(-1)
        return total

    def gradient(self, part: Samples) -> torch.Tensor:
        return self._summed(part, self._derivatives)

    def hessian_times(self, vector: np.ndarray, part: Samples | None = None) -> np.ndarray:
        direction = self._pieces(torch.as_tensor(vector.ravel(), device=self.subject.device))

        def twice(loss: torch.Tensor) -> Sequence[torch.Tensor]:
            gradient = self._derivatives(loss, create_graph=True)
            return self._derivatives(gradient, grad_outputs=direction)

        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            return self._summed(part or self.whole, twice).cpu().numpy()

    @torch.no_grad()
    def loss_at(self, point: torch.Tensor) -> float:
        home = [parameter.data for parameter in self.parameters]
        try:
            for parameter, values in zip(self.parameters, self._pieces(point), strict=True):
                parameter.data = values
            return float(sum(self._losses(self.whole)))
        finally:
            for parameter, values in zip(self.parameters, home, strict=True):
                parameter.data = values


def flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors]).float()


def observe(
    subject: Subject,
    samples: int,
    batches: int,
    eigenvalues: int,
    probes: int,
    steps: int,
    grid: int,
) -> Iterator[Row]:
    surface = Surface(subject, samples, batches)
    for each in (
        *gradients(surface),
        *hessian(surface, eigenvalues, probes, steps),
        *landscape(surface, grid),
    ):
        yield each | {"note": each["note"] or surface.goal.note}


def gradients(surface: Surface) -> Iterator[Row]:
    count, size = len(surface.parts), len(surface.parts[0])
    total = directions = torch.zeros(sum(surface.sizes), device=surface.subject.device)
    small = 0.0
    for part in surface.parts:
        gradient = surface.gradient(part)
        square = float(gradient.square().sum())
        total = total + gradient / count
        directions = directions + gradient / square**0.5
        small = small + square / count
    squares = {
        id(p): float(g.square().sum())
        for p, g in zip(surface.parameters, total.split(surface.sizes), strict=True)
    }
    for block in surface.subject.network.blocks:
        yield row(
            "gradient_norm",
            sum(squares[id(p)] for p in block.module.parameters()) ** 0.5,
            layer=block.name,
        )
    large = sum(squares.values())
    yield row("gradient_norm", large**0.5)
    yield row(
        "gradient_alignment",
        Estimate((float(directions.square().sum()) - count) / (count * (count - 1)), chance=0.0),
    )
    signal = (count * large - small) / (count - 1)
    noise = (small - large) * size * count / (count - 1)
    yield row(
        "noise_scale",
        noise / signal
        if signal > 0
        else Estimate(math.nan, note="the gradient is lost in its noise; use more samples"),
    )


def hessian(surface: Surface, eigenvalues: int, probes: int, steps: int) -> Iterator[Row]:
    size, rng = sum(surface.sizes), np.random.default_rng(0)
    _, vectors = curvature.largest(surface.hessian_times, size, eigenvalues)
    for rank, vector in enumerate(np.ascontiguousarray(vectors.T), 1):
        along = [
            np.sum(vector * surface.hessian_times(vector, part), dtype=np.float64)
            for part in surface.parts
        ]
        yield row("hessian_eigenvalue", mean_of(np.array(along)), rank=rank)
    rules = [curvature.quadrature(surface.hessian_times, size, steps, rng) for _ in range(probes)]
    yield row(
        "hessian_trace", mean_of(np.array([size * nodes @ weights for nodes, weights in rules]))
    )
    for nodes, weights in rules:
        yield from (
            row("hessian_density", node, weight=weight / probes)
            for node, weight in zip(nodes, weights, strict=True)
        )


def landscape(surface: Surface, grid: int) -> Iterator[Row]:
    parameters = [parameter.detach() for parameter in surface.parameters]
    here, previous = flat(parameters), surface.subject.previous()
    if previous and len(
        there := flat(p.detach() for p in previous.loaded.module.parameters())
    ) == len(here):
        for x in np.linspace(0, 1, grid):
            yield row(
                "path_loss",
                surface.loss_at(there.lerp(here, x)),
                x=x,
                checkpoint_b=previous.checkpoint.number,
            )
    generator = torch.Generator().manual_seed(0)

    def direction(weight: torch.Tensor) -> torch.Tensor:
        if weight.ndim < 2:
            return torch.zeros_like(weight)
        noise = torch.randn(weight.shape, generator=generator).to(weight.device).flatten(1)
        return noise * weight.flatten(1).norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)

    first, second = (flat(map(direction, parameters)) for _ in range(2))
    point = torch.empty_like(here)
    for x, y in product(np.linspace(-SLICE_RADIUS, SLICE_RADIUS, grid).tolist(), repeat=2):
        torch.add(here, first, alpha=x, out=point).add_(second, alpha=y)
        yield row("slice_loss", surface.loss_at(point), x=x, y=y)

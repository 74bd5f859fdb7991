"""What does the loss look like around a checkpoint? Large Hessian eigenvalues mean a sharp minimum.
A large noise scale means that single samples disagree about the gradient, so larger batches would
help.

    gradient_norm       the mean gradient's norm: per block, and in all where `layer` is empty
    gradient_alignment  the mean cosine between the gradients of two batches
    noise_scale         tr(covariance of gradients) / |mean gradient|^2 (McCandlish et al., 2018)
    hessian_eigenvalue  the largest ones, by `rank`; the interval is their spread over batches
    hessian_trace       by Hutchinson's estimator
    hessian_density     the spectrum as Lanczos nodes, each with its `weight`
    path_loss           on the straight line from the checkpoint before (`x` = 0) to this one (1)
    slice_loss          on a plane of two random, filter-normalised directions (Li et al., 2018)

The model is in evaluation mode. Only the eigenvalues and the trace have intervals. Each checkpoint
takes about forty Hessian-vector products. The metric follows section 7.4 of TGO-II.

The eigenvalues come from the Lanczos process of the first random vector, which goes on until they
converge. It keeps a copy of the parameters for each step in the temporary folder (`TMPDIR`): about
10 GB for GPT-2. An eigenvalue that is exactly repeated may be listed once.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.metrics.interface.declaration import AtLastCheckpoint, Figure, Metric, by_layer
from layerscope.metrics.interface.view import Row, row
from layerscope.models.lanczos import Lanczos, basis_file, dot
from layerscope.models.measured_model import LONGEST_TEXT, MeasuredModel
from layerscope.models.objective import objective
from layerscope.numerics.intervals import Estimate, mean_of


class Settings(AtLastCheckpoint):
    samples: int = Field(64, ge=4)
    """On how many of the run's samples the loss is computed."""
    batches: int = Field(4, ge=2)
    """Into how many batches they are split, to compare gradients."""
    eigenvalues: int = Field(3, ge=1, le=50)
    """How many of the Hessian's largest eigenvalues to find."""
    probes: int = Field(2, ge=2, le=1000)
    """How many random vectors estimate the Hessian's trace and spectral density."""
    steps: int = Field(12, ge=2, le=200)
    """The number of Lanczos steps for each random vector."""
    grid: int = Field(7, ge=3, le=51)
    """The number of points on the path between checkpoints, and along each side of the plane."""


METRIC = Metric(
    __name__,
    "model",
    (
        by_layer("gradient_by_layer", gradient_norm="Gradient norm"),
        Figure(
            "curvature",
            "landscape.curvature",
            "Curvature of the loss and agreement of its gradients, at each checkpoint measured.",
        ),
        Figure("hessian_density", "landscape.density", "The Hessian's spectral density."),
        Figure(
            "loss_landscape",
            "landscape.surface",
            "The loss along straight paths between checkpoints, and on a random plane through the "
            "last one.",
        ),
    ),
    Settings,
    needs=("model", "samples"),
    checks=("loss",),
)

TOKENS_PER_BATCH = 1024
"""A second derivative holds several times the memory of a forward pass."""
SLICE_RADIUS = 0.5


class Surface:
    """The mean loss of some samples, as a function of the model's parameters."""

    def __init__(self, measured: MeasuredModel, samples: int, batches: int) -> None:
        size = min(samples, len(measured.samples)) // batches
        if not size:
            raise InputError(f"optimization: {batches} batches need at least as many samples.")
        self.measured, self.goal = measured, objective(measured)
        self.whole = measured.samples[: batches * size].cut(LONGEST_TEXT)
        self.parts = [self.whole[i * size : (i + 1) * size] for i in range(batches)]
        self.parameters = list(measured.loaded.module.requires_grad_().parameters())
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.bar = tqdm(desc="optimization", unit=" passes", delay=10, mininterval=2)

    def _losses(self, samples: Samples) -> Iterator[torch.Tensor]:
        budget = TOKENS_PER_BATCH * (8 if self.parameters[0].is_cuda else 1)
        for batch in self.goal.batches(samples, budget):
            yield self.goal.score(batch, samples)[0].sum() / len(samples)
            self.bar.update()

    def _derivatives(self, of: Any, **options: Any) -> Sequence[torch.Tensor]:
        return torch.autograd.grad(of, self.parameters, materialize_grads=True, **options)

    def _pieces(self, vector: torch.Tensor) -> list[torch.Tensor]:
        pieces = zip(vector.split(self.sizes), self.parameters, strict=True)
        return [piece.view_as(parameter).to(parameter.dtype) for piece, parameter in pieces]

    def _add(self, derivatives: Sequence[torch.Tensor], total: torch.Tensor) -> None:
        for piece, derivative in zip(total.split(self.sizes), derivatives, strict=True):
            piece.view_as(derivative).add_(derivative)

    def zeros(self) -> torch.Tensor:
        return torch.zeros(sum(self.sizes), device=self.measured.device)

    def gradient(self, part: Samples) -> torch.Tensor:
        total = self.zeros()
        for loss in self._losses(part):
            self._add(self._derivatives(loss), total)
        return total

    def add_hessian_times(
        self, vector: torch.Tensor, total: torch.Tensor, part: Samples | None = None
    ) -> None:
        direction = self._pieces(vector)
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            for loss in self._losses(part or self.whole):
                # Only the gradient's graph is needed, so its values are let go.
                edges = list(map(get_gradient_edge, self._derivatives(loss, create_graph=True)))
                self._add(self._derivatives(edges, grad_outputs=direction), total)

    def curvature_along(self, vector: torch.Tensor, part: Samples) -> float:
        self.add_hessian_times(vector, image := self.zeros(), part)
        return dot(vector, image)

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


def measure(
    measured: MeasuredModel,
    samples: int,
    batches: int,
    eigenvalues: int,
    probes: int,
    steps: int,
    grid: int,
) -> Iterator[Row]:
    if any(weight.device != measured.device for weight in measured.loaded.module.parameters()):
        raise InputError("optimization: the whole model must be on one device, with no offloading.")
    surface = Surface(measured, samples, batches)
    for each in (
        *gradients(surface),
        *hessian(surface, eigenvalues, probes, steps),
        *landscape(surface, grid),
    ):
        yield each | {"note": each["note"] or surface.goal.note}


def gradients(surface: Surface) -> Iterator[Row]:
    count, size = len(surface.parts), len(surface.parts[0])
    total, directions, small = surface.zeros(), surface.zeros(), 0.0
    for part in surface.parts:
        gradient = surface.gradient(part)
        square = dot(gradient, gradient)
        total.add_(gradient, alpha=1 / count)
        directions += gradient.div_(square**0.5)
        small += square / count
    pieces = zip(surface.parameters, total.split(surface.sizes), strict=True)
    squares = {id(parameter): dot(piece, piece) for parameter, piece in pieces}
    for block in surface.measured.blocks:
        yield row(
            "gradient_norm",
            sum(squares[id(p)] for part in block.parts for p in part.module.parameters()) ** 0.5,
            layer=block.name,
        )
    large = sum(squares.values())
    yield row("gradient_norm", large**0.5)
    yield row(
        "gradient_alignment",
        Estimate((dot(directions, directions) - count) / (count * (count - 1)), chance=0.0),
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
    size, start = sum(surface.sizes), partial(Lanczos, surface.add_hessian_times, surface.zeros)
    with basis_file() as basis:
        first = start(0, basis)
        rules = [first.quadrature(steps)]
        for rank, vector in enumerate(first.largest(eigenvalues), 1):
            along = [surface.curvature_along(vector, part) for part in surface.parts]
            yield row("hessian_eigenvalue", mean_of(np.array(along)), rank=rank)
    del first, vector
    rules += [start(seed).quadrature(steps) for seed in range(1, probes)]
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
    here, previous = flat(parameters), surface.measured.previous
    there = flat(p.detach() for p in previous.loaded.module.parameters()) if previous else here[:0]
    if previous and len(there) == len(here):
        for x in np.linspace(0, 1, grid).tolist():
            yield row(
                "path_loss",
                surface.loss_at(there.lerp(here, x)),
                x=x,
                checkpoint_b=previous.number,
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

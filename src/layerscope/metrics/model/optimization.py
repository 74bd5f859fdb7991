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

The model is in evaluation mode, and all its weights count, frozen ones too. Only the eigenvalues
and the trace have intervals. Each checkpoint takes about forty Hessian-vector products. The metric
follows section 7.4 of TGO-II.

The eigenvalues come from the Lanczos process of the first random vector, which goes on until they
converge. It keeps a copy of the parameters for each step in the temporary folder (`TMPDIR`): about
10 GB for GPT-2. An eigenvalue that is exactly repeated may be listed once.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise, product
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
from layerscope.models.measured_model import MeasuredModel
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
        self.measured, self.goal = measured, objective(measured)
        self.whole = self.goal.samples(samples)
        if len(self.whole) < batches:
            raise InputError(f"optimization: {batches} batches need at least as many samples.")
        ends = np.arange(batches + 1) * len(self.whole) // batches
        self.parts = [self.whole[start:end] for start, end in pairwise(ends)]
        self.shares = np.diff(ends) / len(self.whole)
        self.parameters = [each.requires_grad_() for each in weights_of(measured.loaded.module)]
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.bar = tqdm(desc="optimization", unit=" passes", delay=10, mininterval=2)

    def _losses(self, samples: Samples) -> Iterator[torch.Tensor]:
        budget = TOKENS_PER_BATCH * (8 if self.parameters[0].is_cuda else 1)
        for batch in self.goal.batches(samples, budget):
            yield self.goal.score(batch, samples)[0].sum() / len(samples)
            self.bar.update()

    def _derivatives(self, of: Any, **options: Any) -> Sequence[torch.Tensor]:
        return torch.autograd.grad(of, self.parameters, materialize_grads=True, **options)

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
        direction = pieces_like(self.parameters, vector)
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            for loss in self._losses(part or self.whole):
                # Only the gradient's graph is needed, so its values are let go.
                edges = list(map(get_gradient_edge, self._derivatives(loss, create_graph=True)))
                self._add(self._derivatives(edges, grad_outputs=direction), total)

    def curvature_along(self, vector: torch.Tensor, part: Samples) -> float:
        self.add_hessian_times(vector, image := self.zeros(), part)
        return dot(vector, image)

    @torch.no_grad()
    def loss_with(self, tensors: Sequence[torch.Tensor], point: torch.Tensor) -> float:
        """The loss if these tensors of the model held the values of this point."""
        home = [tensor.data for tensor in tensors]
        try:
            for tensor, values in zip(tensors, pieces_like(tensors, point), strict=True):
                tensor.data = values
            return float(sum(self._losses(self.whole)))
        finally:
            for tensor, values in zip(tensors, home, strict=True):
                tensor.data = values


def weights_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return [each for each in module.parameters() if each.is_floating_point()]


def state_of(module: torch.nn.Module) -> list[torch.Tensor]:
    """The weights, and the stored buffers, such as the running statistics of a batch norm."""
    stored = module.state_dict().keys()
    buffers = (each for name, each in module.named_buffers() if name in stored)
    return [*weights_of(module), *(each for each in buffers if each.is_floating_point())]


def pieces_like(tensors: Sequence[torch.Tensor], vector: torch.Tensor) -> list[torch.Tensor]:
    pieces = zip(vector.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
    return [piece.view_as(tensor).to(tensor.dtype) for piece, tensor in pieces]


def flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).float()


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
        *(path(surface, measured.previous, grid) if measured.previous else ()),
        *plane(surface, grid),
    ):
        yield each | {"note": each["note"] or surface.goal.note}


def gradients(surface: Surface) -> Iterator[Row]:
    count = len(surface.parts)
    total, directions, small = surface.zeros(), surface.zeros(), 0.0
    for part, share in zip(surface.parts, surface.shares.tolist(), strict=True):
        gradient = surface.gradient(part)
        square = dot(gradient, gradient)
        total.add_(gradient, alpha=share)
        directions += gradient.div_(square**0.5)
        small += square * share
    pieces = zip(surface.parameters, total.split(surface.sizes), strict=True)
    squares = {id(parameter): dot(piece, piece) for parameter, piece in pieces}
    for block in surface.measured.blocks:
        yield row(
            "gradient_norm",
            sum(squares[id(p)] for part in block.parts for p in weights_of(part.module)) ** 0.5,
            layer=block.name,
        )
    large = sum(squares.values())
    yield row("gradient_norm", large**0.5)
    yield row(
        "gradient_alignment",
        Estimate((dot(directions, directions) - count) / (count * (count - 1)), chance=0.0),
    )
    signal = (count * large - small) / (count - 1)
    noise = (small - large) * len(surface.whole) / (count - 1)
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
            along = np.array([surface.curvature_along(vector, part) for part in surface.parts])
            along += surface.shares @ along - along.mean()  # the parts may differ in size
            yield row("hessian_eigenvalue", mean_of(along), rank=rank)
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


def path(surface: Surface, previous: MeasuredModel, grid: int) -> Iterator[Row]:
    state = state_of(surface.measured.loaded.module)
    here, there = flat(state), flat(state_of(previous.loaded.module))
    for x in np.linspace(0, 1, grid).tolist() if len(there) == len(here) else ():
        point = there.where(there == here, there.lerp(here, x))  # a stored mask may be infinite
        yield row("path_loss", surface.loss_with(state, point), x=x, checkpoint_b=previous.number)


def plane(surface: Surface, grid: int) -> Iterator[Row]:
    parameters = [parameter.detach() for parameter in surface.parameters]
    generator = torch.Generator().manual_seed(0)

    def direction(weight: torch.Tensor) -> torch.Tensor:
        if weight.ndim < 2:
            return torch.zeros_like(weight)
        noise = torch.randn(weight.shape, generator=generator).to(weight.device).flatten(1)
        return noise * weight.flatten(1).norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)

    first, second = (flat(map(direction, parameters)) for _ in range(2))
    here, point = flat(parameters), surface.zeros()
    for x, y in product(np.linspace(-SLICE_RADIUS, SLICE_RADIUS, grid).tolist(), repeat=2):
        torch.add(here, first, alpha=x, out=point).add_(second, alpha=y)
        yield row("slice_loss", surface.loss_with(surface.parameters, point), x=x, y=y)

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
and the trace have intervals. Each checkpoint takes about thirty Hessian-vector products. The metric
follows section 7.4 of TGO-II.

The eigenvalues come from the Lanczos process of the first random vector, which goes on until they
converge. It keeps a copy of the parameters for each step in the temporary folder (`TMPDIR`): about
7 GB for GPT-2. An eigenvalue that is exactly repeated may be listed once.

A custom `autograd.Function` is refused unless autograd can trace its gradient to every float tensor
that it keeps from the forward pass. So one that keeps a constant, a float mask or a tensor that
it does not use is refused too.
"""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from pydantic import Field

from layerscope.errors import InputError
from layerscope.metrics.interface.declaration import AtLastCheckpoint, Figure, Metric, by_layer
from layerscope.metrics.interface.view import Row, row
from layerscope.models.lanczos import Lanczos, VectorFile, dot
from layerscope.models.loss_surface import Surface, flat, state_of, weights_of
from layerscope.models.measured_model import MeasuredModel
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

SLICE_RADIUS = 0.5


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
    size, add_product = sum(surface.sizes), surface.hessian(surface.whole)
    rules = [
        Lanczos(add_product, surface.zeros, seed).quadrature(steps) for seed in range(1, probes)
    ]
    with VectorFile() as basis:
        first = Lanczos(add_product, surface.zeros, 0, basis)
        rules.insert(0, first.quadrature(steps))
        first.store_eigenvectors(eigenvalues)
        del first, add_product
        vector = surface.zeros()
        by_part = [surface.curvatures(basis.read_each_into(vector), part) for part in surface.parts]
    for rank, along in enumerate(np.transpose(by_part), 1):
        along += surface.shares @ along - along.mean()  # the parts may differ in size
        yield row("hessian_eigenvalue", mean_of(along), rank=rank)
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

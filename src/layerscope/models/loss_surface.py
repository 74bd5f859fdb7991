"""A model's loss as a function of its parameters, with its first and second derivatives."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.models.batches import Batch
from layerscope.models.custom_kernels import kernels_checked, no_second_derivative
from layerscope.models.lanczos import AddProduct, dot
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.objective import objective

TOKENS_PER_BATCH = 1024
"""A second derivative holds several times the memory of a forward pass."""
type Receive = Callable[[int, torch.Tensor], Any]
"""Takes a parameter's index, and the derivative with respect to that parameter."""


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
        self.budget = TOKENS_PER_BATCH * (8 if self.parameters[0].is_cuda else 1)
        self.bar = tqdm(desc="optimization", unit=" passes", delay=10, mininterval=2)

    def _batches(self, samples: Samples) -> Iterator[Batch]:
        return self.goal.batches(samples, self.budget)

    def _loss(self, batch: Batch, samples: Samples) -> torch.Tensor:
        """What this batch adds to the mean loss of the samples."""
        return self.goal.score(batch, samples)[0].sum() / len(samples)

    def _differentiate(self, of: Any, receive: Receive, **options: Any) -> None:
        """Each derivative is let go as soon as it is received, so they are never all held.

        Autograd is handed a single zero in its place.
        """

        def pass_on(index: int, derivative: torch.Tensor | None) -> torch.Tensor | None:
            if derivative is None:
                return None
            receive(index, derivative)
            return None if derivative.is_sparse else derivative.new_zeros(()).expand_as(derivative)

        with ExitStack() as hooks:
            for index, parameter in enumerate(self.parameters):
                hooks.enter_context(parameter.register_hook(partial(pass_on, index)))
            try:
                torch.autograd.grad(of, self.parameters, allow_unused=True, **options)
            except RuntimeError as error:
                if missing := re.search(r"derivative for (\S+) is not implemented", str(error)):
                    raise InputError(
                        f"optimization: PyTorch has no derivative of {missing[1]}, so this model's "
                        "Hessian cannot be computed."
                    ) from None
                raise
        self.bar.update()

    def _adding_to(self, total: torch.Tensor) -> Receive:
        pieces = total.split(self.sizes)
        return lambda index, derivative: pieces[index].view_as(derivative).add_(derivative)

    def zeros(self) -> torch.Tensor:
        return torch.zeros(sum(self.sizes), device=self.measured.device)

    def gradient(self, part: Samples) -> torch.Tensor:
        total = self.zeros()
        for batch in self._batches(part):
            self._differentiate(self._loss(batch, part), self._adding_to(total))
        return total

    def _gradient_graph(self, batch: Batch, samples: Samples) -> dict[int, GradientEdge]:
        """How each parameter's gradient is computed, without its values."""
        graph = {}

        def keep(index: int, derivative: torch.Tensor) -> None:
            if derivative.requires_grad:
                graph[index] = get_gradient_edge(derivative)
            elif derivative.any():
                raise no_second_derivative("part of the model")

        with kernels_checked(loss := self._loss(batch, samples)):
            self._differentiate(loss, keep, create_graph=True)
        return graph

    def hessian(self, samples: Samples) -> AddProduct:
        """A function that adds the Hessian's product with a vector to a total.

        If the samples fit in one batch, the graph of their gradient is built only once, which saves
        a third of each product.
        """
        is_kept = self._fit_in_one_batch(samples)
        kept: list[dict[int, GradientEdge]] = []

        def add_product(vector: torch.Tensor, total: torch.Tensor) -> None:
            pieces = pieces_like(self.parameters, vector)
            graphs = (self._gradient_graph(batch, samples) for batch in self._batches(samples))
            with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
                if is_kept and not kept:
                    kept.extend(graphs)
                for graph in kept or graphs:
                    self._differentiate(
                        list(graph.values()),
                        self._adding_to(total),
                        grad_outputs=[pieces[index] for index in graph],
                        retain_graph=is_kept,
                    )

        return add_product

    def _fit_in_one_batch(self, samples: Samples) -> bool:
        """Texts count by their tokens, though they may be split up to spare padding."""
        if samples.tokens and not self.measured.reading.batch_size:
            tokens = sum(map(len, [*samples.tokens, *samples.decoder_tokens]))
            return tokens <= self.goal.most_tokens(self.budget)
        return next(self._batches(samples)).size == len(samples)

    def curvatures(self, vectors: Iterable[torch.Tensor], part: Samples) -> list[float]:
        add_product, image, found = self.hessian(part), self.zeros(), []
        for vector in vectors:
            add_product(vector, image.zero_())
            found.append(dot(vector, image))
        return found

    @torch.no_grad()
    def loss_with(self, tensors: Sequence[torch.Tensor], point: torch.Tensor) -> float:
        """The loss if these tensors of the model held the values of this point."""
        home = [tensor.data for tensor in tensors]
        try:
            for tensor, values in zip(tensors, pieces_like(tensors, point), strict=True):
                tensor.data = values
            self.bar.update()
            return float(sum(self._loss(batch, self.whole) for batch in self._batches(self.whole)))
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

"""A model with named layers, each of which can be watched as batch x tokens x width."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional as F

from layerscope.errors import InputError
from layerscope.models.batches import Batch
from layerscope.models.calling import Tap, hook, run, with_hooks
from layerscope.models.devices import full_precision, input_like
from layerscope.models.padding import DECODER, ENCODER
from layerscope.models.split_streams import joined

type Batching = Literal["padded", "equal sizes", "alone"]
"""How samples may share a forward pass without changing one another's vectors."""


@dataclass(frozen=True)
class Layout:
    """Which axes of a value hold the samples and the features. All others are positions."""

    batch: int
    features: tuple[int, ...]

    def as_tokens(self, value: torch.Tensor, samples: int) -> torch.Tensor:
        ends = range(value.ndim - len(self.features), value.ndim)
        width = math.prod(value.shape[axis] for axis in self.features)
        return value.movedim((self.batch, *self.features), (0, *ends)).reshape(samples, -1, width)


@dataclass(frozen=True)
class Layer:
    name: str
    tap: Tap
    path: str
    layout: Layout
    tokens: int
    """How many positions it had for the sample that was inspected."""
    width: int
    calls: int = 1
    """How many times its module runs in a pass."""
    is_grid: bool = False
    half: str = ENCODER
    aligned: bool = False
    """Whether it has one position for each of the input's, after the `added` ones."""
    added: int = 0
    """Leading tokens that the model adds: class, register and distillation tokens."""
    appended: int = 0
    """Trailing tokens that the model adds, such as detection tokens."""
    prefix: int = 0
    """Leading tokens that `mean` leaves out: the added ones, or the first token of a text."""
    parts: tuple[Tap, ...] = ()
    """For a block: the calls that it consists of. Most blocks are one call of one module."""

    is_branch: bool = False
    """For a block: whether its parent adds what it returns to the residual stream."""
    base: Tap | None = None
    """A value that is added to the one at `tap`, if no module is given their sum."""

    def real(
        self, tokens: torch.Tensor, batch: Batch, appended: bool = False
    ) -> torch.Tensor | None:
        """Which of the layer's tokens are not padding: batch x tokens. `None` if all are real.

        The tokens that the model appends count only if `appended` is set.
        """
        positions = tokens.shape[1]
        if mask := batch.masks.get(self.half):
            real = mask.real.flatten(1).to(tokens.device)
        elif self.appended:
            real = tokens.new_ones((len(tokens), 1), dtype=torch.bool)
        else:
            return None
        if not (self.aligned and mask):  # each position stands for an equal stretch of the input
            count = positions - self.added - self.appended
            real = real[:, torch.arange(count, device=real.device) * real.shape[1] // count]
        real = F.pad(real, (self.added, 0), value=True)
        return F.pad(real, (0, positions - real.shape[1]), value=appended and not self.aligned)


type Visit = Callable[[Layer, torch.Tensor], None]


@dataclass(frozen=True)
class Network:
    model: Any
    body: Any
    """The part of the model that holds the layers."""
    layers: list[Layer]
    blocks: list[Layer]
    text: bool
    sequence: bool
    """Whether the input's positions lie on a line, as those of text and audio do."""
    causal: bool = False
    has_class_token: bool = False
    batching: Batching = "equal sizes"
    fixed_size: tuple[int, ...] | None = None
    """The size of the mask that the model needs, if it takes no shorter input."""
    unhooked: tuple[nn.Module, ...] = ()
    """Modules whose `forward` is called directly."""
    split: tuple[nn.Module, ...] = ()
    """Blocks that return their hidden state in two parts, which must be added."""
    notices: tuple[str, ...] = field(default=(), compare=False)

    @property
    def like(self) -> torch.Tensor:
        return input_like(self.body)

    @property
    def tokens_per_sample(self) -> int:
        """The median layer's tokens, for sizing batches. A convnet's early layers are cheap."""
        return max(sorted(layer.tokens for layer in self.layers)[len(self.layers) // 2], 1)

    def safe_batches(self, batches: Iterable[Batch], unpadded: bool = False) -> Iterator[Batch]:
        """The batches, split where a sample's vectors would otherwise depend on its batch.

        With `unpadded`, the samples of a batch are also equally long.
        """
        halves = [DECODER] if self.fixed_size else [ENCODER, DECODER]
        for batch in batches:
            if self.fixed_size:
                self._require_fixed_size(batch)
            else:
                batch = batch.padded_on_the_right()
            is_padded = self.fixed_size and not all(m.real.all() for m in batch.masks.values())
            if self.batching == "alone" or (unpadded and is_padded):
                yield from batch.without_padding(halves, alone=True)
            elif batch.masks and (unpadded or self.batching != "padded"):
                yield from batch.without_padding(halves)
            else:
                yield batch

    def _require_fixed_size(self, batch: Batch) -> None:
        if ENCODER not in batch.masks or batch.mask.all():
            return
        if batch.mask.shape[1:] != self.fixed_size:
            raise InputError(
                "this model fails on a sample whose padding is cut off, so the effect of padding "
                "cannot be checked. Pad every batch to the same length."
            )
        for layer in self.layers:
            count = layer.tokens - layer.added - layer.appended
            even = len(self.fixed_size) == 1 and self.fixed_size[0] % count == 0
            if layer.half == ENCODER and not (layer.aligned or even):
                raise InputError(
                    f"it is not known which of the {layer.tokens} positions of {layer.name} stand "
                    "for padding, and the model takes no input without it. Choose other `layers`."
                )

    def call(self, batch: Batch, part: Any = None) -> Any:
        with with_hooks(self.unhooked), joined(self.split):
            return run(self.body if part is None else part, batch)

    @contextmanager
    def watching(self, batch: Batch, visit: Visit) -> Iterator[None]:
        """For one pass: call `visit` as each layer is computed, before it can change in place."""

        def see(layer: Layer, value: torch.Tensor) -> None:
            value = bases.pop(layer) + value if layer.base else value
            visit(layer, layer.layout.as_tokens(value, batch.size))

        def keep(layer: Layer, value: torch.Tensor) -> None:
            bases[layer] = value.clone()

        bases: dict[Layer, torch.Tensor] = {}
        receivers = [(layer.base, partial(keep, layer)) for layer in self.layers if layer.base]
        with tapping(receivers + [(x.tap, partial(see, x)) for x in self.layers]) as calls:
            yield
        for layer in self.layers:
            if calls[layer.tap.module, layer.tap.is_input] != layer.calls:
                raise InputError(
                    f"`{layer.path}` does not run equally often on every batch, so it cannot be a "
                    "layer. Name others under `layers`."
                )

    def visit(self, batch: Batch, visit: Visit) -> None:
        with self.watching(batch, visit), torch.no_grad(), full_precision(self.like.device):
            self.call(batch)

    def describe(self) -> dict[str, Any]:
        """What the experiments found, for `run.json`."""
        return {
            "text": self.text,
            "causal": self.causal,
            "class_token": self.has_class_token,
            "batching": self.batching,
            "notices": list(self.notices),
            "layers": {
                layer.name: {
                    "batch_axis": layer.layout.batch,
                    "feature_axes": list(layer.layout.features),
                    "prefix_tokens": layer.prefix,
                }
                for layer in self.layers
            },
        }


@contextmanager
def tapping(
    receivers: Iterable[tuple[Tap, Callable[[torch.Tensor], None]]],
) -> Iterator[Mapping[tuple[nn.Module, bool], int]]:
    """For one pass: give each receiver the value at its tap. Yields how often each module ran."""
    by_tap, calls = defaultdict(list), Counter[tuple[nn.Module, bool]]()
    for tap, receiver in receivers:
        by_tap[tap].append(receiver)

    def receive(module: nn.Module, is_input: bool, value: torch.Tensor | None) -> None:
        if value is not None:
            for receiver in by_tap.get(Tap(module, is_input, calls[module, is_input]), ()):
                receiver(value)
            calls[module, is_input] += 1

    with ExitStack() as stack:
        for place in dict.fromkeys((tap.module, tap.is_input) for tap in by_tap):
            stack.enter_context(hook(*place, partial(receive, *place)))
        yield calls

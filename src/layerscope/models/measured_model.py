"""One checkpoint of a model with its samples: what a metric that runs the model is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from layerscope.data.samples import Samples
from layerscope.data.tokenising import Reader
from layerscope.models.batches import Batch
from layerscope.models.devices import input_like
from layerscope.models.loading import Loaded, load_model, text_reader
from layerscope.models.network import Layer, Network
from layerscope.models.reading import Reading
from layerscope.settings.sections import Model
from layerscope.storage.series import Checkpoint

LONGEST_TEXT = 512
"""Texts are cut to this many tokens, because some statistics are quadratic in their length."""


@dataclass(frozen=True)
class MeasuredModel:
    load: Callable[[], Loaded]
    samples: Samples
    reader_for: Callable[[Any], Reader]
    """Gives the tokenizer of a language model."""
    number: int | None = None
    batch_size: int | None = None
    previous: MeasuredModel | None = None
    """The checkpoint that was measured before it."""
    spare: Callable[[], Samples] = lambda: Samples([], None)
    """Other labelled samples, on which a head can be fitted."""
    layers: list[str] | None = None
    """The layers that the user named."""
    classes: list[str] | None = None
    """What the head's outputs stand for, as settled for a series. Empty if a new head is fitted."""

    @classmethod
    def of_checkpoint(
        cls,
        spec: Model,
        checkpoint: Checkpoint,
        samples: Samples,
        devices: list[torch.device],
        batch_size: int | None = None,
        before: Checkpoint | None = None,
        layers: list[str] | None = None,
        **more: Any,
    ) -> MeasuredModel:
        """The model at this checkpoint. Its weights are loaded only when a metric asks for them."""
        return cls(
            lambda: load_model(spec, checkpoint, *devices),
            samples,
            lambda module: text_reader(spec, module),
            checkpoint.number,
            batch_size,
            cls.of_checkpoint(spec, before, samples, devices, batch_size, None, layers)
            if before
            else None,
            layers=layers,
            **more,
        )

    @cached_property
    def loaded(self) -> Loaded:
        return self.load()

    @cached_property
    def reading(self) -> Reading:
        return Reading.of(self.loaded.module, self.samples, None, self.batch_size)

    @property
    def network(self) -> Network:
        return self.reading.network

    @cached_property
    def chosen(self) -> Network:
        """The network with the layers that the user named."""
        if not self.layers:
            return self.network
        return Reading.of(self.loaded.module, self.samples, self.layers).network

    @cached_property
    def blocks(self) -> list[Layer]:
        """The blocks that are among the user's layers, or that hold one of them."""
        names, standard = ({x.name for x in each.layers} for each in (self.chosen, self.network))
        inner = {x.tap.module for x in self.chosen.layers if x.name not in standard}
        return [
            block
            for block in self.network.blocks
            if block.name in names or any(inner & {*x.module.modules()} for x in block.parts)
        ]

    @property
    def device(self) -> torch.device:
        return input_like(self.loaded.module).device

    def unpadded(self, count: int) -> Iterator[Batch]:
        """The first samples, in batches that hold no padding."""
        reading = replace(self.reading, batch_size=1) if self.samples.tokens else self.reading
        return reading.batches(self.samples[:count].cut(LONGEST_TEXT), unpadded=True)

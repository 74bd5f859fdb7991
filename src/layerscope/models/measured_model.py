"""One checkpoint of a model with its samples: what a metric that runs the model is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from layerscope.data.samples import Samples
from layerscope.data.tokenising import Reader
from layerscope.models.batches import Batch
from layerscope.models.loading import Loaded, load_model, text_reader
from layerscope.models.network import Network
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
    previous: "MeasuredModel | None" = None
    """The checkpoint that was measured before it."""
    spare: Callable[[], Samples] = lambda: Samples([], None)
    """Other labelled samples, on which a head can be fitted."""

    @classmethod
    def of_checkpoint(
        cls,
        spec: Model,
        checkpoint: Checkpoint,
        samples: Samples,
        device: torch.device,
        batch_size: int | None = None,
        before: Checkpoint | None = None,
        **more: Any,
    ) -> "MeasuredModel":
        """The model at this checkpoint. Its weights are loaded only when a metric asks for them."""
        return cls(
            lambda: load_model(spec, checkpoint, device),
            samples,
            lambda module: text_reader(spec, module),
            checkpoint.number,
            batch_size,
            cls.of_checkpoint(spec, before, samples, device, batch_size) if before else None,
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

    @property
    def device(self) -> torch.device:
        return next(self.loaded.module.parameters()).device

    def unpadded(self, count: int) -> Iterator[Batch]:
        """The first samples, in batches that hold no padding."""
        reading = replace(self.reading, batch_size=1) if self.network.text else self.reading
        return reading.batches(self.samples[:count].cut(LONGEST_TEXT))

    def places(self, tokens: int) -> torch.Tensor:
        """The row and column of each patch, or the position of each token of a sequence."""
        rows = 1
        if self.samples.pixels is not None and self.samples.pixels.ndim == 4:
            height, width = self.samples.pixels.shape[-2:]
            rows = min(
                (r for r in range(1, tokens + 1) if tokens % r == 0),
                key=lambda r: abs(r * r * width - tokens * height),
            )
        index = torch.arange(tokens, device=self.device)
        return torch.stack([index // (tokens // rows), index % (tokens // rows)], 1).float()

"""One checkpoint, loaded, with all that a metric of the model itself may ask for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from layerscope.config.sections import Model
from layerscope.data.samples import Samples
from layerscope.models.batches import Batch
from layerscope.models.loading import Loaded, load_model
from layerscope.models.network import Network
from layerscope.models.reading import Reading
from layerscope.series import Checkpoint

LONGEST_TEXT = 512
"""Where statistics are quadratic in the tokens, texts are cut to this."""


@dataclass(frozen=True)
class Subject:
    spec: Model
    checkpoint: Checkpoint
    samples: Samples
    device: torch.device
    batch_size: int | None = None
    before: Checkpoint | None = None
    spare: Callable[[], Samples] = lambda: Samples([], None)
    """Labelled samples from outside the probe set."""

    @cached_property
    def loaded(self) -> Loaded:
        return load_model(self.spec, self.checkpoint, self.device)

    @cached_property
    def reading(self) -> Reading:
        return Reading.of(self.loaded.module, self.samples, None, self.batch_size)

    @property
    def network(self) -> Network:
        return self.reading.network

    def previous(self) -> "Subject | None":
        return replace(self, checkpoint=self.before, before=None) if self.before else None

    def unpadded(self, count: int) -> Iterator[Batch]:
        """The first samples, in batches that hold no padding."""
        reading = replace(self.reading, batch_size=1) if self.network.text else self.reading
        return reading.batches(self.samples[:count].cut(LONGEST_TEXT))

    def places(self, tokens: int) -> torch.Tensor:
        """The row and column of each patch, or the position of each token of a text."""
        rows = 1
        if self.samples.pixels is not None:
            height, width = self.samples.pixels.shape[-2:]
            rows = min(
                (r for r in range(1, tokens + 1) if tokens % r == 0),
                key=lambda r: abs(r * r * width - tokens * height),
            )
        index = torch.arange(tokens, device=self.device)
        return torch.stack([index // (tokens // rows), index % (tokens // rows)], 1).float()

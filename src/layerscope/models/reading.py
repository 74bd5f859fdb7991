"""A checkpoint made ready to read a probe set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from layerscope.data.samples import Samples
from layerscope.models.batches import Batch, batches
from layerscope.models.inspection import inspect
from layerscope.models.network import Network


@dataclass(frozen=True)
class Reading:
    network: Network
    batch_size: int | None = None

    @classmethod
    def of(
        cls,
        module: Any,
        samples: Samples,
        layers: Sequence[str] | None = None,
        batch_size: int | None = None,
    ) -> "Reading":
        first = next(batches(samples, next(module.parameters()), size=1))
        if isinstance(first.inputs, dict):  # a few tokens show the layers as well as many
            first = Batch({name: value[:, :8] for name, value in first.inputs.items()}, first.index)
        return cls(inspect(module, first, layers, samples.facts.get("class_token")), batch_size)

    def batches(self, samples: Samples, budget: int | None = None) -> Iterator[Batch]:
        network = self.network
        return batches(
            samples, network.parameter, self.batch_size, network.tokens_per_image, budget
        )

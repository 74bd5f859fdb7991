"""A model whose layers have been found, ready to run on samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from layerscope.data.samples import Samples
from layerscope.models.batches import Batch, batches
from layerscope.models.collecting import collect
from layerscope.models.inspection import inspect
from layerscope.models.network import Network
from layerscope.storage.activations import Activations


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

    def activations(
        self,
        samples: Samples,
        poolings: list[str],
        moments: bool,
        where: str = "the model",
        progress: Callable[[int], Any] = lambda _: None,
    ) -> Activations:
        """Run the model on the samples and on a task's controls. `where` names it in an error."""

        def counted() -> Iterator[Batch]:
            for batch in self.batches(samples):
                yield batch
                progress(0 if samples.marks else batch.size)

        moments = moments and not samples.marks
        found = collect(self.network, counted(), poolings, len(samples), moments, where)
        controls = {
            name: self.activations(each, poolings, False, where)
            for name, each in samples.controls.items()
        }
        cyclic = samples.facts.get("cyclic", False)
        return Activations(
            found.pooled, samples.identity, samples.labels, found.moments, controls, cyclic
        )

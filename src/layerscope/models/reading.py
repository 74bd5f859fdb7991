"""A model whose layers have been found, ready to run on samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from layerscope.data.samples import Samples
from layerscope.models.batches import Batch, batches
from layerscope.models.collecting import collect
from layerscope.models.devices import input_like
from layerscope.models.experiments import LONGEST_PADDING
from layerscope.models.inspection import inspect
from layerscope.models.moments import Covariances
from layerscope.models.network import Network
from layerscope.models.pooling import Pooling
from layerscope.models.token_draw import TokenDraw
from layerscope.settings.base import TOKEN_SAMPLES
from layerscope.storage.activations import Activations

EXAMPLE_TEXTS = 64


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
    ) -> Reading:
        singles = batches(samples.cut(LONGEST_PADDING), input_like(module), size=1)
        examples = [next(singles)]
        examples += islice(singles, EXAMPLE_TEXTS * examples[0].is_text)
        network = inspect(module, examples, layers, samples.facts.get("class_token"))
        return cls(network, batch_size or samples.facts.get("batch_size"))

    def batches(
        self, samples: Samples, budget: int | None = None, unpadded: bool = False
    ) -> Iterator[Batch]:
        """Batches in which each sample has the vectors that it has alone."""
        return self.network.safe_batches(self._batches(samples, budget), unpadded)

    def _batches(self, samples: Samples, budget: int | None = None) -> Iterator[Batch]:
        network = self.network
        # The inspected text was cut short, so its layers do not show the length of the others.
        tokens = samples.longest_input if network.text else network.tokens_per_sample
        return batches(samples, network.like, self.batch_size, tokens, budget)

    def activations(
        self,
        samples: Samples,
        poolings: Sequence[Pooling],
        moments: bool,
        where: str = "the model",
        progress: Callable[[int], Any] = lambda _: None,
        token_samples: int = TOKEN_SAMPLES,
    ) -> Activations:
        """Run the model on the samples and on a task's controls. `where` names it in an error."""

        def counted() -> Iterator[Batch]:
            for batch in self._batches(samples):
                yield batch
                progress(0 if samples.marks else batch.size)

        wanted = moments and not samples.marks
        covariances = Covariances(len(samples), samples.have_one_shape) if wanted else None
        draw = TokenDraw(token_samples, samples.hashes or range(len(samples)))
        found = collect(self.network, counted(), poolings, len(samples), where, covariances, draw)
        controls = {
            name: self.activations(each, poolings, False, where)
            for name, each in samples.controls.items()
        }
        return Activations(
            found.pooled,
            samples.identity,
            samples.labels,
            found.moments,
            controls,
            samples.facts.get("cyclic", False),
            token_rows=found.token_rows,
        )

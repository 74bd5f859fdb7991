"""Does the model actually solve the task? The value is its accuracy on held-out queries, for each
number of examples (`shots`) in the prompt. Clusters in its activations mean little if this is at
chance.

The model's answer is the label whose tokens, all together, it finds most probable. The chance level
is what the same answers would score if the queries were shuffled, so a model that always gives one
answer is at chance. The interval is the Wilson score interval.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt

from layerscope.data.tasks import Example, Task, controls, grouped, with_shots
from layerscope.data.tokenising import Reader
from layerscope.errors import InputError
from layerscope.metrics.interface.declaration import Figure, Metric, MetricSettings
from layerscope.metrics.interface.view import Row, row
from layerscope.models.anatomy import is_hugging_face, takes
from layerscope.models.batches import Batch
from layerscope.models.logits import head_only_at, logits_at
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.network import Network
from layerscope.models.products import fast_products
from layerscope.numerics.intervals import accuracy_of
from layerscope.settings.base import Several
from layerscope.storage.series import common_start


class Settings(MetricSettings):
    shots: Several[NonNegativeInt] | None = None
    """The numbers of examples per label to try (0, 1, 2, 4, ... up to all)."""


METRIC = Metric(
    __name__,
    "model",
    (
        Figure(
            "accuracy_by_shots",
            "in_context.shots",
            "The model's accuracy on held-out queries, by the number of examples in its prompt.",
            shows=("accuracy",),
        ),
        Figure(
            "accuracy_by_epoch",
            "in_context.accuracy_by_checkpoint",
            "The model's accuracy on held-out queries with all its examples, through training.",
            series=True,
            shows=("accuracy",),
        ),
    ),
    Settings,
    needs=("task",),
)

CACHED_TOKENS = 8192
"""Per batch, since each query gets its own copy of the prefix's keys and values."""


@torch.no_grad()
def measure(measured: MeasuredModel, shots: list[int] | None) -> Iterator[Row]:
    stored, model = measured.samples.facts["task"], measured.loaded.module
    if not measured.loaded.has_head:
        raise InputError(
            "`behaviour` needs a language model's trained output layer, and this has none."
        )
    task = Task(
        **stored
        | {name: [tuple(pair) for pair in stored[name]] for name in ("examples", "queries")}
    )
    reader = measured.reader_for(model)
    most = max(map(len, grouped(task.examples).values()))
    counts = sorted(
        {
            min(count, most)
            for count in shots or (0, most, *(2**i for i in range(most.bit_length())))
        }
    )
    prompts = [("", with_shots(task, count).examples) for count in counts]
    prompts += [
        (name, controls(task)[name].shown) for name in ("shuffled_order", "shuffled_labels")
    ]
    truth = np.array([task.labels.index(label) for _, label in task.queries])
    for control, examples in prompts:
        answers = log_probabilities(measured.network, reader, task, examples).argmax(axis=1)
        # Answers that ignore the query agree with the truth this often, whatever their bias.
        chance = (answers[:, None] == truth).mean()
        right = int((answers == truth).sum())
        found = accuracy_of(answers == truth, chance, f"{right} of {len(truth)}")
        yield row("accuracy", found, shots=len(examples), control=control)


def candidates(reader: Reader, task: Task, examples: list[Example]) -> list[list[list[int]]]:
    """The tokens of the whole prompt, for each query and each label."""
    context, labels = task.context(examples)[0], task.labels
    # If one label begins another, the shorter would always win unless the answer is closed.
    nested = any(a != b and b.startswith(a) for a in labels for b in labels)
    closing = task.template.split("{label}", 1)[1] + task.separator
    end = (closing.rstrip(" ") or closing) if nested else ""
    texts = [
        [context + task.question(given) + label + end for label in labels]
        for given, _ in task.queries
    ]
    return [reader.tokenizer(each, verbose=False)["input_ids"] for each in texts]


def log_probabilities(
    network: Network, reader: Reader, task: Task, examples: list[Example]
) -> np.ndarray:
    """Each label's log probability, from the first token where labels differ: queries x labels.

    The prefix that all queries share is computed once, and logits only where a label is predicted.
    """
    tokens, device = candidates(reader, task, examples), network.like.device
    reader.require_fit(max(len(each) for query in tokens for each in query))
    starts = [max(len(common_start(query)), 1) for query in tokens]
    shared = min(len(common_start([query[0] for query in tokens])), min(starts) - 1)
    prefix = torch.tensor([tokens[0][0][:shared]], device=device)
    cached = _continuing(network.model, prefix) if shared else None
    shared = shared if cached else 0

    # Labels of one token share their input, so a query is then a single short sequence.
    needs: dict[tuple[int, ...], list[tuple[int, int, int, int]]] = {}
    for q, (query, start) in enumerate(zip(tokens, starts, strict=True)):
        for label, ids in enumerate(query):
            wanted = [(q, label, i - 1 - shared, ids[i]) for i in range(start, len(ids))]
            needs.setdefault(tuple(ids[shared:-1]), []).extend(wanted)
    scores = np.zeros((len(tokens), len(task.labels)))
    inputs = [each for each in needs if needs[each]]
    size = max(CACHED_TOKENS // len(tokens[0][0]), 1)
    for batch in batched(inputs, size, strict=False):
        rows, queries, labels, positions, targets = np.array(
            [(r, *need) for r, each in enumerate(batch) for need in needs[each]]
        ).T
        places, place = np.unique([rows, positions], axis=1, return_inverse=True)
        padded = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(each) for each in batch], batch_first=True
        )
        padded, where = padded.to(device), torch.tensor(places, device=device)
        logits = (
            cached(padded, *where)
            if cached
            else logits_at(network, Batch({"": padded}, np.arange(len(batch))), *where)
        )
        np.add.at(
            scores, (queries, labels), logits.float().log_softmax(1)[place, targets].cpu().numpy()
        )
    return scores


def _continuing(model: Any, prefix: torch.Tensor) -> Callable[..., torch.Tensor] | None:
    """A function that gives the logits of texts which go on from the prefix, through the model's
    cache. `None` if the cache cannot be repeated for a batch, as recurrent layers' cannot."""
    if not is_hugging_face(model):
        return None
    # transformers is renaming this argument, model by model.
    keyword = "cache" if takes(model, "cache") else "past_key_values"
    with fast_products(model):
        cache = model.base_model(prefix, use_cache=True).get(keyword)

    def logits(ids: torch.Tensor, rows: Any, positions: Any) -> torch.Tensor:
        past = copy.deepcopy(cache)
        past.batch_repeat_interleave(len(ids))
        with head_only_at(model, rows, positions), fast_products(model):
            return model(ids, **{keyword: past}).logits[0]

    layers = getattr(cache, "layers", None) or [None]
    has_state = any(hasattr(x, "conv_states") or hasattr(x, "recurrent_states") for x in layers)
    repeats = all(hasattr(layer, "batch_repeat_interleave") for layer in layers)
    return logits if repeats and not has_state else None

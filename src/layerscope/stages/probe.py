"""Draw the probe set, and decode or tokenise it once for all checkpoints."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from layerscope.config.sections import Data, Model
from layerscope.data.concepts import build_concepts
from layerscope.data.corpus import Corpus, Item
from layerscope.data.samples import Samples, save_pixels, save_samples
from layerscope.data.sources import open_corpus
from layerscope.data.tasks import build_task
from layerscope.disk import require_space
from layerscope.models.loading import image_preprocess, load_model, text_reader
from layerscope.series import Checkpoint

SPARE_SAMPLES = 1000


@dataclass(frozen=True)
class Probe:
    model: Model
    data: Data
    samples: int
    probe_seed: int
    first: Checkpoint | None
    """The checkpoint to learn the model's shape from. Empty if it is trained here."""
    key: str

    def module(self) -> Any:
        return load_model(self.model, self.first, torch.device("cpu")).module

    def draw(self, corpus: Corpus) -> tuple[list[Item], list[Item]]:
        return corpus.draw(self.samples, self.probe_seed, for_training=self.first is None)


def write_probe(probe: Probe, module: Any, path: Path) -> None:
    path.unlink(missing_ok=True)
    data = probe.data
    if data.task or data.concepts:
        reader = text_reader(probe.model, module)
        samples = (
            reader.task(build_task(data)) if data.task else reader.concepts(build_concepts(data))
        )
    else:
        corpus = open_corpus(data)
        items, _ = probe.draw(corpus)
        if len(items) < probe.samples:
            which = "held out from training" if probe.first is None else "to draw from"
            print(
                f"{path.parents[1].name}: `samples` is {probe.samples}, but there are {len(items)} "
                f"{which}: using all."
            )
        samples = _prepared(probe, module, corpus, items, path)
    samples.facts["key"] = probe.key
    save_samples(path, samples)


def write_spare(probe: Probe, path: Path) -> None:
    """Samples from outside the probe set, on which a head can be fitted."""
    corpus = open_corpus(probe.data)
    items = [item for item in probe.draw(corpus)[1] if item.label is not None][:SPARE_SAMPLES]
    save_samples(
        path, _prepared(probe, probe.module(), corpus, items, path) if items else Samples([], None)
    )


def _prepared(probe: Probe, module: Any, corpus: Corpus, items: list[Item], path: Path) -> Samples:
    ids = [item.id for item in items]
    labels = [item.label for item in items if item.label is not None]
    known = labels if len(labels) == len(ids) else None
    total = len(corpus.train) + len(corpus.validation)
    facts: dict[str, Any] = {"classes": corpus.classes, "total": total}
    if corpus.kind == "text":
        reader = text_reader(probe.model, module)
        tokens = reader.texts([item.load() for item in items], probe.data.max_tokens)
        facts["class_token"] = tokens[0][0] in (
            reader.tokenizer.cls_token_id,
            reader.tokenizer.bos_token_id,
        )
        return Samples(ids, known, tokens=tokens, facts=facts)
    preprocess = image_preprocess(probe.model, module, whole_image=bool(probe.data.builtin))
    require_space(
        path, len(items) * preprocess.resize(items[0].load()).nbytes, "The decoded probe set"
    )
    save_pixels(path, items, lambda item: preprocess.resize(item.load()))
    return Samples(ids, known, facts=facts | {"mean": preprocess.mean, "std": preprocess.std})

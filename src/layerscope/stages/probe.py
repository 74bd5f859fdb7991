"""Draw the probe set, and decode or tokenise it once for all checkpoints."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerscope.config.sections import Data, Model
from layerscope.data.concepts import build_concepts
from layerscope.data.corpus import Corpus, Item
from layerscope.data.samples import Samples, sample_files, save_pixels, save_samples
from layerscope.data.sources import open_corpus
from layerscope.data.tasks import build_task
from layerscope.disk import require_space
from layerscope.files import canonical
from layerscope.identity import input_hash
from layerscope.models.commits import Commits
from layerscope.models.loading import image_preprocess, load_model, text_reader
from layerscope.receipts import Kept
from layerscope.series import Checkpoint


@dataclass(frozen=True)
class Probe:
    model: Model
    data: Data
    samples: int
    probe_seed: int
    first: Checkpoint | None
    """The checkpoint to learn the model's shape from. Empty if it is trained here."""
    data_key: str
    """A hash of what the data holds."""

    def pinned(self, commits: Commits) -> "Probe":
        first = self.first and commits.checkpoint(self.first)
        return replace(self, model=commits.model(self.model), first=first)

    def module(self) -> Any:
        return load_model(self.model, self.first, torch.device("cpu")).module

    def draw(self, corpus: Corpus) -> tuple[list[Item], list[Item]]:
        return corpus.draw(self.samples, self.probe_seed, for_training=self.first is None)


def write_probe(probe: Probe, module: Any, path: Path) -> Kept:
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
        samples = prepared(probe, module, corpus, items, path)
    save_samples(path, samples)
    return Kept(sample_files(path, samples))


def prepared(probe: Probe, module: Any, corpus: Corpus, items: list[Item], path: Path) -> Samples:
    ids = [item.id for item in items]
    labels = [item.label for item in items if item.label is not None]
    known = labels if len(labels) == len(ids) else None
    total = len(corpus.train) + len(corpus.validation)
    facts: dict[str, Any] = {"classes": corpus.classes, "total": total}
    rows = [item.row for item in items]
    if corpus.kind == "text":
        texts = [item.load() for item in items]
        reader = text_reader(probe.model, module)
        tokens = reader.texts(texts, probe.data.max_tokens)
        facts["class_token"] = tokens[0][0] in (
            reader.tokenizer.cls_token_id,
            reader.tokenizer.bos_token_id,
        )
        hashes = [input_hash(canonical(text)) for text in texts]
        return Samples(ids, known, tokens=tokens, hashes=hashes, source_rows=rows, facts=facts)
    preprocess = image_preprocess(probe.model, module, whole_image=bool(probe.data.builtin))
    require_space(
        path, len(items) * preprocess.resize(items[0].load()).nbytes, "The decoded probe set"
    )
    by_id = {}

    def decode(item: Item) -> np.ndarray:
        image = item.load()
        by_id[item.id] = input_hash(str(image.size), image.convert("RGB").tobytes())
        return preprocess.resize(image)

    save_pixels(path, items, decode)
    facts |= {"mean": preprocess.mean, "std": preprocess.std}
    return Samples(ids, known, hashes=[by_id[name] for name in ids], source_rows=rows, facts=facts)

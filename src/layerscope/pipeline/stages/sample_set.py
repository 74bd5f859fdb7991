"""Draw a run's samples, and decode or tokenise them once for all checkpoints."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerscope.data.corpus import Corpus, Item
from layerscope.data.samples import Samples, sample_files, save_pixels, save_samples
from layerscope.data.sources import open_corpus
from layerscope.identity import input_hash
from layerscope.models.commits import Commits
from layerscope.models.loading import image_preprocess, load_model, text_reader
from layerscope.settings.sections import Data, Model
from layerscope.storage.disk import require_space
from layerscope.storage.files import canonical
from layerscope.storage.receipts import Kept
from layerscope.storage.series import Checkpoint


@dataclass(frozen=True)
class SampleSet:
    model: Model
    data: Data
    samples: int
    probe_seed: int
    first: Checkpoint | None
    """The checkpoint to learn the model's shape from. Empty if it is trained here."""
    data_key: str
    """A hash of what the data holds."""

    def pinned(self, commits: Commits) -> "SampleSet":
        first = self.first and commits.checkpoint(self.first)
        return replace(self, model=commits.model(self.model), first=first)

    def module(self) -> Any:
        return load_model(self.model, self.first, torch.device("cpu")).module

    def draw(self, corpus: Corpus) -> tuple[list[Item], list[Item]]:
        return corpus.draw(self.samples, self.probe_seed, for_training=self.first is None)


def write_sample_set(sample_set: SampleSet, module: Any, path: Path) -> Kept:
    data = sample_set.data
    if data.task or data.concepts:
        samples = text_reader(sample_set.model, module).prompts(data)
    else:
        corpus = open_corpus(data)
        items, _ = sample_set.draw(corpus)
        if len(items) < sample_set.samples:
            which = "held out from training" if sample_set.first is None else "to draw from"
            print(
                f"{path.parents[1].name}: `samples` is {sample_set.samples}, but there are "
                f"{len(items)} {which}: using all."
            )
        samples = prepared(sample_set, module, corpus, items, path)
    save_samples(path, samples)
    return Kept(sample_files(path, samples))


def prepared(
    sample_set: SampleSet, module: Any, corpus: Corpus, items: list[Item], path: Path
) -> Samples:
    ids = [item.id for item in items]
    labels = [item.label for item in items if item.label is not None]
    known = labels if len(labels) == len(ids) else None
    total = len(corpus.train) + len(corpus.validation)
    facts: dict[str, Any] = {"classes": corpus.classes, "total": total}
    rows = [item.row for item in items]
    if corpus.kind == "text":
        texts = [item.load() for item in items]
        reader = text_reader(sample_set.model, module)
        tokens = reader.texts(texts, sample_set.data.max_tokens)
        facts["class_token"] = tokens[0][0] in (
            reader.tokenizer.cls_token_id,
            reader.tokenizer.bos_token_id,
        )
        hashes = [input_hash(canonical(text)) for text in texts]
        return Samples(ids, known, tokens=tokens, hashes=hashes, source_rows=rows, facts=facts)
    preprocess = image_preprocess(
        sample_set.model, module, whole_image=bool(sample_set.data.builtin)
    )
    require_space(
        path, len(items) * preprocess.resize(items[0].load()).nbytes, "Decoding the samples"
    )
    by_id = {}

    def decode(item: Item) -> np.ndarray:
        image = item.load()
        by_id[item.id] = input_hash(str(image.size), image.convert("RGB").tobytes())
        return preprocess.resize(image)

    save_pixels(path, items, decode)
    facts |= {"mean": preprocess.mean, "std": preprocess.std}
    return Samples(ids, known, hashes=[by_id[name] for name in ids], source_rows=rows, facts=facts)

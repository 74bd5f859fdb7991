"""Draw a run's samples, and decode or tokenise them once for all checkpoints."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from layerscope.data.corpus import Corpus, Item
from layerscope.data.sample_files import (
    decoded,
    sample_files,
    save_inputs,
    save_pixels,
    save_samples,
)
from layerscope.data.samples import Samples
from layerscope.data.sources import open_corpus
from layerscope.data.user_code import imported
from layerscope.errors import InputError
from layerscope.identity import input_hash
from layerscope.models.anatomy import decoder_start
from layerscope.models.commits import Commits
from layerscope.models.loaders import seeded
from layerscope.models.loading import image_preprocess, load_model, text_reader
from layerscope.models.sample_draw import draw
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

    def pinned(self, commits: Commits) -> SampleSet:
        first = self.first and commits.checkpoint(self.first)
        return replace(self, model=commits.model(self.model), first=first)

    def module(self) -> Any:
        return load_model(self.model, self.first, torch.device("cpu")).module

    def draw(self, corpus: Corpus) -> tuple[list[Item], list[Item]]:
        return corpus.draw(self.samples, self.probe_seed, for_training=self.first is None)

    def own_samples(self, module: Any, count: int) -> Samples:
        """A draw from the batches of the user's function, which runs under a fixed seed."""
        function = imported(str(self.data.python), self.data.args)
        with seeded(0):
            batches = function()
        if not isinstance(batches, Iterable):
            kind = type(batches).__name__
            raise InputError(f"{self.data.python} must return batches, and returned {kind}.")
        samples = draw(batches, count, module, self.probe_seed).samples
        if len(samples) < 2:
            raise InputError(f"{self.data.python} gives one sample. At least two are needed.")
        return samples


def with_saved_inputs(samples: Samples, path: Path) -> Samples:
    return replace(samples, inputs=save_inputs(path, samples.inputs)) if samples.inputs else samples


def write_sample_set(sample_set: SampleSet, module: Any, path: Path) -> Kept:
    data = sample_set.data
    if data.task or data.concepts:
        samples = text_reader(sample_set.model, module).prompts(data)
    elif data.python:
        samples = with_saved_inputs(sample_set.own_samples(module, sample_set.samples), path)
    else:
        corpus = open_corpus(data)
        samples = prepared(sample_set, module, corpus, sample_set.draw(corpus)[0], path)
    if not samples.marks and len(samples) < sample_set.samples:
        which = "held out from training" if sample_set.first is None else "to draw from"
        print(
            f"{path.parents[1].name}: `samples` is {sample_set.samples}, but there are "
            f"{len(samples)} {which}: using all."
        )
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
        limit = sample_set.data.max_tokens
        tokens = reader.texts(texts, limit)
        specials = reader.tokenizer.cls_token_id, reader.tokenizer.bos_token_id
        facts["class_token"] = all(each[0] in specials for each in tokens)
        targets = [item.target for item in items if item.target is not None]
        return replace(
            Samples(ids, known, source_rows=rows, facts=facts),
            tokens=tokens,
            decoder_tokens=reader.targets(targets, limit, decoder_start(module)) if targets else [],
            hashes=[
                input_hash(canonical(x), i.target or "") for x, i in zip(texts, items, strict=True)
            ],
        )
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

    inputs = []
    if preprocess.one_shape:
        save_pixels(path, items, decode)
    else:
        inputs = save_inputs(path, ({"": pixels[None]} for pixels in decoded(items, decode)))
    facts |= {"mean": preprocess.mean, "std": preprocess.std}
    hashes = [by_id[name] for name in ids]
    return Samples(ids, known, inputs=inputs, hashes=hashes, source_rows=rows, facts=facts)

"""Decode the training images once, so that no epoch reads a full-size file."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from layerscope.data.corpus import Item
from layerscope.data.sample_files import save_pixels, save_samples
from layerscope.data.samples import Samples
from layerscope.data.sources import open_corpus
from layerscope.errors import InputError
from layerscope.models.commits import read_commits
from layerscope.models.loading import image_preprocess, load_model
from layerscope.settings.sections import Data, Model
from layerscope.storage.receipts import Kept


def decode(training: Path, model: Model, data: Data) -> Kept:
    model = read_commits(training.parents[2]).model(model)
    validation = training.with_name("validation.json")
    corpus = open_corpus(data)
    if len(corpus.classes) < 2 or not corpus.train:
        raise InputError("training needs training images in two or more class folders.")
    for item in corpus.train + corpus.validation:
        if item.label is None:
            raise InputError(
                f"training needs every image in a class folder, and {item.id} is in none."
            )
    module = load_model(model, None, torch.device("cpu")).module
    preprocess = image_preprocess(model, module, whole_image=bool(data.builtin))
    channels, height, width = preprocess.resize(corpus.train[0].load()).shape
    stored = round(width / preprocess.crop), round(height / preprocess.crop)
    aspects: dict[str, float] = {}

    def squashed(item: Item) -> np.ndarray:
        """The whole image at a fixed size. Its true aspect is kept for drawing crops."""
        image = item.load().convert("L" if channels == 1 else "RGB")
        aspects[item.id] = image.width / image.height
        pixels = np.asarray(image.resize(stored, Image.Resampling.BICUBIC, reducing_gap=3))
        return np.atleast_3d(pixels).transpose(2, 0, 1)

    save_pixels(training, corpus.train, squashed)
    save_pixels(validation, corpus.validation, lambda item: preprocess.resize(item.load()))
    facts = {
        "classes": corpus.classes,
        "mean": preprocess.mean,
        "std": preprocess.std,
        "size": [height, width],
    }
    facts |= {
        "aspects": [aspects[item.id] for item in corpus.train],
        "mirrors": data.mirrors,
    }
    for path, items in ((training, corpus.train), (validation, corpus.validation)):
        save_samples(
            path,
            Samples([item.id for item in items], [str(item.label) for item in items], facts=facts),
        )
    return Kept([validation, training.with_suffix(".npy"), validation.with_suffix(".npy")])

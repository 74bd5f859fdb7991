"""The user's own model, built by their function, and how images reach it."""

from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from PIL.Image import Image, Resampling

from layerscope.data.user_code import imported
from layerscope.errors import InputError
from layerscope.models.anatomy import unwrapped
from layerscope.models.loaders import seeded
from layerscope.models.preprocess import Preprocess
from layerscope.models.weights import read_weights, require_backbone
from layerscope.settings.sections import Model


def load(spec: Model, path: str | None) -> torch.nn.Module:
    """The user's function runs under a fixed seed, so that every job builds the same model."""
    build = imported(str(spec.python), spec.args)
    with seeded(0):
        model = unwrapped(build())
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"{spec.python} must return a torch.nn.Module, and returned {type(model).__name__}."
        )
    if path:
        expected = model.state_dict(keep_vars=True)
        state = read_weights(Path(path), spec, expected.keys())
        fitting = {k: v for k, v in state.items() if k in expected and v.shape == expected[k].shape}
        loaded = {id(expected[name]) for name in fitting}  # tied weights may be saved only once
        lacking = [name for name, tensor in expected.items() if id(tensor) not in loaded]
        parts = {name for name, _ in model.named_children()}
        foreign = [name for name in state.keys() - expected.keys() if name.split(".")[0] in parts]
        require_backbone(path, lacking, foreign)
        model.load_state_dict(fitting, strict=False)
    return model


def preprocess(spec: Model, module: torch.nn.Module) -> Preprocess:
    """Grey if `mean`, or else the model's first convolution, has one channel."""
    first = next((m for m in module.modules() if isinstance(m, torch.nn.Conv2d)), None)
    channels = len(spec.mean) if spec.mean else first.in_channels if first else 3
    mean, std = (np.broadcast_to(x, channels).tolist() for x in (spec.mean or 0, spec.std or 1))

    def resize(image: Image) -> np.ndarray:
        image = image.convert("L" if channels == 1 else "RGB")
        if side := spec.image_size:
            image = ImageOps.fit(
                image, (side, side), Resampling.BICUBIC, (1 - (spec.crop or 1)) / 2
            )
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    return Preprocess(resize, mean, std, one_shape=bool(spec.image_size))

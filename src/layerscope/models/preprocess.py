"""A model's own way to prepare an image, split so that the slow half is done once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL.Image import Image


@dataclass(frozen=True)
class Preprocess:
    resize: Callable[[Image], np.ndarray]
    """To C x H x W values from 0 to 255. They are bytes, unless that would round them."""
    mean: list[float]
    std: list[float]
    crop: float = 1.0
    one_shape: bool = True
    """Whether every image becomes bytes of the same shape."""


def normalised(pixels: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    return (pixels.float() / 255 - mean[:, None, None]) / std[:, None, None]

"""Training batches: cropped, mirrored and normalised on the model's device, a batch at a time."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.nn import functional as F

from layerscope.data.samples import Samples
from layerscope.models.preprocess import normalised
from layerscope.settings.sections import Train

ATTEMPTS = 10
WIDEST = 4 / 3


def class_numbers(samples: Samples) -> torch.Tensor:
    number = {name: i for i, name in enumerate(samples.facts["classes"])}
    return torch.tensor([number[label] for label in samples.labels or ()])


def random_crops(
    aspects: np.ndarray, min_area: float, flip: bool, rng: np.random.Generator
) -> torch.Tensor:
    """A random resized crop for each image, as the N x 2 x 3 maps that `affine_grid` takes.

    Like torchvision's, a crop gets ten attempts to fit, and is otherwise the largest central one.
    """
    count = len(aspects)
    area = rng.uniform(min_area, 1, (count, ATTEMPTS))
    relative = np.exp(rng.uniform(-1, 1, (count, ATTEMPTS)) * math.log(WIDEST)) / aspects[:, None]
    sides = np.sqrt(np.stack([area * relative, area / relative], axis=-1))
    fits = (sides <= 1).all(axis=-1)
    central = aspects.clip(1 / WIDEST, WIDEST) / aspects
    found = fits.any(axis=1, keepdims=True)
    side = np.where(
        found,
        sides[np.arange(count), fits.argmax(axis=1)],
        np.stack([central, 1 / central], 1).clip(max=1),
    )
    maps = np.zeros((count, 2, 3), np.float32)
    maps[:, 0, 0], maps[:, 1, 1] = side.T
    maps[:, :, 2] = found * (1 - side) * rng.uniform(-1, 1, (count, 2))
    maps[:, 0, 0] *= rng.choice([1, -1 if flip else 1], count)
    return torch.from_numpy(maps)


class Feed:
    """Every process draws the same epoch, and takes its own share of each batch."""

    def __init__(self, samples: Samples, recipe: Train, device: torch.device, rank: int) -> None:
        assert samples.pixels is not None
        self.pixels, self.facts = samples.pixels, samples.facts
        self.recipe, self.device, self.rank = recipe, device, rank
        self.labels = class_numbers(samples).to(device)
        self.mean, self.std = (
            torch.tensor(self.facts[key], device=device) for key in ("mean", "std")
        )
        self.batch_size = min(
            recipe.batch_size, len(samples) // recipe.processes * recipe.processes
        )
        self.steps = len(samples) // self.batch_size
        self.resident: torch.Tensor | None = None

    def move_in(self) -> None:
        """Keep the images on the GPU, if they fit beside what an epoch has already taken."""
        on_gpu = self.device.type == "cuda" and self.resident is None
        if on_gpu and self.pixels.nbytes < 0.8 * torch.cuda.mem_get_info(self.device)[0]:
            self.resident = torch.empty(self.pixels.shape, dtype=torch.uint8, device=self.device)
            for start in range(0, len(self.pixels), 1024):
                self.resident[start : start + 1024] = torch.tensor(
                    self.pixels[start : start + 1024]
                )

    def epoch(self, seed: int, epoch: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        rng = np.random.default_rng([seed, epoch])
        order = rng.permutation(len(self.pixels))[: self.steps * self.batch_size]
        order = order.reshape(self.steps, self.recipe.processes, -1)[:, self.rank]
        flip = self.recipe.flip and self.facts["mirrors"]
        maps = random_crops(np.array(self.facts["aspects"]), self.recipe.min_crop, flip, rng).to(
            self.device
        )
        placed = torch.from_numpy(order).to(self.device)
        stream = (
            self._read_ahead(order)
            if self.resident is None
            else (self.resident[rows] for rows in placed)
        )
        for rows, pixels in zip(placed, stream, strict=True):
            images = normalised(pixels, self.mean, self.std)
            grid = F.affine_grid(
                maps[rows], [*images.shape[:2], *self.facts["size"]], align_corners=False
            )
            yield (
                F.grid_sample(images, grid, padding_mode="border", align_corners=False),
                self.labels[rows],
            )

    def _read_ahead(self, order: np.ndarray) -> Iterator[torch.Tensor]:
        def read(rows: np.ndarray) -> torch.Tensor:
            pixels = torch.from_numpy(self.pixels[rows])
            return pixels.pin_memory() if self.device.type == "cuda" else pixels

        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(read, order[0])
            for rows in [*order[1:], order[0]]:
                ready, coming = coming.result(), pool.submit(read, rows)
                yield ready.to(self.device, non_blocking=True)

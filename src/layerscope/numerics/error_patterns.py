"""How the errors of several values go together, so that their difference gets its own interval.

The samples are split into two halves in 33 fixed ways. A value's error pattern says how much it
differs between the halves of each split. Two values that were measured on the same samples have
errors that correlate as their patterns do. A table stores a pattern as one letter per split.
"""

from collections.abc import Sequence
from functools import lru_cache
from string import ascii_letters

import numpy as np

PARTITIONS = 11
HALVINGS = np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])
"""The three ways to join four quarters into two halves."""
SPLITS = PARTITIONS * len(HALVINGS)
LEVELS = 25
"""The letters from a to Y stand for the whole numbers from minus this to plus this."""
_LETTERS = np.frombuffer(ascii_letters.encode(), np.uint8)
_NUMBERS = np.zeros(256)
_NUMBERS[_LETTERS] = np.arange(len(_LETTERS)) - LEVELS


@lru_cache(maxsize=8)
def quarters(count: int) -> np.ndarray:
    """Each sample's quarter, from 0 to 3, in each random partition: partitions x samples.

    The samples that are left over get 4. Adding samples leaves nearly all others in place.
    """
    ranks = np.random.default_rng(0).random((count, PARTITIONS)).T.argsort().argsort()
    return np.minimum(ranks // max(count // 4, 1), 4).astype(np.int8)


def splits(count: int) -> np.ndarray:
    """For each split, +1 for the samples of one half and -1 for the others: splits x samples."""
    signs = np.pad(HALVINGS, ((0, 0), (0, 1)))[:, quarters(count)]
    return signs.swapaxes(0, 1).reshape(SPLITS, count)


def as_letters(errors: np.ndarray) -> np.ndarray:
    """The text of each pattern along the first axis. It is empty where there is no error."""
    errors = np.nan_to_num(np.moveaxis(errors, 0, -1), posinf=0, neginf=0)
    largest = np.abs(errors).max(axis=-1, keepdims=True)
    letters = _LETTERS[np.rint(errors / largest.clip(1e-300) * LEVELS).astype(int) + LEVELS]
    codes = np.ascontiguousarray(letters * (largest > 0))
    return codes.view(f"S{codes.shape[-1]}")[..., 0].astype(str).astype(object)


def as_directions(patterns: Sequence[str]) -> np.ndarray:
    """A unit vector for each pattern, and zeros for an empty one: patterns x splits."""
    codes = np.array(patterns, f"S{SPLITS}").view(np.uint8).reshape(len(patterns), SPLITS)
    errors = _NUMBERS[codes]
    return errors / np.linalg.norm(errors, axis=1, keepdims=True).clip(1)

"""A collection of images or texts, its split, and the fixed order in which it is sampled."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from layerscope.errors import InputError, unknown

VALIDATION_SHARE = 0.2


@dataclass(frozen=True)
class Item:
    id: str
    label: str | None
    load: Callable[[], Any]
    """Gives a PIL image, a text, or a list of chat messages."""
    row: int
    """Its place in the data, from 0: its line, its row, or its place among the sorted files."""
    draw_key: int | None = None
    """What the seeded order depends on, if not the id. Line-aligned files then draw alike."""
    target: str | None = None
    """The text that the decoder of an encoder-decoder reads."""


@dataclass(frozen=True)
class Corpus:
    kind: Literal["image", "text"]
    train: list[Item]
    validation: list[Item]
    drawn: bool = False
    """Whether we drew the split, because the data came without one."""

    @property
    def classes(self) -> list[str]:
        return sorted(
            {item.label for item in self.train + self.validation if item.label is not None}
        )

    def keeping(self, classes: list[str]) -> Corpus:
        for name in set(classes) - set(self.classes):
            raise unknown("class", name, self.classes)
        kept = set(classes)
        train, validation = (
            [i for i in split if i.label in kept] for split in (self.train, self.validation)
        )
        return replace(self, train=train, validation=validation)

    def with_split(self) -> Corpus:
        """If there is no validation split, hold out a random 20% of each class."""
        if self.validation:
            return self
        by_class = defaultdict(list)
        for item in shuffled(self.train, "split"):
            by_class[item.label].append(item.id)
        held = {id for ids in by_class.values() for id in ids[: round(VALIDATION_SHARE * len(ids))]}
        train = [item for item in self.train if item.id not in held]
        return Corpus(
            self.kind, train, [item for item in self.train if item.id in held], drawn=True
        )

    def draw(self, samples: int, seed: int, for_training: bool) -> tuple[list[Item], list[Item]]:
        """The samples to measure, and the rest.

        They come from the validation split. If we drew that split ourselves and the run does not
        train, they can come from all of the data.
        """
        ordered = shuffled(self.validation, seed) + shuffled(self.train, seed)
        available = len(ordered) if self.drawn and not for_training else len(self.validation)
        count = min(samples, available)
        if count < 2:
            raise InputError(
                f"the data has only {count} sample(s) to measure. At least two are needed."
            )
        return ordered[:count], ordered[count:]


def shuffled(items: list[Item], seed: object) -> list[Item]:
    """A random order by hash, so that adding an item does not reorder the others."""

    def rank(item: Item) -> bytes:
        key = item.id if item.draw_key is None else item.draw_key
        return hashlib.sha256(ascii((seed, key)).encode()).digest()

    return sorted(items, key=rank)

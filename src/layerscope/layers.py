"""What the names of layers and poolings mean, and layers that are read only when needed."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from layerscope.errors import InputError, unknown

OUTSIDE_BLOCKS = {"embed": -1, "patch_embed": -1, "pos_embed": -1, "final_norm": 1}
EACH_TOKEN = "none"
"""The pooling under which each token is a sample."""
POSITION = r"position_-?\d+"
"""The name of a pooling that takes the token at one position."""


def pooling_named(given: object) -> str:
    """A pooling's name, where a bare number means that position."""
    return f"position_{int(text)}" if re.fullmatch(r"-?\d+", text := str(given)) else text


def block_name(number: int) -> str:
    return f"block_{number:02d}"


def depth_key(name: str) -> tuple[int, list[Any]]:
    """Sorts the embeddings first, the final norm last, and numbers in numeric order."""
    parts = [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
    return OUTSIDE_BLOCKS.get(name, 0), parts


def by_depth(layers: Iterable[str]) -> list[str]:
    """The distinct names, sorted if they are all ours. Other names keep their order."""
    names = list(dict.fromkeys(layers))
    ours = all(name in OUTSIDE_BLOCKS or re.fullmatch(r"block_\d+", name) for name in names)
    return sorted(names, key=depth_key) if ours else names


def blocks(layers: Iterable[str]) -> list[str]:
    """The blocks among these layers. If none is named as one, all count."""
    names = list(dict.fromkeys(layers))
    return [name for name in names if re.fullmatch(r"block_\d+", name)] or names


def follows(later: str, earlier: str) -> bool:
    """Whether `later` comes directly after `earlier`. Assumed unless both are numbered blocks."""
    first, second = (re.fullmatch(r"block_(\d+)", name) for name in (earlier, later))
    return not (first and second) or int(second[1]) == int(first[1]) + 1


def evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Up to `count` items, evenly spaced from the first to the last."""
    picks = {i * (len(items) - 1) // max(count - 1, 1) for i in range(count)}
    return [items[i] for i in sorted(picks)] if items else []


def is_pattern(name: str) -> bool:
    return bool(set(name) & set("*?["))


def select(wanted: Iterable[str], available: Iterable[str]) -> list[str]:
    """Resolve a user's layer names and globs, where a bare number means that block."""
    valid, chosen = list(available), []
    for name in map(str, wanted):
        if re.fullmatch(r"-\d+", name):
            raise InputError(
                f"the layer {name} is unknown: blocks are numbered from 1 at the input."
            )
        name = block_name(int(name)) if name.isdigit() and name not in valid else name
        # A glob also matches each pass of a shared module, which is named like `norm@2`.
        matches = (x for x in valid if fnmatchcase(x, name) or fnmatchcase(x, f"{name}@*"))
        if not (found := [name] if name in valid else list(matches)):
            raise unknown("layer", name, valid)
        chosen += found
    return list(dict.fromkeys(chosen))


class LazyLayers(Mapping[str, Any]):
    """A mapping that fetches a value each time it is asked for, and keeps none."""

    def __init__(self, names: Sequence[str], fetch: Callable[[str], Any]) -> None:
        self._names, self._fetch = names, fetch

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._fetch(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

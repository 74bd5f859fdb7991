"""Ordered lists of words, and the sentences that they are read in."""

from dataclasses import dataclass

from layerscope.data.text_files import read_list
from layerscope.errors import InputError
from layerscope.settings.sections import Data

MAX_CONCEPTS = 200
COLUMNS = "concept", "concepts", "word", "words", "text"


@dataclass(frozen=True)
class Concepts:
    words: list[str]
    cyclic: bool
    frames: list[str]
    """The sentences differ before the word, since a causal model sees only what precedes it."""


BUILT_IN = {
    "weekdays": Concepts(
        ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
        True,
        [
            "Today is {}.",
            "The meeting is on {}.",
            "I will see you next {}.",
            "It happened last {}.",
            "The shop is closed every {}.",
            "Tomorrow will be {}.",
        ],
    ),
    "months": Concepts(
        [
            "January",
            "February",
            "March",
            "April",
            "May",
            "June",
            "July",
            "August",
            "September",
            "October",
            "November",
            "December",
        ],
        True,
        [
            "The month is {}.",
            "The meeting is in {}.",
            "I will see you next {}.",
            "It happened last {}.",
            "The shop is closed every {}.",
            "She was born in {}.",
        ],
    ),
    "sizes": Concepts(
        ["tiny", "little", "small", "medium", "big", "large", "huge"],
        False,
        [
            "The box is {}.",
            "The house looked {}.",
            "Its size is {}.",
            "The animal we saw was {}.",
            "The portion they served was {}.",
            "I would call that stone {}.",
        ],
    ),
}
NEUTRAL_FRAMES = [
    "The word is {}.",
    "She said {}.",
    "I was thinking about {}.",
    "They wrote down {}.",
    "The answer is {}.",
    "It was {}.",
]


def build_concepts(data: Data) -> Concepts:
    assert data.concepts is not None
    if isinstance(data.concepts, str) and (known := BUILT_IN.get(data.concepts)):
        return Concepts(known.words, known.cyclic, data.frames or known.frames)
    columns = [data.column] if data.column else COLUMNS
    words = read_list(data.concepts, columns, hint=", or name its header under `data.column`")
    if not 4 <= len(words) <= MAX_CONCEPTS:
        raise InputError(
            f"data.concepts: expected 4 to {MAX_CONCEPTS} entries, one per line, and found "
            f"{len(words)}."
        )
    if twice := [word for word in words if words.count(word) > 1]:
        raise InputError(f"data.concepts: {twice[0]!r} appears twice in the list.")
    return Concepts(words, data.cyclic, data.frames or NEUTRAL_FRAMES)

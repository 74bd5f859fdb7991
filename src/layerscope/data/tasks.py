"""In-context classification tasks: their examples, prompts and controls."""

import random
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from layerscope.data.text_files import require_table
from layerscope.errors import InputError
from layerscope.settings.sections import Data

type Example = tuple[str, str]
"""An input and its label."""
type Span = tuple[int, int]


@dataclass(frozen=True)
class Task:
    examples: list[Example]
    queries: list[Example]
    template: str
    separator: str

    def context(self, examples: list[Example]) -> tuple[str, list[Span]]:
        """The examples as text, and where in it each input stands."""
        before, rest = self.template.split("{input}", 1)
        parts, spans, start = [], [], len(before)
        for given, label in examples:
            parts.append(before + given + rest.replace("{label}", label) + self.separator)
            spans.append((start, start + len(given)))
            start += len(parts[-1])
        return "".join(parts), spans

    def question(self, given: str) -> str:
        """An example up to where its label would stand."""
        return self.template.split("{label}", 1)[0].replace("{input}", given)

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(label for _, label in self.examples))


@dataclass(frozen=True)
class Condition:
    shown: list[Example]
    """What the prompt lists."""
    measured: list[Example]
    """The last examples of the prompt, with the labels that metrics use."""


def build_task(data: Data) -> Task:
    examples, queries = _modular(data) if data.task == "modular" else _from_file(data)
    if data.order == "shuffled":
        random.Random(0).shuffle(examples)
    elif data.order == "by_label":
        examples = [example for group in grouped(examples).values() for example in group]
    return Task(examples, queries, data.template, data.separator)


def _modular(data: Data) -> tuple[list[Example], list[Example]]:
    labels, (low, high) = data.labels or ascii_uppercase[: data.modulus], data.range

    def examples(numbers: range) -> list[Example]:
        # 1 takes the first label, and 0 the last.
        return [
            (str(x), labels[x % data.modulus - 1])
            for x in numbers
            if x % data.modulus in data.residues
        ]

    beyond = range(high + 1, high + 1 + data.held_out * data.modulus)
    return examples(range(low, high + 1)), examples(beyond)


def _from_file(data: Data) -> tuple[list[Example], list[Example]]:
    path = Path(str(data.task)).expanduser()
    table = require_table(path, [data.column or "input"], data.label_column)
    labels = table.texts((data.label_column or "label").lower())
    rows = list(dict.fromkeys(zip(table.texts(table.key), labels, strict=True)))
    by_label = grouped(rows)
    if len(by_label) < 2 or min(map(len, by_label.values())) < 3:
        raise InputError(
            f"{path}: a task needs two or more labels, with three or more inputs each."
        )
    held = {
        row for group in by_label.values() for row in group[-min(data.held_out, len(group) // 3) :]
    }
    return [row for row in rows if row not in held], [row for row in rows if row in held]


def grouped(examples: list[Example]) -> dict[str, list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example[1]].append(example)
    return groups


def controls(task: Task) -> dict[str, Condition]:
    rng, examples = random.Random(1), task.examples

    def mixed(items: list[Any]) -> list[Any]:
        return rng.sample(items, len(items))

    def relabelled() -> list[Example]:
        return list(zip([x for x, _ in examples], mixed([y for _, y in examples]), strict=True))

    reordered, arbitrary = mixed(examples), relabelled()
    second = mixed(arbitrary)
    return {
        # Position no longer gives the label away.
        "shuffled_order": Condition(reordered, reordered),
        # The prompt teaches nothing. Clusters by the true label that remain come from the tokens.
        "shuffled_labels": Condition(relabelled(), examples),
        # Spelling says nothing of these labels. An input is measured when it comes the second
        # time, because only then has the context told its label.
        "arbitrary_labels": Condition(mixed(arbitrary) + second, second),
    }


def with_shots(task: Task, shots: int) -> Task:
    """The task with only the first `shots` examples of each label."""
    kept = {example for group in grouped(task.examples).values() for example in group[:shots]}
    return replace(task, examples=[example for example in task.examples if example in kept])

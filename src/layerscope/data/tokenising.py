"""Texts, tasks and concepts as token sequences."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from layerscope.data.concepts import Concepts
from layerscope.data.samples import Samples
from layerscope.data.tasks import Condition, Span, Task, controls
from layerscope.errors import InputError


@dataclass(frozen=True)
class Reader:
    tokenizer: Any
    context: int
    """The most tokens that the model takes."""

    def texts(self, texts: list[str], limit: int | None) -> list[list[int]]:
        limit = min(limit or self.context, self.context)
        # One token more than the limit tells which texts are too long.
        tokens = self.tokenizer(texts, truncation=True, max_length=limit + 1)["input_ids"]
        long = [i for i, ids in enumerate(tokens) if len(ids) > limit]
        for i in long:
            tokens[i] = self.tokenizer(texts[i], truncation=True, max_length=limit)["input_ids"]
        if long:
            print(f"Cut {len(long)} of {len(texts)} texts to {limit} tokens.")
        if [] in tokens:
            raise InputError(f"the text {texts[tokens.index([])]!r} has no tokens.")
        return tokens

    def require_fit(self, length: int) -> None:
        if length > self.context:
            raise InputError(
                f"the prompt has {length:,} tokens and the model takes {self.context:,}. Use fewer "
                "examples (a task's controls need room for twice its prompt)."
            )

    def marked(self, text: str, spans: list[Span]) -> tuple[list[int], list[int]]:
        """The text tokenised whole, and the position of the last token of each span."""
        encoded = self.tokenizer(text, return_offsets_mapping=True, verbose=False)
        self.require_fit(len(encoded["input_ids"]))
        last = {
            char: i
            for i, (start, end) in enumerate(encoded["offset_mapping"])
            for char in range(start, end)
        }
        positions = [
            max((last[char] for char in range(*span) if char in last), default=-1) for span in spans
        ]
        if -1 in positions:
            raise InputError(f"the tokenizer drops {text[slice(*spans[positions.index(-1)])]!r}.")
        return encoded["input_ids"], positions

    def task(self, task: Task) -> Samples:
        def read(condition: Condition) -> Samples:
            text, spans = task.context(condition.shown)
            prompt = text + task.question(task.queries[0][0]).rstrip(" ")
            tokens, positions = self.marked(prompt, spans[-len(condition.measured) :])
            ids, labels = (list(column) for column in zip(*condition.measured, strict=True))
            marks = [[0, position, i] for i, position in enumerate(positions)]
            return Samples(ids, labels, tokens=[tokens], marks=marks, facts={"prompt": prompt})

        result = read(Condition(task.examples, task.examples))
        others = {name: read(condition) for name, condition in controls(task).items()}
        return replace(result, controls=others, facts=result.facts | {"task": asdict(task)})

    def concepts(self, concepts: Concepts) -> Samples:
        sequences: list[list[int]] = []
        marks = []
        for i, word in enumerate(concepts.words):
            for frame in concepts.frames:
                start = frame.index("{}")
                tokens, [position] = self.marked(
                    frame.replace("{}", word), [(start, start + len(word))]
                )
                marks.append([len(sequences), position, i])
                sequences.append(tokens)
        return Samples(
            concepts.words,
            concepts.words,
            tokens=sequences,
            marks=marks,
            facts={"cyclic": concepts.cyclic},
        )

"""Texts, tasks and concepts as token sequences."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from jinja2 import TemplateError

from layerscope.data.chat import Input, Messages, opening
from layerscope.data.concepts import Concepts, build_concepts
from layerscope.data.samples import Samples
from layerscope.data.tasks import Condition, Span, Task, build_task, controls
from layerscope.errors import InputError
from layerscope.identity import input_hash
from layerscope.settings.sections import Data


@dataclass(frozen=True)
class Reader:
    tokenizer: Any
    context: int
    """The most tokens that the model takes."""

    def texts(self, inputs: Sequence[Input], limit: int | None) -> list[list[int]]:
        limit = min(limit or self.context, self.context)
        texts = [each if isinstance(each, str) else self._templated(each) for each in inputs]

        # A chat template writes the special tokens itself, and a user's text may have them too.
        start = self.tokenizer.decode(self.tokenizer("a")["input_ids"][:1])
        has_start = start in self.tokenizer.all_special_tokens
        plain = [
            isinstance(each, str) and not (has_start and each.startswith(start)) for each in inputs
        ]

        def encode(rows: Iterable[int], length: int) -> dict[int, list[int]]:
            found: dict[int, list[int]] = {}
            for is_plain in (True, False):
                if alike := [i for i in rows if plain[i] == is_plain]:
                    encoded = self.tokenizer(
                        [texts[i] for i in alike],
                        add_special_tokens=is_plain,
                        truncation=True,
                        max_length=length,
                    )
                    found |= dict(zip(alike, encoded["input_ids"], strict=True))
            return found

        # One token more than the limit tells which texts are too long.
        found = encode(range(len(texts)), limit + 1)
        long = [i for i, ids in found.items() if len(ids) > limit]
        tokens = [ids for _, ids in sorted((found | encode(long, limit)).items())]
        if long:
            print(f"Cut {len(long)} of {len(texts)} texts to {limit} tokens.")
        if [] in tokens:
            raise InputError(f"the text {texts[tokens.index([])]!r} has no tokens.")
        return tokens

    def targets(self, texts: Sequence[str], limit: int | None, start: int) -> list[list[int]]:
        """What a decoder reads while it predicts these texts: each shifted right by one token."""
        limit = min(limit or self.context, self.context)
        encoded = self.tokenizer(text_target=list(texts), truncation=True, max_length=limit)
        return [[start, *ids[:-1]] for ids in encoded["input_ids"]]

    def _templated(self, messages: Messages) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(
                "the data holds chat messages, but the model's tokenizer has no chat template. "
                "Use an instruction-tuned model, or write each conversation as one text."
            )
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False))
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"the model's chat template refuses the conversation {opening(messages)!r}: {error}"
            ) from None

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

    def prompts(self, data: Data) -> Samples:
        """The samples of a task or of concepts."""
        return self.task(build_task(data)) if data.task else self.concepts(build_concepts(data))

    def task(self, task: Task) -> Samples:
        def read(condition: Condition) -> Samples:
            text, spans = task.context(condition.shown)
            prompt = text + task.question(task.queries[0][0]).rstrip(" ")
            tokens, positions = self.marked(prompt, spans[-len(condition.measured) :])
            ids, labels = (list(column) for column in zip(*condition.measured, strict=True))
            marks = [[0, position, i] for i, position in enumerate(positions)]
            hashes = [input_hash(prompt[:end]) for _, end in spans[-len(ids) :]]
            facts = {"prompt": prompt}
            return Samples(ids, labels, tokens=[tokens], marks=marks, hashes=hashes, facts=facts)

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
            hashes=[input_hash(word, *concepts.frames) for word in concepts.words],
            facts={"cyclic": concepts.cyclic},
        )

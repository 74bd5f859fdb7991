"""Lists, labels, conversations and names, as people write them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hooks import close, hooked
from support import ROOT, TEXT_LABELS, TEXTS, run_stages, small_llama, stored

from layerscope.data.concepts import build_concepts
from layerscope.data.sources import open_corpus
from layerscope.errors import InputError
from layerscope.pipeline.config.loading import load_study
from layerscope.settings.sections import Data

CITIES = ["New York, NY", "Paris", '"Oslo"', "9.10"]
QUOTED = '"New York, NY"\nParis\n"""Oslo"""\n9.10\n'


def concepts(name, content, **data):
    Path(name).write_text(content)
    return build_concepts(Data(concepts=name, **data)).words


def texts(name, content, **data):
    Path(name).write_text(content)
    items = open_corpus(Data(texts=name, **data)).validation
    return [(item.load(), item.label) for item in items]


def study(text):
    Path("my.yaml").write_text(text)
    return load_study(ROOT / "config/config.yaml", [Path("my.yaml")], {})


def test_concepts_saved_as_a_table(here):
    assert concepts("a.csv", "concept\n" + QUOTED) == CITIES
    assert concepts("a.csv", "City\n" + QUOTED, column="city") == CITIES
    assert (
        concepts("a.csv", "rank;word\n" + "".join(f"1;{x}" for x in QUOTED.splitlines(True)))
        == CITIES
    )
    assert concepts("a.txt", "\n".join(["word", *CITIES])) == ["word", *CITIES]
    with pytest.raises(InputError, match=r"'city', which may be a header .* `data\.column`"):
        concepts("a.csv", "city\n" + QUOTED)


@pytest.mark.parametrize("content", ["class\n2\n7\n", '"2"\n"7"\n', "id,label\n0,2\n1,7\n"])
def test_classes_saved_as_a_table(here, content):
    Path("a.csv").write_text(content)
    assert open_corpus(Data(builtin="mnist", classes="a.csv")).classes == ["2", "7"]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Good, very",a\nBad,b\n',
        "My reviews\n\nLabel;Text\na;Good, very\nb;Bad\n",
        '{"text": "Good, very", "label": "a"}\n{"text": "Bad", "label": "b"}\n',
    ],
)
def test_a_table_in_a_txt_file(here, content):
    assert texts("a.txt", content) == [("Good, very", "a"), ("Bad", "b")]


def test_a_txt_file_is_refused_by_name_or_is_prose(here):
    for content in ("sentence,label\nGood,a\nBad,b\n", "sentence\tclass\nGood\ta\nBad\tb\n"):
        with pytest.raises(InputError, match=r"a\.txt: no header names a `text` column"):
            texts("a.txt", content)
    prose = ["Image, text, and sound", "Sign, label, or tag it"]
    assert texts("a.txt", "\n".join(prose)) == [(line, None) for line in prose]


@pytest.mark.hub
@pytest.mark.parametrize("key", ["text", "messages"])
def test_conversations_go_through_the_chat_template(here, key):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = small_llama(vocab_size=len(tokenizer))
    for part in (model, tokenizer):
        part.save_pretrained("chat")
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": label}]
        for text, label in zip(TEXTS[:6], TEXT_LABELS, strict=False)
    ]
    Path("a.jsonl").write_text("\n".join(json.dumps({key: chat}) for chat in chats))
    run = {"model": {"hf": "chat"}, "data": {"texts": "a.jsonl"}}
    file = stored(run_stages(run, measure=False))
    for name, found in zip(file["sample_id"], file["mean"]["block_02"], strict=True):
        chat = chats[int(name.split(":")[0]) - 1]
        ids = torch.tensor([tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]])
        close(found, hooked(model, model.model.layers, ids)[1][0, 1:].mean(0))
    Path("chat/chat_template.jinja").unlink()
    with pytest.raises(InputError, match="has no chat template"):
        run_stages(run)


@pytest.mark.parametrize(
    "record", [{"text": ["a", "b"]}, {"text": {"en": "a"}}, {"text": "a", "label": [1, 2]}]
)
def test_other_structures_are_never_measured_as_their_printed_form(here, record):
    with pytest.raises(InputError, match=r"a\.jsonl, line 1"):
        texts("a.jsonl", json.dumps(record))


def test_names_stay_as_typed(here):
    typed = ["9.1", "9.10", "1e3", "1_000", "+5", "true", "5"]
    run = f"{{model: {{hf: m, revision: 1.20}}, data: {{concepts: [{', '.join(typed)}]}}}}"
    names = ["1.1", "1.10", "1", "1.0", "true", "1_0", "10"]
    found = study(
        "runs:\n" + "".join(f"  {name}: {run}\n" for name in names) + "compare: [1.1, 1.10]"
    )
    assert list(found.runs) == names and list(found.pairs) == [("1.1", "1.10")]
    assert (found.runs["1"].data.concepts, found.runs["1"].model.revision) == (typed, "1.20")


def test_numbers_stay_numbers(here):
    model = "{timm: v, args: {a: 1.10, b: [true, 1_000], c: {0: x}}}"
    run = study(
        f"runs: {{a: {{model: {model}, data: {{images: p}}, samples: 1e3, intervals: False}}}}"
    ).runs["a"]
    assert repr(run.model.args) == "{'a': 1.1, 'b': [True, 1000], 'c': {0: 'x'}}"
    assert run.samples == 1000 and run.intervals is False


@pytest.mark.parametrize("name", ["labels.csv", "labels.tsv", "labels.txt"])
def test_labels_without_a_header(here, name):
    np.savez("a.npz", x=np.eye(4))
    run, labels = {"activations": "a.npz", "labels": name}, ["cat", "007", "cat", "NA"]
    for header in ([], ["label"]):
        Path(name).write_text("\n".join(header + labels))
        assert stored(run_stages(run, measure=False))["label"] == labels
    Path(name).write_text("\n".join(["animal", *labels]))
    with pytest.raises(InputError, match="If its first line is a header, call it `label`"):
        run_stages(run)


def test_two_columns_of_labels_without_a_header(here):
    np.savez("a.npz", x=np.eye(2))
    Path("labels.csv").write_text("a,cat\nb,dog\n")
    with pytest.raises(InputError, match="Add a header such as `sample_id,label`"):
        run_stages({"activations": "a.npz", "labels": "labels.csv"})

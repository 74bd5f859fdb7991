"""The post's experiment on real language models."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from support import GPT2, PYTHIA, ROOT, SMOLLM, draw_all, run_stages, stored, tiny_llama, values
from test_models import close, hooked

import layerscope as ls
from layerscope.data.samples import Samples
from layerscope.data.tasks import Task, build_task, controls
from layerscope.data.tokenising import Reader
from layerscope.metrics.model.behaviour import log_probabilities
from layerscope.models.reading import Reading
from layerscope.settings.sections import Data

PROMPT = (
    "".join(f"{x}:{label}, " for i, label in enumerate("ABCD", 1) for x in range(i, 111, 10))
    + "111:"
)


def test_the_default_task_is_the_posts():
    task = build_task(Data(task="modular"))
    assert task.context(task.examples)[0] + task.question(task.queries[0][0]) == PROMPT
    assert len(task.queries) == 36 and not set(task.queries) & set(task.examples)
    assert ("10", "J") in build_task(Data(task="modular", residues=[0, 1])).examples


def test_each_control_breaks_one_thing():
    task = build_task(Data(task="modular"))
    order, labels, arbitrary = controls(task).values()
    assert sorted(order.shown) == sorted(task.examples) and order.shown != task.examples
    assert [x for x, _ in labels.shown] == [
        x for x, _ in task.examples
    ] and labels.measured == task.examples
    assert (
        len(set(labels.shown) & set(task.examples)) < 22
        and len(set(arbitrary.measured) & set(task.examples)) < 22
    )
    assert (
        sorted(arbitrary.shown[:44]) == sorted(arbitrary.measured) == sorted(arbitrary.shown[44:])
    )


@pytest.mark.hub
def test_smollm2_gives_the_reference_figures(here):
    plan = run_stages(
        {
            "model": {"hf": SMOLLM},
            "data": {"task": "modular"},
            "metrics": ["participation_ratio", "probe", "behaviour"],
            "behaviour": {"shots": [11]},
        }
    )
    results = draw_all(plan)
    found = [
        values(results["participation_ratio"], f"participation_ratio{form}", layer="block_15")[0]
        for form in ("_raw", "_trimmed", "")
    ]
    assert found == pytest.approx([1.00, 1.52, 6.35], abs=0.005)
    assert values(results["probe"], "probe", layer="embed") == [1]
    assert values(results["behaviour"], "accuracy", control="") == [9 / 36]


@pytest.mark.hub
def test_smollm2_keeps_the_calendar_order(here):
    results = draw_all(run_stages({"model": {"hf": SMOLLM}, "data": {"concepts": "weekdays"}}))
    ranks = values(results["order"], "p_value") * 360
    assert ranks[:30] == pytest.approx([1] * 30)
    assert ranks[30:] == pytest.approx([2, 2])  # the last block and the final norm


@pytest.mark.hub
@pytest.mark.parametrize("name, blocks", [(GPT2, "h"), (PYTHIA, "layers")])
def test_spans_equal_a_hook_at_each_numbers_last_token(here, name, blocks):
    small = (
        {"behaviour": {"shots": [0, 1]}}
        if name == PYTHIA
        else {"metrics": ["separability", "cka", "twonn", "spectrum"]}
    )
    plan = run_stages({"model": {"hf": name}, "data": {"task": "modular"}, **small})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    ids = tokenizer(PROMPT, return_tensors="pt")["input_ids"]
    before_colons = [i - 1 for i, token in enumerate(ids[0]) if tokenizer.decode(token) == ":"][:44]
    close(
        stored(plan)["span"]["block_04"],
        hooked(model, model.get_submodule(blocks), ids)[3][0, before_colons],
    )
    draw_all(plan)


@pytest.mark.hub
def test_the_llama_preset_on_a_small_random_llama(here):
    [run] = yaml.safe_load((ROOT / "config/llama3.yaml").read_text())["runs"].values()
    run["model"] |= {"hf": tiny_llama("llama"), "dtype": "float32"}
    results = draw_all(run_stages(run))
    assert list(results["tsne"]["layer"].unique()) == ["block_01", "block_14", "block_32"]


@pytest.mark.hub
@pytest.mark.parametrize(
    "labels, end",
    [(["A", "B"], ""), (["dark red", "dark green", "blue"], ""), (["no", "no way"], ",")],
)
def test_shared_prefix_scores_equal_one_pass_per_answer(here, labels, end):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_llama("llama"), num_hidden_layers=2
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("llama")
    task = Task(
        [(str(i), label) for i, label in enumerate(labels)],
        [("7", labels[0]), ("1234", labels[1])],
        "{input} is {label}",
        ", ",
    )

    def whole(text):
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        return float(
            model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None]).double().sum()
        )

    network = Reading.of(model, Samples(["a"], None, tokens=[[3, 1, 4]])).network
    with torch.no_grad():
        for examples in (task.examples, []):
            found = log_probabilities(network, Reader(tokenizer, 1000), task, examples)
            context = "".join(f"{x} is {y}, " for x, y in examples)
            expected = np.array(
                [
                    [whole(f"{context}{x} is {label}{end}") for label in labels]
                    for x, _ in task.queries
                ]
            )
            np.testing.assert_allclose(found - found[:, :1], expected - expected[:, :1], atol=1e-4)


@pytest.mark.hub
def test_own_task_and_own_concepts(here):
    model = {"hf": tiny_llama("llama"), "args": {"num_hidden_layers": 2}}
    Path("task.csv").write_text(
        "input;label\n"
        + "".join(f"{word};{'yes' if i % 2 else 'no'}\n" for i, word in enumerate("abcdefghijkl"))
    )
    plan = run_stages(
        {
            "model": model,
            "data": {"task": "task.csv", "template": "Q: {input} A: {label}", "separator": "\n"},
        },
        "task",
        measure=False,
    )
    assert stored(plan)["sample_id"] == list("acegbdfh")
    plan = run_stages(
        {
            "model": model,
            "data": {"concepts": ["north", "east", "south", "west", "$up"], "cyclic": True},
        },
        "words",
    )
    assert set(ls.load(plan.folder)["order"].query("statistic == 'rank'")["note"]) == {
        "of 12 orders"
    }

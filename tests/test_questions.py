"""The how-to pages of the four questions, on real models and through the command."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
import torch
from PIL import Image
from support import ROOT, image_folder, read_h5, values
from test_docs import blocks

import layerscope as ls

pytestmark = pytest.mark.models


@pytest.fixture(autouse=True)
def topics(here, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.populations import fortunes

    texts = pd.DataFrame(fortunes(["computers", "politics", "science"]), columns=["text", "label"])
    texts.drop_duplicates("text").sample(600, random_state=0).to_csv("topics.csv", index=False)


def follow(page):
    """Run a page's code and configs, and return the code's variables."""
    variables = {}
    for language, text in blocks(ROOT / f"docs/how-to/{page}.md"):
        if language == "python":
            exec(text, variables)
        else:
            Path("study.yaml").write_text(text)
            command = [Path(sys.executable).with_name("layerscope"), "run", "study.yaml"]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-4000:]
    return variables


def answers(folder):
    found = ls.load(f"results/{folder}")["answers"].set_index("question")
    print(folder, *found["detail"], sep="\n")
    return found


def test_best_layer():
    in_python = ls.answer(follow("best-layer")["table"]).iloc[0]
    found, probes = answers("topics").loc["best_layer"], ls.load("results/topics")["probe"]
    best = probes.loc[probes["value"].idxmax()]
    assert found["answer"] == f"{best['layer']} ({best['pooling']})"
    assert 0.5 < found["low"] < found["value"] <= best["value"] + 1e-3
    assert found["value"] == pytest.approx(in_python["value"], abs=0.06)


@torch.no_grad()
def test_pruning_equals_deleting_the_blocks_and_trying_every_run():
    variables = follow("pruning")
    model, batch, table = (variables[name] for name in ("model", "batch", "table"))

    def loss(first, count):
        smaller = copy.deepcopy(model)
        del smaller.transformer.h[first : first + count]
        logits = smaller(**batch, use_cache=False).logits[:, :-1]
        each = torch.nn.functional.cross_entropy(
            logits.mT, batch["input_ids"][:, 1:], reduction="none"
        )
        real = batch["attention_mask"][:, 1:]
        return float(((each * real).sum(1) / real.sum(1)).mean())

    whole, found = loss(0, 0), ls.answer(table).set_index("question")
    for count in (1, 2, 3):
        costs = [loss(first, count) - whole for first in range(7 - count)]
        assert values(table, "loss_change", blocks=count) == pytest.approx(costs, abs=1e-4)
        first, answer = int(np.argmin(costs)), found.loc[f"prune_{count}"]
        assert answer["answer"].startswith(f"block_{first + 1:02d}")
        paths = ", ".join(f"transformer.h.{first + i}" for i in range(count))
        assert f"({paths})" in answer["detail"]
    assert list(answers("small").index) == list(found.index) == ["prune_1", "prune_2", "prune_3"]


def test_collapse():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.warns(UserWarning, match="collapse: At step") as caught:
        follow("collapse")
    assert "1 (mean) shrank to" in str(caught.pop(UserWarning).message)
    for run, alarm in (("naive", 1), ("simsiam", 0)):
        logged = EventAccumulator(f"tensorboard/{run}").Reload()
        flags = [event.value for event in logged.Scalars("collapse")]
        assert len(flags) == 13 and flags[0] == 0 and flags[-1] == max(flags) == alarm
        spread = values(ls.load(f"results/{run}")["spectrum"], "spread", layer="1")
        assert [event.value for event in logged.Scalars("spread/mean/1")] == pytest.approx(spread)
    assert answers("naive").loc["collapse", "answer"] == "1 (mean)"
    assert answers("simsiam").loc["collapse", "answer"] == "none"


def test_what_changed():
    rng = np.random.default_rng(0)
    image_folder("photos", 20)
    for file in Path("photos").rglob("*.png"):
        noisy = np.asarray(Image.open(file)) + rng.normal(0, 60, (28, 28))
        Path("noisy", file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(Path("noisy", *file.parts[1:]))
    follow("what-changed")
    assert answers("compare/base--tuned").loc["most_changed", "answer"] in ("block_05", "block_06")
    assert Path("results/compare/base--tuned/figures/twonn_by_layer.png").exists()
    found = answers("compare/clean--noisy").loc["most_changed"]
    assert found["low"] < found["value"] < found["high"] < 1
    table = ls.load("results/compare/clean--noisy")["cka"]
    sides = [read_h5(f"results/{run}/activations/seed_0/model.h5") for run in ("clean", "noisy")]
    expected = reference.cka(*(side["cls"]["block_06"] for side in sides))
    same = {"layer_a": "block_06", "layer_b": "block_06", "pooling": "cls"}
    assert values(table, "cka", **same) == pytest.approx([expected], abs=1e-5)
    assert len(ls.load("results/compare/clean--noisy")["mutual_knn"])

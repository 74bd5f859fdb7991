"""A config that names the user's own model and data, through the command that users type."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hooks import close, hooked
from own_models import GPT, Listener, seeded, texts
from PIL import Image
from support import (
    GPT2,
    ROOT,
    TEXTS,
    draw_all,
    image_folder,
    made,
    run_stages,
    snakemake,
    stored,
    text_table,
    values,
    write_config,
)
from torchvision.transforms.functional import to_tensor

import layerscope as ls
from layerscope.errors import InputError
from layerscope.pipeline.config.loading import check
from layerscope.pipeline.planning.inputs import files_named

MODULE = """\
import torch
from own_models import GPT, padded, texts


def build(depth):
    return GPT(depth=depth)


def batches():
    samples = texts(*range(3, 43))
    return [padded(samples[i : i + 8], left=True) for i in range(0, 40, 8)]
"""
MINE = {
    "model": {"python": "mine:build", "args": {"depth": 2}, "checkpoints": "ckpts/*.pt"},
    "data": {"python": "mine:batches"},
}


@pytest.fixture
def module(here, monkeypatch):
    """Writes `mine.py`, which jobs in this process then import anew."""
    shutil.copy(ROOT / "tests/own_models.py", here)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(text):
        sys.modules.pop("mine", None)
        Path("mine.py").write_text(text)

    return write


@pytest.fixture
def checkpoints(here):
    Path("ckpts").mkdir()
    for step in (0, 10):
        torch.manual_seed(step)
        state = {f"_orig_mod.{key}": value for key, value in GPT(depth=2).state_dict().items()}
        torch.save({"model": state, "iter_num": step}, f"ckpts/step_{step}.pt")


def test_the_how_to_gives_a_whole_study_from_six_lines(here):
    page = (ROOT / "docs/how-to/own-model.md").read_text()
    model, loop, config = re.findall(r"^```\w+\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert len(config.splitlines()) == 6
    Path("addition.py").write_text(model)
    Path("layerscope.yaml").write_text(config)
    subprocess.run([sys.executable, "-c", loop], check=True)
    subprocess.run([Path(sys.executable).with_name("layerscope"), "run"], check=True)
    results, found = (
        ls.load("results/addition"),
        json.loads(Path("results/addition/run.json").read_text())["found"],
    )
    assert found["causal"] and found["text"] and not found["class_token"]
    first, *_, last = values(results["probe"], "probe", layer="final_norm")
    assert first < 0.2 and last > 0.95
    assert values(results["redundancy"], "accuracy") > 0.95
    assert set(results["redundancy"].query("statistic == 'loss'")["note"]) == {
        "loss of the model's own head"
    }
    assert results["attention"]["checkpoint"].nunique() == 6
    assert "addition" in Path("results/report.html").read_text()


def test_every_metric_that_applies_works(module, checkpoints):
    names = ls.list_metrics().index.drop(["order", "controls", "behaviour", "token_covariance"])
    small = {"optimization": {"samples": 8, "grid": 3, "steps": 3}}
    small |= {name: {"max_components": 4} for name in ("svcca", "pwcca")}
    module(MODULE.replace("left=True)", "left=True) | {'labels': torch.arange(8) % 2}"))
    plan = run_stages(MINE | {"metrics": list(names), "samples": 30} | small)
    for name, table in draw_all(plan).items():
        assert name == "findings" or table["value"].notna().any(), name
    torch.manual_seed(10)
    model, file = GPT(depth=2), stored(plan, "step_000010")
    samples = [texts(*range(3, 43))[int(name)] for name in file["sample_id"]]
    close(
        file["last"]["block_02"],
        torch.stack([hooked(model, model.blocks, x)[1][0, -1] for x in samples]),
    )


def test_an_edit_reruns_what_depends_on_it(here, module, checkpoints):
    write_config(here, {"mine": MINE | {"metrics": ["cka"]}})
    table = "results/mine/metrics/cka.csv"

    def reruns(text):
        module(text)
        return bool(made(snakemake(here, table, "--dry-run")))

    module(MODULE)
    snakemake(here, table)
    before = Path(table).read_text()
    assert not reruns(f"# a comment\n{MODULE}\ndef unused():\n    pass\n")
    assert not reruns(f"{MODULE}\nif __name__ == '__main__':\n    build(5)\n")
    assert reruns(MODULE.replace("range(3, 43)", "range(4, 44)"))
    module(MODULE)
    source = Path("own_models.py")
    source.write_text(source.read_text().replace("x + self.mlp(x)", "x - self.mlp(x)"))
    snakemake(here, table)
    assert Path(table).read_text() != before


def test_an_error_shows_the_users_line(here, module, checkpoints):
    module(MODULE.replace("texts(*range(3, 43))", "texts(1 // 0)"))
    write_config(here, {"mine": MINE})
    last_lines = snakemake(here, "results/mine/run.json", ok=False)[-1500:]
    assert (
        "ZeroDivisionError" in last_lines
        and "mine.py, line 10: samples = texts(1 // 0)" in last_lines
    )


@pytest.mark.parametrize(
    "change, message",
    [
        ({"args": {"depht": 2}}, "mine:build cannot be called with its `args`"),
        ({"args": {"depth": 3}}, "backbone weights are missing"),
        ({"args": {"depth": 1}}, "are not the model's"),
        ({"python": "mine:batches", "args": {}}, "must return a torch.nn.Module"),
        ({"python": "mine:biuld"}, "Did you mean 'build'"),
        ({"python": "mine.py"}, "module:function"),
    ],
)
def test_mistakes_are_named(module, checkpoints, change, message):
    module(MODULE)
    with pytest.raises(InputError, match=message):
        run_stages(MINE | {"model": MINE["model"] | change})


class Payload:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_naming_code_does_not_let_a_checkpoint_run_any(module):
    module(MODULE)
    torch.save({"model": GPT(depth=2).state_dict(), "extra": Payload()}, "step_1.pt")
    with pytest.raises(InputError, match="runs its own code"):
        run_stages(MINE | {"model": MINE["model"] | {"checkpoints": "*.pt"}})
    assert not Path("ran").exists()


def test_audio_of_many_lengths_from_files(module):
    module(
        "from pathlib import Path\nimport torch\nfrom own_models import Listener as build\n"
        "def batches(folder):\n"
        "    return [torch.load(file)[None] for file in sorted(Path(folder).iterdir())]\n"
    )
    Path("clips").mkdir()
    waves = [torch.randn(100 + 30 * (i % 4)) for i in range(12)]
    run = {
        "model": {"python": "mine:build"},
        "data": {"python": "mine:batches", "args": {"folder": "clips"}},
    }
    for count in (11, 12):  # the last clip is added after a run
        for i, wave in enumerate(waves[:count]):
            torch.save(wave, f"clips/{i:02d}.pt")
        file = stored(run_stages(run | {"metrics": ["cka", "spectrum"]}))
        model = seeded(Listener)
        close(file["mean"]["block_02"], torch.cat([model(x[None]) for x in waves[:count]]).detach())


def test_a_table_and_a_model_without_blocks(module):
    module(
        "import torch\nfrom torch import nn\n"
        "def build():\n    return nn.Sequential(nn.Linear(5, 9), nn.ReLU(), nn.Linear(9, 2))\n"
        "def batches():\n"
        "    x = torch.randn(300, 5)\n"
        "    data = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())\n"
        "    return torch.utils.data.DataLoader(data, 32, shuffle=True)\n"
    )
    run = {"model": {"python": "mine:build"}, "data": {"python": "mine:batches"}, "samples": 200}
    results = draw_all(run_stages(run | {"metrics": ["probe", "twonn"]}))
    assert values(results["probe"], "probe", layer="0") > 0.9
    assert values(results["twonn"], "twonn", layer="0") == pytest.approx(5, abs=1.2)


def test_an_own_model_on_a_folder_of_images(module):
    module(
        "from torch import nn\n"
        "def build():\n    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU())\n"
    )
    model = {"python": "mine:build", "mean": 0.5, "std": 0.25}
    file = stored(
        run_stages(
            {"model": model, "data": {"images": image_folder("photos", 3)}, "metrics": ["cka"]}
        )
    )
    images = torch.stack([to_tensor(Image.open(f"photos/{name}")) for name in file["sample_id"]])
    torch.manual_seed(0)
    close(
        file["mean"]["1"], sys.modules["mine"].build()((images - 0.5) / 0.25).mean((2, 3)).detach()
    )


@pytest.mark.hub
def test_an_own_model_with_a_tokenizer(module):
    module("from own_models import GPT\ndef build():\n    return GPT(vocabulary=50257)\n")
    model, data = {"python": "mine:build"}, {"texts": text_table("texts.csv")}
    with pytest.raises(InputError, match=r"`model\.tokenizer`"):
        run_stages({"model": model, "data": data})
    model["tokenizer"] = GPT2
    assert len(stored(run_stages({"model": model, "data": data}))["last"]["block_03"]) == len(TEXTS)
    task = {"task": "modular", "range": [1, 40], "residues": [1, 2]}
    plan = run_stages({"model": model, "data": task, "metrics": ["behaviour"]}, "task")
    assert ls.load(plan.folder)["behaviour"]["value"].notna().all()


@pytest.mark.parametrize(
    "model, message",
    [
        ({"python": "a:b", "hf": "c"}, "exactly one of"),
        ({"python": "a:b", "revision": "main"}, "`revision` needs a `timm` or `hf` model"),
        ({"timm": "resnet18", "device_map": "auto"}, "`device_map` needs a `hf` model"),
        ({"hf": ["a", "b"], "checkpoints": "*.pt"}, "only one of"),
    ],
)
def test_settings_that_do_not_go_together(model, message):
    with pytest.raises(InputError, match=message):
        check({"runs": {"a": {"model": model, "data": {"python": "a:c"}}}})


def test_which_texts_in_a_data_function_name_files(here):
    for name in ("clips/a.wav", "clips/b.txt", "my_notes.txt", "results/x.wav"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    assert files_named("clips") == [Path("clips/a.wav"), Path("clips/b.txt")]
    assert files_named("clips/{}.wav") == files_named("*/*.wav") == [Path("clips/a.wav")]
    assert not any(map(files_named, ["", ".", "/", "/usr", "{}_{}", "{}/{}", "results", "x" * 999]))

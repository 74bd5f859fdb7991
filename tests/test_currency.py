"""A result is current only if its inputs' content, the settings in effect and the code are."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import reference
import torch
import yaml
from safetensors.torch import save, save_file
from support import (
    ROOT,
    SMALL,
    TINY,
    jobs,
    made,
    replace_keeping_time,
    run_stages,
    run_study,
    same_but_for_rounding,
    snakemake,
    state_of,
    stored,
    tiny_vit,
    training_run,
    values,
    write_config,
)

import layerscope as ls
from layerscope.errors import InputError
from layerscope.settings.sections import Train
from layerscope.storage import hashes

CKA = "results/run/metrics/cka.csv"
TIMM_CONFIG = {
    "architecture": TINY["timm"],
    "num_classes": 3,
    "model_args": SMALL,
    "pretrained_cfg": {"input_size": [3, 16, 16], "num_classes": 3, "classifier": "head"},
}


def save_arrays(path, seed):
    x, y = np.random.default_rng(seed).standard_normal((2, 30, 4))
    np.savez(path, x=x, y=y)
    return reference.cka(x, y)


def cka_of(name="run"):
    return values(ls.load(f"results/{name}")["cka"], "cka", layer_a="x", layer_b="y")


def save_timm_folder(folder, seed):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(TIMM_CONFIG))
    with replace_keeping_time(f"{folder}/model.safetensors") as path:
        save_file(tiny_vit(seed).state_dict(), path)


def test_a_replaced_file_with_the_same_size_and_time(here):
    write_config(here, {"run": {"activations": "a.npz", "metrics": ["cka"]}})
    for seed in range(2):
        with replace_keeping_time("a.npz") as path:
            expected = save_arrays(path, seed)
        snakemake(here, CKA)
        assert cka_of() == pytest.approx(expected)


@pytest.mark.parametrize(
    "model",
    [
        TINY | {"checkpoints": "mine/model.safetensors"},
        TINY | {"checkpoints": "mine"},
        {"timm": "local-dir:mine"},
        {"timm": "local-dir:link"},
        TINY
        | {
            "args": SMALL
            | {
                "num_classes": 3,
                "pretrained_cfg_overlay": {"file": "mine/model.safetensors", "num_classes": 3},
            }
        },
    ],
)
def test_local_weights_by_any_route(photos, model):
    Path("link").symlink_to("mine")
    run, found = {"model": model, "data": {"images": "photos"}, "metrics": ["cka", "attention"]}, []
    for seed in (0, 1, 0):
        save_timm_folder("mine", seed)
        results = ls.load(run_stages(run).folder)
        found.append([results[name].to_csv() for name in ("cka", "attention")])
    assert found[0] == found[2] and not set(found[0]) & set(found[1])


def test_new_starting_weights_are_fine_tuned_beside_the_old(photos):
    run, folders = (
        training_run(epochs=1) | {"model": {"timm": "local-dir:mine", "pretrained": True}},
        [],
    )
    for seed in (0, 1, 0):
        save_timm_folder("mine", seed)
        plan = run_stages(run, measure=False)
        folders.append(plan.training.folder)
        start = ls.capture(tiny_vit(seed), torch.zeros(1, 3, 16, 16))["pos_embed"]
        np.testing.assert_allclose(stored(plan, "epoch_000")["cls"]["pos_embed"][:1], start)
    Path("mine/README.md").write_text("Notes.")
    assert run_stages(run, measure=False).training.folder == folders[0] == folders[2] != folders[1]


def test_a_dataset_folder_that_was_saved_again(here):
    datasets = pytest.importorskip("datasets")
    save_timm_folder("mine", 0)
    run, found = {"model": {"timm": "local-dir:mine"}, "data": {"dataset": "pictures"}}, []
    for labels in ([0, 1], [1, 0]):
        images = list(np.zeros((2, 4, 4), np.uint8))
        part = datasets.Dataset.from_dict(
            {"image": images, "label": labels},
            datasets.Features(image=datasets.Image(), label=datasets.Value("int8")),
        )
        part.save_to_disk("new")
        for file in Path("new").iterdir():
            with replace_keeping_time(Path("pictures", file.name)) as path:
                shutil.copy(file, path)
        found.append(stored(run_stages(run, measure=False))["label"])
    assert found[0] == found[1][::-1]


def test_an_older_table_copied_over_the_current_one(here):
    run = {"activations": "a.npz", "metrics": ["cka"]}
    save_arrays("a.npz", 0)
    run_stages(run)
    old, expected = Path(CKA).read_bytes(), save_arrays("a.npz", 1)
    run_stages(run)
    with replace_keeping_time(CKA) as path:
        path.write_bytes(old)
    run_stages(run)
    assert cka_of() == pytest.approx(expected)


def test_two_checkpoints_that_trade_names(here):
    expected = [save_arrays(f"step_{step}.npz", step) for step in range(2)]
    run_stages({"activations": "*.npz"})
    for old, new in (("step_0", "x"), ("step_1", "step_0"), ("x", "step_1")):
        Path(f"{old}.npz").rename(f"{new}.npz")
    run_stages({"activations": "*.npz"})
    assert cka_of() == pytest.approx(expected[::-1])


def test_a_table_that_was_not_brought_up_to_date_is_not_served(here):
    run = {"activations": "a.npz", "metrics": ["cka", "twonn"]}
    save_arrays("a.npz", 0)
    run_stages(run)
    before, expected = Path("a.npz").read_bytes(), save_arrays("a.npz", 1)
    write_config(here, {"run": run})
    snakemake(here, CKA)
    assert list(ls.load("results/run")) == ["cka", "answers"] and cka_of() == pytest.approx(
        expected
    )
    with pytest.raises(KeyError, match="out of date"):
        ls.load("results/run")["twonn"]
    Path("a.npz").write_bytes(before)
    assert list(ls.load(run_stages(run).folder)) == ["cka", "twonn", "answers", "findings"]


def test_a_large_file_is_read_once(here, monkeypatch):
    read, hash_of = [], hashes._hash
    monkeypatch.setattr(
        hashes, "_hash", lambda file, size: read.append(file.name) or hash_of(file, size)
    )
    np.savez("large.npz", x=np.random.default_rng(0).standard_normal((300, 1000)))
    for change, count in ((None, 1), (None, 1), (Path("large.npz").touch, 2), (None, 2)):
        change and change()
        run_stages({"activations": "large.npz", "metrics": ["pca"]})
        assert read.count("large.npz") == count
    assert read.count("model.h5") == 1


def test_force_computes_all_but_finished_training_again(here, photos):
    run = training_run() | {"metrics": ["cka"]}
    run_stages(run)
    write_config(here, {"run": run})
    weights = state_of("results/run/checkpoints", "*.safetensors")
    for options in (["--forceall"], ["--delete-all-output"]):
        output = snakemake(here, CKA, *options)
        output += snakemake(here, CKA)
        assert "Extracting 3 of 3" in output and "measured 3 of 3" in output
        assert "training seed" not in output
    output = snakemake(here, CKA, "--force")
    assert "measured 3 of 3" in output and made(output) == {"cka.csv"}
    assert state_of("results/run/checkpoints", "*.safetensors") == weights


def test_a_dry_run_changes_nothing(here, photos):
    write_config(here, {"run": training_run()})
    snakemake(here, "--dry-run")
    assert not Path("results").exists()
    plan = run_stages(training_run())
    shutil.move(plan.training.folder / "seed_0", "aside")
    write_config(here, {"run": training_run() | {"metrics": ["cka"]}, "renamed": training_run()})
    before = state_of("results")
    assert jobs(snakemake(here, "--dry-run", "--forceall"))["train"] == 2
    assert state_of("results") == before


def test_a_changed_default_is_another_recipe(photos):
    folder, lr = run_stages(training_run(), measure=False).training.folder, Train.model_fields["lr"]
    checkout = Path("checkout")
    for name in ("src", "workflow", "profiles", "envs"):
        shutil.copytree(ROOT / name, checkout / name)
    shutil.copy(ROOT / "Snakefile", checkout)
    sections = checkout / "src/layerscope/settings/sections.py"
    sections.write_text(
        sections.read_text().replace("lr: float = Field(1e-3", "lr: float = Field(2e-3")
    )
    for train, trains in (({}, True), ({"lr": lr.default}, False)):
        write_config(".", {"run": training_run(**train)})
        output = snakemake(".", CKA, "--dry-run", root=checkout)
        assert ("train" in jobs(output)) == trains and (trains or folder.exists())


def test_a_series_made_shorter(photos):
    run_stages(training_run(epochs=3) | {"checkpoints_per_job": 3}, measure=False)
    last = Path("results/run/activations/seed_0/epoch_003.h5").read_bytes()
    run_stages(training_run(epochs=2) | {"checkpoints_per_job": 3}, measure=False)
    names = sorted(path.name for path in Path().glob("results/run/activations/seed_0/[!.]*"))
    assert names == ["epoch_000.h5", "epoch_001.h5", "epoch_002.h5", "part_0.json"]
    assert [path.read_bytes() for path in Path().glob("results/run/set_aside/*/*")] == [last]


def test_a_renamed_run_reuses_its_checkpoints(here, photos):
    run = training_run() | {"metrics": ["cka"]}
    old = ls.load(run_stages(run, "old").folder)["cka"]
    write_config(here, {"run": run})
    output = snakemake(here, CKA)
    assert "Its checkpoints are reused" in output and "training seed" not in output
    shutil.rmtree("results/old")
    same_but_for_rounding(ls.load("results/run")["cka"], old)
    assert "Nothing to be done" in snakemake(here, CKA)


def test_a_folder_of_release_0_1_0_opens_and_trains_nothing_again(here):
    shutil.copytree(ROOT / "tests/release_0_1_0", here, dirs_exist_ok=True)
    names = yaml.safe_load(Path("study.yaml").read_text())["runs"]
    old = {name: dict(ls.load(f"results/{name}")) for name in names}
    assert all(list(tables) == ["cka", "training", "findings"] for tables in old.values())
    weights = state_of("results", "*.safetensors")
    output = snakemake(here, *(f"results/{name}/findings.csv" for name in names))
    assert "training seed" not in output and "decode" not in jobs(output)
    assert output.count("not known whether the model's local weights have changed") == 1
    assert state_of("results", "*.safetensors") == weights
    for name, tables in old.items():
        for table in ("cka", "training"):
            kept = tables[table].drop(columns=["low", "high", "note"])  # intervals are made anew
            new = ls.load(f"results/{name}")[table]
            pd.testing.assert_frame_equal(new[kept.columns], kept, atol=1e-4)


class MovingHub(BaseHTTPRequestHandler):
    """Serves one timm model, whose main branch moves on each time that it is asked for."""

    def do_HEAD(self):
        *_, revision, name = self.path.split("/")
        if revision == "main" and self.command == "HEAD":
            self.server.moves += 1
        number = int(revision) if revision.isdigit() else self.server.moves
        files = {
            "config.json": json.dumps(TIMM_CONFIG).encode(),
            "model.safetensors": self.server.weights[number % 2],
        }
        content = files.get(name, b"")
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", f"{number:040d}")
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def test_a_hub_model_is_resolved_once_and_then_works_offline(here, photos):
    save_timm_folder("mine", 1)
    run = {"data": {"images": "photos"}, "metrics": ["cka", "attention"]}
    expected = ls.load(run_stages(run | {"model": {"timm": "local-dir:mine"}}, "local").folder)
    write_config(here, {"run": run | {"model": {"timm": "hf-hub:me/vit"}}})
    with HTTPServer(("127.0.0.1", 0), MovingHub) as hub:
        hub.moves, hub.weights = 0, [save(tiny_vit(seed).state_dict()) for seed in range(2)]
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": "http://{}:{}".format(*hub.server_address),
            "HF_HUB_CACHE": str(here / "hub"),
        }
        snakemake(here, "results/run/findings.csv", env=env)
        hub.shutdown()
    assert hub.moves == 1
    for name in ("cka", "attention"):
        same_but_for_rounding(ls.load("results/run")[name], expected[name])
    shutil.rmtree("results/run")
    snakemake(here, CKA, env=env | {"HF_HUB_OFFLINE": "1"})
    assert json.loads(Path("results/run/run.json").read_text())["commits"] == {"main": f"{1:040d}"}
    with h5py.File("results/run/activations/seed_0/model.h5") as file:
        assert json.loads(file.attrs["provenance"])["commit"] == f"{1:040d}"
    assert "Nothing to be done" in snakemake(here, CKA, "--dry-run", env=env)
    Path("hub/models--me--vit/refs/main").write_text(f"{2:040d}")  # as a newer download does
    assert "prepare" in jobs(snakemake(here, CKA, "--dry-run", env=env))


def test_a_missing_file_of_labels_is_named_before_any_job(here):
    save_arrays("a.npz", 0)
    with pytest.raises(InputError, match=r"runs\.run: labels\.csv: No such file"):
        run_stages({"activations": "a.npz", "labels": "labels.csv"})
    assert os.listdir() == ["a.npz"]  # noqa: PTH208


def test_a_run_that_reads_another_runs_activations(here):
    runs = {"a": {"activations": "a.npz", "metrics": ["cka"]}}
    save_arrays("a.npz", 0)
    run_study({"runs": runs})
    runs = {"b": runs["a"] | {"activations": "results/a/activations/seed_0/*.h5"}} | runs
    run_study({"runs": runs})
    expected = save_arrays("a.npz", 1)
    write_config(here, runs)
    snakemake(here, "results/b/metrics/cka.csv")
    assert cka_of("b") == pytest.approx(expected)
    with pytest.raises(InputError, match="made from its own output"):
        run_study({"runs": {"a": runs["b"]}})


def test_a_second_rename_takes_the_folder_that_got_furthest(photos):
    run_stages(training_run(), "a", measure=False)
    run_stages(training_run(seeds=[0, 1]), "b", measure=False)
    run_stages(training_run(seeds=[0, 1]), "c", measure=False)
    [theirs], [ours] = (
        Path().glob(f"results/{name}/checkpoints/*/seed_1/epoch_002*") for name in "bc"
    )
    assert ours.samefile(theirs)

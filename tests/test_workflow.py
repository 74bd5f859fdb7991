"""What real Snakemake runs do, and do not, run again."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import (
    ROOT,
    TINY,
    command,
    image_folder,
    jobs,
    made,
    run_stages,
    snakemake,
    tiny_vit,
    write_config,
)

pytestmark = pytest.mark.xdist_group("workflow")
RUN = {
    "model": TINY,
    "data": {"images": "photos"},
    "train": {"epochs": 2, "batch_size": 16},
    "metrics": ["cka", "twonn"],
}
TARGETS = [
    "results/vit/figures/cka_heatmap.pdf",
    "results/vit/figures/twonn_by_layer.svg",
    "results/vit/findings.csv",
]
PRESENTED = {"figure": 2, "findings": 1}


class Study:
    """A finished study beside its own copy of the checkout, which a test may edit."""

    def __init__(self, folder):
        self.folder, self.root = folder / "étude 1", folder / "checkout"
        for name in ("src", "workflow", "config", "profiles", "envs"):
            shutil.copytree(ROOT / name, self.root / name)
        shutil.copy(ROOT / "Snakefile", self.root)
        image_folder(self.folder / "photos")
        self.run()

    def run(self, *options, **changes):
        write_config(self.folder, {"vit": RUN | changes})
        return snakemake(self.folder, *TARGETS, *options, root=self.root)

    def planned(self, **changes):
        return self.run("--dry-run", **changes)

    @contextmanager
    def edited(self, module, old, new):
        path = self.root / "src/layerscope" / module
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new))
        yield
        path.write_text(text)

    def checkpoints(self):
        return {
            path: path.stat().st_mtime_ns
            for path in self.folder.glob("results/vit/checkpoints/*/*/*.safetensors")
        }


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("study"))


def test_a_second_run_a_comment_and_a_reinstall_do_nothing(study):
    assert "Nothing to be done" in study.run()
    for path in study.root.rglob("*.*"):
        path.touch()
    with study.edited("numerics/arrays.py", '"""Checking,', '# A comment.\n"""Reworded:'):
        assert "Nothing to be done" in study.planned()


def test_a_metrics_code_or_settings_rerun_that_metric_alone(study):
    expected = {"twonn.csv", "twonn_by_layer.svg", "findings.csv"}
    with study.edited("metrics/twonn.py", "int(0.9 *", "int(0.8 *"):
        assert made(study.planned()) == expected
    assert made(study.planned(twonn={"standardize": True})) == expected


def test_plotting_code_reruns_figures_alone(study):
    with study.edited("reporting/figures/canvas.py", "alpha: float = 0.2", "alpha: float = 0.3"):
        assert jobs(study.planned()) == {"figure": 2}


def test_a_deleted_figure_is_rebuilt_alone(study):
    (study.folder / TARGETS[0]).unlink()
    assert made(study.run()) == {"cka_heatmap.pdf"}
    assert (study.folder / TARGETS[0]).read_bytes().startswith(b"%PDF")


def test_a_new_sample_set_does_not_retrain(study):
    assert jobs(study.planned(samples=8)) == {"prepare": 1, "extract": 1, "measure": 2, **PRESENTED}


def test_an_upgrade_keeps_the_checkpoints_and_says_so(study):
    with study.edited("training/loop.py", "(epoch - 1) /", "epoch /"):
        output = study.planned()
    assert (
        "Nothing to be done" in output and "To retrain, run `mv results/vit/checkpoints/" in output
    )


def test_a_new_learning_rate_trains_beside_the_old_checkpoints(study):
    output = study.planned(train=RUN["train"] | {"lr": "1e-2"})
    [old] = {path.parts[-3] for path in study.checkpoints()}
    assert (
        jobs(output)["train"] == 1
        and old not in output.partition("rule train:")[2].partition("log:")[0]
    )


def test_a_new_metric_reruns_no_other(study):
    output = study.planned(metrics=["cka", "twonn", "attention", "spectrum", "token_covariance"])
    assert made(output) == {
        "attention.csv",
        "spectrum.csv",
        "token_covariance.csv",
        "findings.csv",
    }


def test_a_damaged_hdf5_file_is_remade_and_nothing_is_remeasured(study):
    path = study.folder / "results/vit/activations/seed_0/epoch_001.h5"
    os.truncate(path, 3000)
    output = study.run()
    assert "Extracting 1 of 3" in output and output.count("measured 0 of 3") == 2


def test_moved_results_keep_their_work_and_notice_new_settings(study):
    moved, before = study.folder.with_name("moved"), len(study.checkpoints())
    shutil.copytree(study.folder, moved, ignore=shutil.ignore_patterns(".snakemake"))
    write_config(moved, {"vit": RUN | {"twonn": {"standardize": True}}})
    output = snakemake(moved, TARGETS[2], root=study.root)
    assert made(output) == {"twonn.csv", "findings.csv"}
    assert "twonn.csv: measured 3 of 3" in output
    assert len(list(moved.glob("results/vit/checkpoints/*/*/*.safetensors"))) == before


def test_moved_results_never_train_on_old_images(study):
    moved = study.folder.with_name("moved with other images")
    shutil.copytree(study.folder, moved, ignore=shutil.ignore_patterns(".snakemake", "1_0.png"))
    write_config(moved, {"vit": RUN})
    assert {"decode", "train"} <= jobs(snakemake(moved, TARGETS[2], "-n", root=study.root)).keys()


def test_a_seed_that_was_moved_away_trains_again(study):
    copy = study.folder.with_name("without its seed")
    shutil.copytree(study.folder, copy)
    write_config(copy, {"vit": RUN})
    [seed] = copy.glob("results/vit/checkpoints/*/seed_0")
    seed.rename(copy / "aside")
    assert jobs(snakemake(copy, "-n", root=study.root)).get("train") == 1


def test_restored_results_are_checked_against_the_config(here):
    rng, table = np.random.default_rng(0), here / "results/run/metrics/twonn.csv"

    def run(name):
        write_config(here, {"run": {"activations": f"{name}.npz"}})
        snakemake(here, table.relative_to(here))
        return table.read_text()

    for name in ("old", "new"):
        np.savez(name, x=rng.standard_normal((30, 3)))
    old = run("old")
    shutil.move("results", "backup")
    new = run("new")
    shutil.rmtree("results")
    shutil.move("backup", "results")
    assert run("new") == new != old


def test_a_killed_training_resumes_to_the_same_weights(here):
    run = RUN | {"train": {"epochs": 40, "batch_size": 16}}
    image_folder("photos")
    unbroken = load_file(run_stages(run, "unbroken", measure=False).checkpoints()[-1].path)
    shutil.rmtree("results")
    write_config(here, {"vit": run})
    target = "results/vit/metrics/training.csv"
    first = subprocess.Popen(
        command(target, "--set-threads", f"train={torch.get_num_threads()}"),
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    while not list(here.glob("results/vit/checkpoints/*/seed_0/epoch_003.safetensors")):
        assert first.poll() is None
        time.sleep(0.01)
    os.killpg(first.pid, signal.SIGSTOP)
    assert "another run is in progress in this folder" in snakemake(here, target, ok=False)
    os.killpg(first.pid, signal.SIGKILL)
    first.wait()
    kept = {
        path: path.stat().st_mtime_ns
        for path in here.glob("results/vit/checkpoints/*/*/*.safetensors")
    }
    assert f"after epoch {len(kept) - 1}" in snakemake(here, target)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    [last] = here.glob("results/vit/checkpoints/*/seed_0/epoch_040.safetensors")
    torch.testing.assert_close(load_file(last), unbroken, rtol=0, atol=0)


def test_one_more_checkpoint_is_one_more_extraction(here):
    def save(step):
        torch.save({"model": tiny_vit(step).state_dict()}, f"step_{step}.pt")

    for step in range(1000, 21_000, 1000):
        save(step)
    write_config(
        here,
        {
            "mine": {
                "model": TINY | {"checkpoints": "*.pt"},
                "data": {"images": image_folder("photos", 4)},
            }
        },
    )
    assert "Extracting 20 of 20" in snakemake(here, "results/mine/metrics/cka.csv")
    save(9500)
    output = snakemake(here, "results/mine/metrics/cka.csv")
    assert "Extracting 1 of 21" in output and "measured 1 of 21" in output

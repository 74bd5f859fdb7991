"""The workflow is killed at twenty seeded moments, and the same command finishes the study."""

import os
import random
import signal
import subprocess
import time

import pytest
from support import (
    command,
    image_folder,
    same_tables,
    snakemake,
    training_run,
    wait_for,
    write_config,
)

pytestmark = pytest.mark.kills
# A job opens its log once its imports are done, so these moments fall within its real work.
LOGS = [
    *["prepare", "decode", "scores", "findings"],
    *["train_*"] * 5,
    *["extract_*"] * 3,
    *["measure_cka", "observe_attention", "figure_cka_heatmap.png", "report"] * 2,
]


def start(folder):
    image_folder(folder / "photos")
    metrics = {"metrics": ["cka", "attention"], "attention": {"checkpoints": "last"}}
    write_config(folder, {"vit": training_run(epochs=30) | metrics})
    return subprocess.Popen(
        command(), cwd=folder, stderr=subprocess.DEVNULL, start_new_session=True
    )


def log_of(folder, job):
    return next(folder.glob(f"results/logs/**/{job}.log"), None)


def checkpoints(folder):
    files = folder.glob("results/vit/checkpoints/*/*/*.safetensors")
    return {path: path.stat().st_mtime_ns for path in files}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Its folder, and how long each job worked."""
    folder, began = tmp_path_factory.mktemp("unbroken"), {}
    launcher = start(folder)
    while launcher.poll() is None:
        began |= {job: time.time() for job in set(LOGS) - began.keys() if log_of(folder, job)}
        time.sleep(0.01)
    assert launcher.returncode == 0
    return folder, {job: max(log_of(folder, job).stat().st_mtime - began[job], 0) for job in LOGS}


@pytest.mark.parametrize("seed, job", list(enumerate(LOGS)))
def test_killed_at_a_random_moment(tmp_path, unbroken, seed, job):
    launcher = start(tmp_path)
    wait_for(lambda: log_of(tmp_path, job), 600)
    time.sleep(unbroken[1][job] * random.Random(seed).random())
    os.killpg(launcher.pid, signal.SIGKILL)
    assert launcher.wait() == -signal.SIGKILL
    finished = checkpoints(tmp_path)
    snakemake(tmp_path)
    same_tables(unbroken[0], tmp_path)
    assert finished.items() <= checkpoints(tmp_path).items()
    assert (tmp_path / "results/report.html").exists()

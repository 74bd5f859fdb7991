"""Jobs that are forks of the server, through the real workflow."""

import json
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import ON_CPU, TINY, VIT_TINY, command, snakemake, training_run, wait_for, write_config

SERVER = "layerscope.pipeline.warm_start"
AT_EXIT = """
import atexit, json, os, sys

@atexit.register
def report():
    if "layerscope.metrics.cka" in sys.modules:
        import psutil, threadpoolctl

        parent = psutil.Process().parent()
        threads = [each["num_threads"] for each in threadpoolctl.threadpool_info()]
        threads += [sys.modules["torch"].get_num_threads()] if "torch" in sys.modules else []
        with open("seen.json", "w") as file:
            json.dump({"parent": parent.cmdline(), "threads": threads}, file)
        if os.getenv("KILL_SERVER"):
            parent.kill()
"""
"""Python runs it in every process. In the job of `cka`, it notes what that job was given."""


@pytest.fixture
def spy(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("spy")
    (folder / "sitecustomize.py").write_text(AT_EXIT)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return lambda: json.loads(Path("seen.json").read_text())


def arrays(*metrics):
    np.savez("a.npz", **dict(zip("xy", np.random.default_rng(0).random((2, 20, 3)), strict=True)))
    return {"activations": "a.npz", "metrics": list(metrics)}


def processes_in(folder):
    found = psutil.process_iter(["cwd", "cmdline"])
    return [p for p in found if p.info["cwd"] == str(folder) and p.pid != psutil.Process().pid]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_fork_has_its_jobs_threads_and_the_server_ends_with_the_run(here, photos, spy, threads):
    Path("numpy.py").write_text("raise SystemExit('the server imported from the study folder')")
    write_config(here, {"run": training_run(epochs=1) | {"metrics": ["cka"]}})
    launcher = [str(Path(command()[0]).with_name("snakemake")), *command()[3:]]
    options = "results/run/metrics/cka.csv", "--set-threads", f"measure={threads}"
    subprocess.run([*launcher, *options], check=True)
    assert SERVER in spy()["parent"] and set(spy()["threads"]) == {threads}
    wait_for(lambda: not processes_in(here), 10)


@pytest.mark.parametrize("victim", ["script", "fork"])
def test_a_job_ends_whole_whichever_half_is_killed(here, photos, victim):
    write_config(here, {"vit": training_run(epochs=1000) | ON_CPU})
    launcher = subprocess.Popen(command(), stderr=subprocess.PIPE, text=True)
    while "training seed" not in launcher.stderr.readline():
        assert launcher.poll() is None
    children = psutil.Process(launcher.pid).children(recursive=True)
    scripts = [each for each in children if each.cmdline()[-1].endswith("job.py")]
    forks = [each for each in children if SERVER in each.parent().cmdline()]
    for process in scripts if victim == "script" else forks:
        process.kill()
    assert "was killed, which usually means" in launcher.communicate(timeout=60)[1]
    wait_for(lambda: not processes_in(here), 10)


def test_jobs_start_by_themselves_once_the_server_is_gone(here, spy):
    write_config(here, {"run": arrays("cka")})
    snakemake(here, env={"KILL_SERVER": "1"})
    assert SERVER in spy()["parent"] and Path("results/report.html").exists()


USERS_CODE = """
import sys, psutil

assert "layerscope.pipeline.warm_start" not in psutil.Process().parent().cmdline()

def size(x):
    return float(x.std())

def build():
    import timm
    return timm.create_model({timm!r}, **{args})

def batches():
    import torch
    return [torch.rand(8, 3, 16, 16, generator=torch.Generator().manual_seed(0))]
"""


@pytest.mark.hub
def test_the_users_code_gets_a_fresh_process(here):
    Path("mine.py").write_text(USERS_CODE.format(**TINY))
    data = {"python": "mine:batches"}
    runs = {
        "model": {"model": {"python": "mine:build"}, "data": data},
        "data": {"model": {"timm": VIT_TINY, "args": {"img_size": 16}}, "data": data},
        "metric": arrays("mine:size"),
    }
    write_config(here, runs)
    made = "model/activations/seed_0/part_0.json", "data/run.json", "metric/metrics/size.csv"
    snakemake(here, *(f"results/{name}" for name in made))
    assert all(Path("results", name).exists() for name in made)

"""What each job asks of the machine."""

import re

import pytest
from support import jobs, snakemake, training_run, write_config

from layerscope.settings.resources import room_for_layers


@pytest.mark.parametrize("device, gpus", [("auto", (2, 1, 0)), ("cpu", (0, 0, 0))])
def test_jobs_that_run_a_model_ask_for_their_own_gpus(here, photos, device, gpus):
    run = training_run(processes=2)
    write_config(here, {"vit": run | {"model": run["model"] | {"device": device}}})
    output = snakemake(here, "results/vit/metrics/cka.csv", "--dry-run", "--resources", "gpu=4")
    asked = dict(re.findall(r"rule (\w+):(?:\n .*)*gpu=(\d+)", output))
    assert jobs(output)["train"] == 1
    assert tuple(int(asked[rule]) for rule in ("train", "extract", "measure")) == gpus


def test_a_job_without_a_memory_setting_takes_its_threads_share(monkeypatch):
    import psutil

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert room_for_layers(3000) == 1.5e9
    share = psutil.virtual_memory().total / psutil.cpu_count()
    assert room_for_layers(None) == pytest.approx(share / 2)

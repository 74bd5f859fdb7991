"""Choosing a device, and keeping within what it can do."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from simulated_gpu import FREE_BYTES, simulated
from support import (
    TINY,
    read_h5,
    run_stages,
    small_llama,
    snakemake,
    tiny_vit,
    training_run,
    write_config,
)

import layerscope as ls
from layerscope.metrics.interface.running import Measurement
from layerscope.models import devices, objective


@pytest.mark.parametrize(
    "kind, mistake, message",
    [
        ("cuda", lambda x: x + torch.ones(3), "same device"),
        ("cuda", lambda x: torch.ones(3)[x.long()], "same device"),
        ("cuda", lambda x: np.asarray(2 * x[1:]), "to numpy"),
        ("mps", lambda x: x.double(), "float64"),
        ("mps", lambda x: x.new_zeros(2, dtype=torch.float64), "float64"),
    ],
)
def test_the_simulated_device_refuses_what_a_real_one_does(kind, mistake, message):
    with simulated(kind):
        x = torch.ones(3, device=kind)
        assert x.device.type == kind and (x * 2).cpu().numpy().sum() == 6
        with pytest.raises((TypeError, RuntimeError), match=message):
            mistake(x)


def test_the_recorder_on_mps(here):
    images = torch.randn(20, 3, 16, 16)
    expected = read_h5(ls.Recorder(tiny_vit(), images, "cpu").record(step=0))
    with simulated("mps"):
        found = read_h5(ls.Recorder(tiny_vit().to("mps"), images, "mps").record(step=0))
    for group in (found, expected):
        group["covariance"] = group["tokens"]["block_02"]["features"]["covariance"]
    np.testing.assert_allclose(found["covariance"], expected["covariance"], atol=1e-6)


def test_a_run_on_mps(photos):
    torch.save(tiny_vit().state_dict(), "model.pt")
    metrics = ["spectrum", "token_dynamics", "attention", "redundancy", "optimization"]
    run = {
        "data": {"images": "photos"},
        "samples": 20,
        "metrics": metrics,
        "optimization": {"grid": 3, "steps": 3},
    }
    model = TINY | {"checkpoints": "model.pt"}
    expected = ls.load(run_stages(run | {"model": model | {"device": "cpu"}}, "cpu").folder)
    with simulated("mps") as device:
        found = ls.load(run_stages(run | {"model": model | {"device": "mps"}}, "mps").folder)
    assert device.calls > 1000
    for name in metrics:
        pd.testing.assert_series_equal(
            found[name]["value"], expected[name]["value"], rtol=2e-2, atol=2e-3
        )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_granted_gpu_that_torch_cannot_use(here, photos):
    write_config(here, {"run": training_run()})
    output = snakemake(here, "results/run/metrics/training.csv", "--resources", "gpu=1", ok=False)
    assert "was given a GPU, but" in output and "training seed" not in output


def test_two_studies_never_take_the_same_gpu(here, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(here))
    with simulated("cuda"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(torch.cuda, "get_device_properties", lambda i: type("Card", (), {"uuid": i}))
        first = devices.claim("cuda")
        patch.setattr(devices, "_claims", [])  # as in another process
        Path("other").mkdir()
        patch.chdir("other")
        assert (first[0].index, devices.claim("cuda")[0].index) == (0, 1)


def test_metrics_on_a_gpu_are_budgeted_from_its_memory(here, monkeypatch):
    budgets, original = [], Measurement.of_activations
    monkeypatch.setattr(
        Measurement,
        "of_activations",
        lambda self, group: budgets.append(self.memory) or original(self, group),
    )
    np.savez("a.npz", x=np.eye(5))
    with simulated("cuda"):
        run_stages({"activations": "a.npz", "metrics": ["cka"], "metrics_device": "cuda"})
    assert budgets == [FREE_BYTES / 2]


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cudnn.conv.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_full_precision_inside_and_nothing_pinned_after(setting):
    """In new processes, since these settings cannot be reset. A later change must still reach
    every backend that it would have reached."""
    script = f"""
import os, torch
from layerscope.models.devices import full_precision
b = torch.backends
backends = b.cuda.matmul, b.cudnn.conv, b.mkldnn.matmul, b.mkldnn.conv
state = lambda: [each.fp32_precision for each in backends]
{setting}
if os.fork():  # the child shows how things go without our context
    os.wait()
    with full_precision(torch.device("cpu")):
        assert set(state()) == {{"ieee"}}, state()
print(state())
b.fp32_precision = "ieee"
print(state())
"""
    lines = subprocess.check_output([sys.executable, "-c", script]).splitlines()
    assert len(lines) == 4 and lines[:2] == lines[2:]


def test_a_large_vocabulary_is_scored_a_few_tokens_at_a_time(monkeypatch):
    model, ids, sizes = small_llama(), torch.randint(50, (16, 20)), []
    expected = ls.measure(model, "redundancy", batches=ids)
    monkeypatch.setattr(objective, "MOST_LOGITS", 50 * 60)
    model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.numel()))
    pd.testing.assert_frame_equal(ls.measure(model, "redundancy", batches=ids), expected, atol=1e-5)
    assert 0 < max(sizes) <= 50 * 60

"""The same code on a GPU, against the CPU. Without a GPU, a simulated one is used."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from own_models import GPT, padded, seeded, texts
from scipy.spatial import KDTree
from simulated_gpu import simulated
from support import (
    LEARNER,
    TINY,
    image_folder,
    run_stages,
    small_llama,
    snakemake,
    stored,
    text_table,
    tiny_vit,
    values,
    write_config,
)
from tokenizers import Tokenizer, models, pre_tokenizers

import layerscope as ls
from layerscope.metrics.interface.catalog import METRICS
from layerscope.numerics.candidates import GPU_TILE
from layerscope.numerics.neighbours import nearest

HAS_GPU = torch.cuda.is_available()
on_hardware = pytest.mark.skipif(not HAS_GPU, reason="needs a real GPU")


@pytest.fixture(autouse=True)
def gpu():
    if HAS_GPU:
        yield
        return
    with simulated("cuda") as device:
        yield
    assert device.calls


def test_functions_take_gpu_tensors():
    x, y = torch.randn(2, 700, 90, generator=torch.Generator().manual_seed(0)) + 50
    for measure in (
        ls.cka,
        ls.svcca,
        lambda a, _: ls.twonn(a),
        lambda a, _: ls.participation_ratio(a),
    ):
        assert measure(x.cuda(), y.cuda()) == pytest.approx(measure(x, y), rel=1e-6, abs=1e-6)
    tokens = x.reshape(10, 70, 90)
    exact = ls.token_covariance(tokens.double())
    assert ls.token_covariance(tokens.cuda()) == pytest.approx(exact, rel=2e-6, abs=1e-6)


def test_autocast_and_tf32_do_not_touch_measurements(request):
    model, images = tiny_vit(embed_dim=64), torch.randn(40, 3, 16, 16)
    expected = ls.capture(model, [images])
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with torch.autocast("cuda"):
        found = ls.capture(copy.deepcopy(model).cuda(), [images])
        x, y = (torch.tensor(expected[name]) for name in ("block_01", "block_03"))
        assert ls.cka(x.cuda(), y.cuda()) == pytest.approx(ls.cka(x, y), abs=1e-6)
    np.testing.assert_allclose(found["block_03"], expected["block_03"], atol=1e-5)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bfloat16"},
        *(
            pytest.param(each, marks=on_hardware)
            for each in ({"precision": "float16"}, {"compile": True})
        ),
    ],
)
def test_training_learns(here, options):
    image_folder("photos", 100)
    plan = run_stages(
        {
            "model": LEARNER | {"device": "cuda"},
            "data": {"images": "photos"},
            "train": {"epochs": 12, "batch_size": 16, "lr": 0.002} | options,
            "metrics": ["cka"],
        }
    )
    assert values(ls.load(plan.folder)["training"], "val_accuracy")[-1] > 0.7


def test_every_metric_agrees_with_the_cpu(here):
    for step in (1, 2):
        torch.save(tiny_vit(step).state_dict(), f"step_{step}.pt")
    metrics = [
        name
        for name, metric in METRICS.items()
        if not {"task", "concepts", "training"} & set(metric.needs) and name != "tsne"
    ]
    run = {
        "data": {"images": image_folder("photos", 40)},
        "samples": 90,
        "metrics": metrics,
        "optimization": {"grid": 3, "steps": 3},
    }
    cpu, gpu = (
        run_stages(
            run
            | {"model": TINY | {"checkpoints": "*.pt", "device": device}, "metrics_device": device},
            device,
        )
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(
        *(stored(plan, "step_000002")["mean"]["block_03"] for plan in (cpu, gpu)), atol=1e-5
    )
    for name in metrics:
        tables = [ls.load(plan.folder)[name] for plan in (cpu, gpu)]
        pd.testing.assert_frame_equal(
            *(table[["statistic", "value"]] for table in tables), rtol=2e-2, atol=2e-3, obj=name
        )


@pytest.fixture
def llama(here):
    alphabet = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    alphabet.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=alphabet).save_pretrained("llama")
    small_llama(vocab_size=256, initializer_range=0.3).save_pretrained("llama")


def test_language_model_scores_agree_with_the_cpu(llama):
    run = {"data": {"task": "modular"}, "metrics": ["behaviour", "participation_ratio"]}
    cpu, gpu = (
        ls.load(run_stages(run | {"model": {"hf": "llama", "device": device}}, device).folder)
        for device in ("cpu", "cuda")
    )
    for name in run["metrics"]:
        np.testing.assert_allclose(gpu[name]["value"], cpu[name]["value"], rtol=1e-4)


@pytest.mark.parametrize("pooling", ["mean", "none", -2, lambda tokens: tokens.amax(1)])
def test_the_experiments_run_on_the_models_device(pooling):
    model, batches = seeded(GPT), [padded(texts(9, 4, 14, 4), left=True)]
    expected = ls.capture(model, batches, pooling)["block_03"]
    found = ls.capture(copy.deepcopy(model).cuda(), batches, pooling)["block_03"]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@on_hardware
@pytest.mark.parametrize(
    "placing",
    [
        {},
        {"max_memory": {"gpu": "30KB", "cpu": "1GB"}},
        {"max_memory": {"gpu": "30KB", "cpu": "10KB"}},
    ],
    ids=["gpu", "gpu and cpu", "gpu, cpu and disk"],
)
def test_a_spread_model_agrees_with_the_cpu(llama, placing):
    metrics = ["cka", "attention", "token_dynamics", "redundancy", "pruning"]
    run = {"data": {"texts": text_table("texts.csv")}, "metrics": metrics}
    cpu, spread = (
        ls.load(run_stages(run | {"model": {"hf": "llama"} | model}, name).folder)
        for name, model in (
            ("cpu", {"device": "cpu"}),
            ("spread", {"device_map": "auto"} | placing),
        )
    )
    for name in metrics:
        np.testing.assert_allclose(
            spread[name]["value"], cpu[name]["value"], 2e-3, 1e-4, err_msg=name
        )


@pytest.mark.parametrize("samples, width", [(300, 20), (300, 700), (3000, 64)])
def test_intervals_agree_with_the_cpu(samples, width):
    rng = np.random.default_rng(0)
    labels = np.arange(samples) % 4
    signal = rng.normal(size=(samples, 8)) + labels[:, None] / 2
    layers = {
        name: (signal @ rng.normal(size=(8, width)) + rng.normal(size=(samples, width))).astype("f")
        for name in "ab"
    }
    on_gpu = {name: torch.from_numpy(x).cuda() for name, x in layers.items()}
    for name, metric in METRICS.items():
        if (
            metric.kind in ("layers", "pairs")
            and set(metric.needs) <= {"labels"}
            and name != "tsne"
        ):
            cpu, gpu = (ls.measure(each, name, labels=labels) for each in (layers, on_gpu))
            columns = ["value", "low", "high", "chance"]
            pd.testing.assert_frame_equal(
                gpu[columns], cpu[columns], rtol=2e-3, atol=2e-3, obj=name
            )


@on_hardware
def test_neighbours_are_exact_across_several_tiles():
    x = np.random.default_rng(0).normal(size=(2 * GPU_TILE + 5, 6)).astype("f")
    _, wanted = KDTree(x).query(x, 4)
    assert np.array_equal(nearest(torch.from_numpy(x).cuda(), 3)[1], wanted[:, 1:])


@on_hardware
def test_the_recorder_leaves_a_training_as_it_was(here):
    images, logged = torch.randn(40, 3, 16, 16), []

    def trained(record):
        model = tiny_vit(drop_rate=0.5).cuda().train()
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        recorder = ls.Recorder(
            model, [images], "acts", metrics=["spectrum"], log=lambda found, _: logged.append(found)
        )
        for step in range(3):
            with torch.autocast("cuda", torch.bfloat16):
                if record:
                    recorder.record(step=step)
                loss = model(images.cuda()).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return model.state_dict()

    torch.testing.assert_close(trained(record=True), trained(record=False))
    assert len(logged) == 3


@on_hardware
def test_two_seeds_share_one_gpu_through_the_workflow(here, photos):
    train = {"epochs": 2, "batch_size": 16, "seeds": [0, 1]}
    run = {"model": TINY, "data": {"images": "photos"}, "train": train, "metrics_device": "cuda"}
    write_config(here, {"run": run | {"metrics": ["cka", "attention"]}})
    assert "gpu=1" in snakemake(here, "--resources", "gpu=1")
    assert set(ls.load("results/run")["cka"]["seed"]) == {0, 1}
    assert Path("results/report.html").exists()

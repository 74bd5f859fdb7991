"""The same code on a GPU, against the CPU. Without a GPU, a simulated one is used."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from own_models import GPT, padded, seeded, texts
from simulated_gpu import simulated
from support import LEARNER, TINY, image_folder, run_stages, small_llama, stored, tiny_vit, values

import layerscope as ls
from layerscope.metrics.interface.catalog import METRICS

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
        lambda a, _: ls.token_covariance(a.reshape(10, 70, 90)),
    ):
        assert measure(x.cuda(), y.cuda()) == pytest.approx(measure(x, y), rel=1e-6, abs=1e-6)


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


def test_language_model_scores_agree_with_the_cpu(here):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    alphabet = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    alphabet.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=alphabet).save_pretrained("llama")
    small_llama(vocab_size=256, initializer_range=0.3).save_pretrained("llama")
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

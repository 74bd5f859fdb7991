"""The training recipe."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import (
    LEARNER,
    ON_CPU,
    TINY,
    draw_all,
    image_folder,
    run_stages,
    run_study,
    stored,
    training_run,
    values,
)
from torchvision.transforms import RandomResizedCrop

import layerscope as ls
from layerscope.data.sample_files import load_samples
from layerscope.errors import InputError
from layerscope.pipeline.config.loading import check
from layerscope.settings.sections import Train
from layerscope.training.feed import Feed, random_crops
from layerscope.training.loop import learning_rate


def test_seeds_share_a_sample_set_and_learn(here):
    image_folder("photos", 100)
    plan = run_stages(
        training_run(epochs=12, seeds=[0, 1], lr=0.002)
        | {
            "model": LEARNER,
            "svcca": {"max_components": 3},
            "optimization": {
                "checkpoints": [1, 5],
                "grid": 3,
                "samples": 4,
                "batches": 2,
                "steps": 3,
            },
            "metrics": ["cka", "twonn", "token_covariance", "stability", "optimization"],
        }
    )
    first, second = (stored(plan, "epoch_000", seed) for seed in (0, 1))
    assert first["sample_id"] == second["sample_id"] == stored(plan, "epoch_005")["sample_id"]
    assert not np.allclose(first["cls"]["block_01"], second["cls"]["block_01"])
    results = draw_all(plan)
    assert values(results["training"], "val_accuracy", checkpoint=12).min() > 0.7
    assert set(results["findings"]["scope"]) == {"2 seeds"}


def test_the_schedule_is_torchs_cosine():
    optimiser = torch.optim.SGD([torch.zeros(1)], 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 20, 1e-6)
    for epoch in range(1, 21):
        assert learning_rate(Train(), epoch) == pytest.approx(schedule.get_last_lr()[0])
        optimiser.step()
        schedule.step()


@pytest.mark.parametrize("size", [(300, 300), (400, 300), (300, 900)])
def test_crops_are_distributed_like_torchvisions(size):
    torch.manual_seed(0)
    image = Image.new("L", size)
    theirs = (
        np.array(
            [
                RandomResizedCrop.get_params(image, (0.8, 1), (3 / 4, 4 / 3))[:1:-1]
                for _ in range(1000)
            ]
        )
        / size
    )
    maps = random_crops(
        np.full(4000, size[0] / size[1]), 0.8, False, np.random.default_rng(0)
    ).numpy()
    ours = maps[:, [0, 1], [0, 1]]
    np.testing.assert_allclose(
        [ours.mean(0), ours.std(0)], [theirs.mean(0), theirs.std(0)], atol=0.01
    )
    assert (np.abs(maps[:, :, 2]) + ours).max() <= 1 + 1e-6


def test_mnist_is_never_mirrored(here):
    model = {"timm": TINY["timm"], "args": TINY["args"] | {"in_chans": 1}}
    plan = run_stages(
        {
            "model": model,
            "data": {"builtin": "mnist", "classes": [2, 7]},
            "train": {"epochs": 1, "flip": True},
        },
        measure=False,
    )
    samples = load_samples(plan.folder / "cache/decoded/training.json")
    images, _ = next(Feed(samples, Train(min_crop=1), torch.device("cpu"), 0).epoch(0, 1))
    originals = torch.tensor(samples.pixels / 127.5 - 1, dtype=torch.float32)
    assert (
        torch.cdist(images.flatten(1).double(), originals.flatten(1).double()).min(1).values.max()
        < 1e-3
    )


def test_two_processes_match_one(photos):
    still = {"drop_path": 0, "min_crop": 1, "flip": False}
    one, two = (
        run_stages(training_run(processes=n, **still) | ON_CPU, f"p{n}", measure=False)
        for n in (1, 2)
    )
    first, last, other = (
        load_file(plan.checkpoints(0)[i].path) for plan, i in ((one, 0), (one, -1), (two, -1))
    )
    # Adam turns rounding noise into full steps where the true gradient is zero, as for key biases.
    for weights in (last, other):
        for name in weights:
            if name.endswith("qkv.bias"):
                weights[name][16:32] = 0
    torch.testing.assert_close(other, last, atol=2e-5, rtol=0)
    assert (last["head.weight"] - first["head.weight"]).abs().max() > 1e-3


def test_a_trained_run_is_compared_on_what_it_held_out(photos):
    runs = {"trained": training_run()}
    trained = run_stages(runs["trained"], "trained", measure=False)
    runs["loaded"] = {
        "model": TINY | {"checkpoints": trained.checkpoints(0)[-1].path},
        "data": {"images": "photos"},
    }
    loaded = run_stages(runs["loaded"], "loaded", measure=False)
    assert len(stored(loaded, "epoch_002")["label"]) == 60
    run_study({"runs": runs, "compare": list(runs)})
    table = ls.load("results/compare/trained--loaded")["cka"]
    same = values(table, "cka", layer_a="block_02", layer_b="block_02")
    assert same == pytest.approx([1, 1], abs=1e-6)
    with pytest.raises(InputError, match="need the same `samples`"):
        check({"runs": runs | {"loaded": runs["loaded"] | {"samples": 9}}, "compare": list(runs)})

"""Activations that were computed elsewhere, as people save them."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
import reference
import torch
from safetensors.torch import save_file
from support import draw_all, run_stages, stored, values

import layerscope as ls
from layerscope.errors import InputError

LAYERS = {
    f"layer{i}": np.random.default_rng(i).standard_normal((60, i + 3)).astype(np.float32)
    for i in (1, 2, 10)
}


def save_h5(arrays, name):
    with h5py.File(name, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize(
    "suffix, save",
    [
        ("npz", lambda a, n: np.savez(n, **a)),
        ("h5", save_h5),
        ("safetensors", lambda a, n: save_file({k: torch.tensor(v) for k, v in a.items()}, n)),
    ],
)
def test_ready_activations(here, suffix, save):
    for epoch in (9, 10):
        save(LAYERS | {"labels": np.arange(60) % 2}, f"epoch{epoch}.{suffix}")
    plan = run_stages({"activations": f"*.{suffix}"})
    assert list(stored(plan, "epoch_010")["given"]) == list(LAYERS)
    found = values(draw_all(plan)["cka"], "cka", layer_a="layer1", layer_b="layer10")
    assert found == pytest.approx(
        [reference.cka(LAYERS["layer1"], LAYERS["layer10"])] * 2, abs=1e-6
    )


def test_float64_activations_keep_their_signal_under_an_offset(here):
    np.savez("a.npz", x=LAYERS["layer1"].astype(float) + 1e9)
    Path("labels.txt").write_text("007\nNA\n" * 30)
    plan = run_stages({"activations": "a.npz", "labels": "labels.txt", "metrics": ["twonn"]})
    assert values(ls.load(plan.folder)["twonn"], "twonn") == pytest.approx(
        reference.twonn(LAYERS["layer1"]), rel=1e-5
    )
    assert stored(plan)["label"][:2] == ["007", "NA"]


@pytest.mark.parametrize(
    "second, message",
    [
        ({"x": np.full((60, 2), np.inf)}, r"step_2\.npz, layer x, holds NaN"),
        ({"x": np.ones((60, 2)), "y": np.ones((59, 2))}, "60 in x and 59 in y"),
        ({"x": np.ones((50, 2))}, r"differ in count \(60 and 50\)"),
        ({"x": np.ones((60, 2)), "sample_id": np.arange(60)[::-1]}, "identity or order"),
        ({"x": np.ones((60, 2, 2))}, "samples x features"),
        ({"x": np.ones((60, 2)), "label": np.arange(60) // 30}, "does not shuffle"),
        ({"y": np.ones((60, 2))}, r"only one of .* holds `given/x`"),
    ],
)
def test_bad_activations_are_refused(here, second, message):
    np.savez("step_1.npz", x=LAYERS["layer1"], label=np.arange(60) % 2)
    np.savez("step_2.npz", **second)
    with pytest.raises(InputError, match=message):
        run_stages({"activations": "*.npz"})


def test_unreadable_files_are_named(here):
    save_h5(LAYERS, "a.h5")
    np.save("labels.npy", np.array(["a", "b"] * 30, dtype=object))
    with pytest.raises(InputError, match=r"labels\.npy cannot be read"):
        run_stages({"activations": "a.h5", "labels": "labels.npy"})
    os.truncate("a.h5", 3000)
    with pytest.raises(InputError, match=r"a\.h5 cannot be read"):
        run_stages({"activations": "a.h5"})


def test_another_file_with_the_same_name_size_and_time_is_read(here):
    for folder, sign in (("first", 1), ("second", -1)):
        Path(folder).mkdir()
        np.savez(f"{folder}/a.npz", x=sign * LAYERS["layer1"])
        os.utime(f"{folder}/a.npz", (1e9, 1e9))
        plan = run_stages({"activations": f"{folder}/a.npz"}, measure=False)
        np.testing.assert_array_equal(stored(plan)["given"]["x"], sign * LAYERS["layer1"])


def test_a_file_sorted_by_label_shows_every_class(here):
    labels = np.arange(1200) // 400
    x, y = np.random.default_rng(0).standard_normal((2, 1200, 3)) + 5 * np.eye(3)[labels]
    np.savez("a.npz", x=x, y=y, label=labels)
    run = {"activations": "a.npz", "metrics": ["pca", "rbf_cka"], "rbf_cka": {"max_samples": 100}}
    results = ls.load(run_stages(run).folder)
    shown = results["pca"].query("layer == 'x'")
    assert shown["label"].value_counts().between(80, 120).tolist() == [True] * 3
    assert list(shown["label"].astype(int)) == list(labels[shown["sample_id"].astype(int)])
    assert values(results["rbf_cka"], "rbf_cka", layer_a="x", layer_b="y") > 0.8

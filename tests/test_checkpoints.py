"""Checkpoints and ready activations, as people save them."""

import json
import os
from argparse import Namespace
from pathlib import Path

import h5py
import numpy as np
import pytest
import reference
import torch
import transformers
from safetensors.torch import save_file
from support import (
    DISTILBERT,
    TEXTS,
    TINY,
    draw_all,
    image_folder,
    run_stages,
    stored,
    text_table,
    tiny_vit,
    values,
)

import layerscope as ls
from layerscope import series
from layerscope.config.sections import Model
from layerscope.errors import InputError
from layerscope.models.loading import load_model
from layerscope.series import Checkpoint


def load(path, **options):
    return load_model(
        Model(**TINY, **options), Checkpoint(path=str(path), stamp="1"), torch.device("cpu")
    )


def prefixed(prefix):
    return lambda state: {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "name, wrap",
    [
        ("a.safetensors", dict),
        ("a.pt", dict),
        ("a.pth", lambda s: {"state_dict": s, "epoch": 3, "args": Namespace(lr=0.1)}),
        ("a.pt", lambda s: {"model": prefixed("module.")(s), "optimizer": {"state": {}}}),
        ("a.pt", lambda s: {"model_state_dict": prefixed("_orig_mod.module.")(s)}),
        (
            "a.ckpt",
            lambda s: {"state_dict": prefixed("model.")(s) | {"loss.weight": torch.ones(3)}},
        ),
    ],
)
def test_every_wrapping_loads(here, name, wrap):
    state = tiny_vit(num_classes=7).state_dict()
    (save_file if name.endswith("safetensors") else torch.save)(wrap(state), name)
    loaded = load(name)
    torch.testing.assert_close(loaded.module.state_dict(), state)
    assert loaded.has_head


def test_raw_weights_unless_ema_is_asked_for(here):
    raw, ema = tiny_vit(0).state_dict(), tiny_vit(1).state_dict()
    torch.save({"state_dict_ema": ema, "state_dict": raw}, "a.pt")
    torch.testing.assert_close(load("a.pt").module.state_dict(), raw)
    torch.testing.assert_close(load("a.pt", ema=True).module.state_dict(), ema)


def test_a_missing_head_is_allowed_and_a_wrong_backbone_is_not(here):
    torch.save(tiny_vit(num_classes=0).state_dict(), "a.pt")
    assert not load("a.pt").has_head
    for args, message in (
        ({"depth": 2}, r"lacks .* `blocks\.2"),
        ({"depth": 4}, r"beyond .* `blocks\.3"),
        ({"embed_dim": 8}, "misshapes"),
    ):
        torch.save(tiny_vit(**args).state_dict(), "a.pt")
        with pytest.raises(InputError, match=message):
            load("a.pt")


class Marker:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_code_runs_only_when_trusted(here):
    torch.save({"model": tiny_vit().state_dict(), "extra": Marker()}, "a.pt")
    with pytest.raises(InputError, match="trust_code"):
        load("a.pt")
    assert not Path("ran").exists()
    assert load("a.pt", trust_code=True).has_head
    Path("custom").mkdir()
    Path("custom/config.json").write_text(
        json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}})
    )
    with pytest.raises(InputError, match="trust_code"):
        load_model(Model(hf="custom"), Checkpoint(), torch.device("cpu"))


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize("kept", [0, 5000])
def test_a_damaged_checkpoint_is_named(here, name, kept):
    (save_file if name.endswith("safetensors") else torch.save)(tiny_vit().state_dict(), name)
    os.truncate(name, kept)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load(name)


@pytest.mark.parametrize(
    "names, numbers, unit",
    [
        (["step_10000.pt", "step_9000.pt"], [9000, 10000], "step"),
        (["out/checkpoint-10", "out/checkpoint-5"], [5, 10], "step"),
        (
            ["vit_b16_epoch3_loss0.52.pt", "vit_b16_epoch12_loss0.31.pt", "best.pt"],
            [3, 12],
            "epoch",
        ),
        (["epoch=1-step=500.ckpt", "epoch=1-step=90.ckpt"], [90, 500], "step"),
        (["run2/resnet18_7.h5", "run2/resnet18_11.h5"], [7, 11], None),
        (["lr1e-3/m_1.pt", "lr1e-3/m_2.pt"], [1, 2], None),
        (["resnet18_epoch_1.pt", "resnet18_best.pt"], [1], "epoch"),
        (["lr1e-3/resnet18.pt"], [], None),
    ],
)
def test_numbers_from_names(names, numbers, unit):
    found = series.number(names, in_order=False)
    assert (list(found[0].values()), found[1]) == (numbers, unit)


def test_names_without_numbers_need_a_list():
    assert series.number(["before.pt", "after.pt"], in_order=True)[0] == {
        "before.pt": 0,
        "after.pt": 1,
    }
    with pytest.raises(InputError, match="do not give an order"):
        series.number(["before.pt", "after.pt"], in_order=False)


@pytest.mark.hub
def test_checkpoints_of_the_real_trainer(here):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    config = transformers.DistilBertConfig(
        dim=16, n_layers=2, n_heads=2, hidden_dim=16, id2label={0: "good", 1: "bad"}
    )
    model = transformers.DistilBertForSequenceClassification(config)
    model.distilbert.save_pretrained("base")
    tokenizer.save_pretrained("base")
    arguments = transformers.TrainingArguments(
        "out", max_steps=10, save_steps=5, learning_rate=0.01, report_to=[], use_cpu=True
    )
    data = [
        {"input_ids": tokenizer(text)["input_ids"], "label": i % 2} for i, text in enumerate(TEXTS)
    ]
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    torch.save({"model": model.state_dict()}, "final.pt")
    expected = ls.capture(model, [torch.tensor([tokenizer(text)["input_ids"]]) for text in TEXTS])[
        "block_02"
    ]

    run = {"data": {"texts": text_table("texts.csv")}, "metrics": ["cka", "redundancy"]}
    for name, checkpoints, last in (
        ("folders", "out/checkpoint-*", "step_000010"),
        ("file", "final.pt", "model"),
    ):
        plan = run_stages(run | {"model": {"hf": "base", "checkpoints": checkpoints}}, name)
        file = stored(plan, last)
        np.testing.assert_allclose(
            file["cls"]["block_02"],
            expected[[int(i.split(":")[0]) - 1 for i in file["sample_id"]]],
            atol=1e-5,
        )
        assert "own head" in draw_all(plan)["redundancy"]["note"].iloc[0]


def test_equal_weights_are_reported(here, capsys):
    for step in (1, 2):
        torch.save(tiny_vit().state_dict(), f"step_{step}.pt")
    run_stages(
        {"model": TINY | {"checkpoints": "*.pt"}, "data": {"images": image_folder("photos", 3)}},
        measure=False,
    )
    assert "step_000001 and step_000002 have the same weights" in capsys.readouterr().out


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
    ],
)
def test_bad_activations_are_refused(here, second, message):
    np.savez("step_1.npz", x=LAYERS["layer1"])
    np.savez("step_2.npz", **second)
    with pytest.raises(InputError, match=message):
        run_stages({"activations": "*.npz"})

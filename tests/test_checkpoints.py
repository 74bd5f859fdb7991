"""Checkpoints, as people save them."""

import json
import os
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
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
)

import layerscope as ls
from layerscope.errors import InputError
from layerscope.models.loading import load_model
from layerscope.settings.sections import Model
from layerscope.storage.series import Checkpoint


def load(path, **options):
    return load_model(Model(**TINY, **options), Checkpoint(path=str(path)), torch.device("cpu"))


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
        ({"depth": 2}, r"missing .* `blocks\.2"),
        ({"depth": 4}, r"not the model's.* `blocks\.3"),
        ({"embed_dim": 8}, "another shape"),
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
    assert "step_000001 and step_000002 have the same weights" in capsys.readouterr().err

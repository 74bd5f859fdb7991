"""Image processors, checkpoints that hold several models, series of models, and offloading."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import transformers
from hooks import close, hooked
from PIL import Image
from support import (
    DISTILBERT,
    GPT2,
    SMOLLM,
    TINY,
    VIT_TINY,
    draw_all,
    image_folder,
    run_stages,
    stored,
    text_table,
    tiny_llama,
    tiny_vit,
    values,
)

import layerscope as ls
from layerscope.errors import InputError
from layerscope.models.loading import load_model
from layerscope.settings.sections import Model

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def photos_of_many_shapes():
    rng = np.random.default_rng(0)
    Path("photos").mkdir()
    for i, shape in enumerate([(40, 64), (64, 40), (50, 50), (40, 64), (30, 90), (64, 40)]):
        Image.fromarray(rng.integers(256, size=(*shape, 3), dtype=np.uint8)).save(f"photos/{i}.png")


def processed(processor, file):
    images = (Image.open(f"photos/{name}").convert("RGB") for name in file["sample_id"])
    return [processor(image, return_tensors="pt")["pixel_values"] for image in images]


def test_images_whose_shape_follows_the_photo_stay_intact(here):
    photos_of_many_shapes()
    config = transformers.YolosConfig(**SMALL, image_size=[64, 64], num_detection_tokens=4)
    model = transformers.YolosModel(config).eval()
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 48, "longest_edge": 96})
    for part in (model, processor):
        part.save_pretrained("yolos")
    metrics = ["cka", "spectrum", "attention", "token_dynamics"]
    plan = run_stages({"model": {"hf": "yolos"}, "data": {"images": "photos"}, "metrics": metrics})
    images = processed(processor, file := stored(plan))
    assert len({x.shape for x in images}) > 2
    outputs = [hooked(model, model.encoder.layer, x)[1][0] for x in images]
    close(file["mean"]["block_02"], torch.stack([y[1:-4].mean(0) for y in outputs]))
    draw_all(plan)


@pytest.mark.parametrize("options", [{}, {"rescale_offset": True}, {"include_top": False}])
def test_efficientnets_processor(here, options):
    photos_of_many_shapes()
    config = transformers.EfficientNetConfig(
        width_coefficient=0.25, depth_coefficient=0.2, hidden_dim=320
    )
    model = transformers.EfficientNetModel(config).eval()
    processor = transformers.EfficientNetImageProcessor(size={"height": 64, "width": 64}, **options)
    for part in (model, processor):
        part.save_pretrained("net")
    file = stored(run_stages({"model": {"hf": "net"}, "data": {"images": "photos"}}, measure=False))
    [first] = hooked(model, model.encoder.blocks[:1], torch.cat(processed(processor, file)))
    close(file["mean"]["block_01"], first.mean((2, 3)))


@pytest.mark.hub
def test_a_timm_model_under_hf(here):
    data = {"data": {"images": image_folder("photos", 2)}}
    plain, wrapped = (
        stored(run_stages({"model": {library: f"timm/{VIT_TINY}"}} | data, library, measure=False))
        for library in ("timm", "hf")
    )
    assert list(wrapped["cls"]) == list(plain["cls"])
    close(wrapped["cls"]["final_norm"], plain["cls"]["final_norm"])


@pytest.mark.parametrize("nested", [True, False])
def test_a_student_and_a_teacher(here, nested):
    models = {"student": tiny_vit(1, num_classes=0), "teacher": tiny_vit(2, num_classes=0)}
    content = {
        name: {f"{wrapper}backbone.{key}": x for key, x in models[name].state_dict().items()}
        | {f"{wrapper}head.mlp.0.weight": torch.ones(4, 16)}
        for name, wrapper in (("student", "module."), ("teacher", ""))
    }
    if not nested:
        flat = {f"{name}.{key}": x for name, state in content.items() for key, x in state.items()}
        content = {"state_dict": flat}
    torch.save(content | {"dino_loss": {"center": torch.ones(4)}, "epoch": 3}, "dino.pth")
    run = {
        "model": TINY | {"checkpoints": "dino.pth"},
        "data": {"images": image_folder("photos", 2)},
    }
    with pytest.raises(
        InputError, match=r"`student.*` and `teacher.*`\. Name one under `model.weights`"
    ):
        run_stages(run)
    with pytest.raises(InputError, match=r"unknown `model\.weights` 'techer'"):
        run_stages(run | {"model": run["model"] | {"weights": "techer"}})
    for name, model in models.items():
        torch.save(model.state_dict(), "plain.pt")
        found, expected = (
            stored(run_stages(run | {"model": run["model"] | own}, measure=False))
            for own in ({"weights": name}, {"checkpoints": "plain.pt"})
        )
        np.testing.assert_array_equal(found["cls"]["block_03"], expected["cls"]["block_03"])


@pytest.mark.hub
def test_a_base_model_and_its_fine_tuned_version_are_one_series(here):
    names = [DISTILBERT, f"{DISTILBERT}-finetuned-sst-2-english"]
    run = {"data": {"texts": text_table("texts.csv")}, "samples": 12, "token_moments": False}
    plan = run_stages(run | {"model": {"hf": names}, "metrics": ["stability"]})
    alone = run_stages(run | {"model": {"hf": names[1]}}, "alone", measure=False)
    close(stored(plan, "step_000001")["cls"]["block_06"], stored(alone)["cls"]["block_06"])
    assert set(names) <= json.loads((plan.folder / "run.json").read_text())["commits"].keys()
    kept = values(draw_all(plan)["stability"], "first_to_last", pooling="mean")
    assert kept[0] > 0.99 > kept[-1]
    with pytest.raises(InputError, match="has another tokenizer"):
        run_stages(run | {"model": {"hf": [DISTILBERT, GPT2]}})


@pytest.mark.hub
@pytest.mark.parametrize(
    "placement",
    [
        {"device_map": "auto", "max_memory": {"cpu": "4MB"}},
        {
            "device_map": {
                "model.embed_tokens": 0,
                "model.layers": "disk",
                "model.norm": "cpu",
                "model.rotary_emb": "cpu",
                "lm_head": "disk",
            }
        },
    ],
)
def test_offloaded_weights_give_the_same_results(here, placement):
    model = {"hf": tiny_llama("llama")}
    loaded = load_model(Model(**model, **placement), None, torch.device("cpu")).module
    assert any(each.is_meta for each in loaded.parameters())
    run = {"data": {"texts": text_table("texts.csv")}, "samples": 4, "layers": [1, 32]}
    run |= {"metrics": ["redundancy", "attention"], "batch_size": 4}
    plain, offloaded = (
        run_stages(run | {"model": model | own}, name)
        for name, own in (("plain", {}), ("offloaded", placement))
    )
    close(stored(offloaded)["last"]["block_32"], stored(plain)["last"]["block_32"])
    for metric in run["metrics"]:
        found, expected = (
            list(ls.load(each.folder)[metric]["value"]) for each in (offloaded, plain)
        )
        assert found == pytest.approx(expected, abs=1e-5, nan_ok=True)
    paths = (each.folder / "activations/seed_0/model.h5" for each in (plain, offloaded))
    hashes = {json.loads(h5py.File(path).attrs["provenance"])["weights_sha256"] for path in paths}
    assert len(hashes) == 1


@pytest.mark.hub
@pytest.mark.parametrize(
    "kind, layers",
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}),
    ],
)
def test_behaviour_with_linear_attention(kind, layers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    sizes = SMALL | {"num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    if "qwen" in kind:
        sizes |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    config = transformers.AutoConfig.for_model(kind, **sizes, **layers)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    data = {"task": "modular", "range": [1, 30], "residues": [1, 2], "held_out": 2}
    table = ls.measure(model, "behaviour", data=data, tokenizer=tokenizer, shots=[1])
    assert len(table) == 3 and table["value"].between(0, 1).all()


@pytest.mark.hub
def test_a_series_whose_models_are_read_differently_is_refused(here):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    for name in ("encoder", "decoder"):
        config = transformers.BertConfig(**SMALL, is_decoder=name == "decoder")
        transformers.BertModel(config).save_pretrained(name)
        tokenizer.save_pretrained(name)
    config = {"model": {"hf": ["encoder", "decoder"]}, "data": {"texts": text_table("texts.csv")}}
    with pytest.raises(InputError, match=r"decoder is not read like .* `causal` differs"):
        run_stages(config | {"pooling": "mean"})

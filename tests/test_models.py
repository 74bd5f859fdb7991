"""Stored activations against plain hooks, on real models and on small random ones."""

import numpy as np
import pytest
import timm
import torch
import transformers
from hooks import block_values, close, close_as_float32_allows, hooked
from PIL import Image
from support import (
    DINO,
    DISTILBERT,
    GPT2,
    PYTHIA,
    RESNET,
    TEXTS,
    TINY,
    VIT_TINY,
    draw_all,
    image_folder,
    run_stages,
    stored,
    text_table,
    tiny_vit,
    values,
)

import layerscope as ls
from layerscope.errors import InputError


def photos(ids):
    return [Image.open(f"photos/{name}").convert("RGB") for name in ids]


FEW = {"data": {"images": "photos"}, "svcca": {"max_components": 2}}


@pytest.mark.hub
@pytest.mark.parametrize("name", [VIT_TINY, RESNET])
def test_pretrained_timm(here, name):
    image_folder("photos", 4)
    plan = run_stages({"model": {"timm": name}, **FEW})
    file, model = stored(plan), timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(image) for image in photos(file["sample_id"])])
    if name == RESNET:
        blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
        assert "cls" not in file
        for found, y in zip(block_values(file["mean"]), hooked(model, blocks, images), strict=True):
            close(found, y.mean((2, 3)))
    else:
        patches, *outputs = hooked(
            model, [model.patch_embed, model.pos_drop, *model.blocks, model.norm], images
        )
        assert list(file["cls"]) == [
            "patch_embed",
            "pos_embed",
            *(f"block_{i:02d}" for i in range(1, 13)),
            "final_norm",
        ]
        close(file["cls"].pop("patch_embed"), patches.mean(1))
        for layer, y in zip(file["cls"], outputs, strict=True):
            close(file["cls"][layer], y[:, 0])
            close(file["mean"][layer], y[:, 1:].mean(1))
        close(
            file["tokens"]["final_norm"]["feature_covariance"],
            outputs[-1].flatten(0, 1).T.double().cov(),
        )
    draw_all(plan)


@pytest.mark.hub
def test_dinov2(here):
    image_folder("photos", 3)
    plan = run_stages({"model": {"hf": DINO}, **FEW})
    file, model = stored(plan), transformers.AutoModel.from_pretrained(DINO)
    inputs = transformers.AutoImageProcessor.from_pretrained(DINO)(
        photos(file["sample_id"]), return_tensors="pt"
    )
    outputs = hooked(model, [model.embeddings, *model.encoder.layer, model.layernorm], **inputs)
    for layer, y in zip(list(file["cls"])[1:], outputs, strict=True):
        close(file["cls"][layer], y[:, 0])
        close(file["mean"][layer], y[:, 1:].mean(1))
    draw_all(plan)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name, blocks", [(GPT2, "h"), (PYTHIA, "layers"), (DISTILBERT, "transformer.layer")]
)
def test_batched_texts_equal_hooks_on_single_ones(here, name, blocks):
    plan = run_stages(
        {
            "model": {"hf": name},
            "data": {"texts": text_table("texts.csv")},
            "samples": 12,
            "batch_size": 5,
            "svcca": {"max_components": 2},
            "token_moments": name == PYTHIA,
        }
    )
    file, tokenizer = stored(plan), transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    singles = [
        tokenizer(
            TEXTS[int(each.split(":")[0]) - 1], return_tensors="pt", return_token_type_ids=False
        )
        for each in file["sample_id"]
    ]
    assert len({inputs["input_ids"].shape[1] for inputs in singles}) > 2
    modules = [*model.get_submodule(blocks)]
    names = [layer for layer in file["mean"] if layer.startswith("block_")]
    if name != DISTILBERT:
        modules.append(model.ln_f if name == GPT2 else model.final_layer_norm)
        names.append("final_norm")
        with torch.no_grad():
            states = model(**singles[0], output_hidden_states=True).hidden_states
        close(file["last"]["embed"][0], states[0][0, -1])
    assert len(names) == len(modules)
    plain = [hooked(model, modules, **inputs) for inputs in singles]
    outputs = [hooked(model.double(), modules, **inputs) for inputs in singles]
    one = {"cls": slice(1)} if name == DISTILBERT else {"last": slice(-1, None)}
    for pooling, tokens in (one | {"mean": slice(1, None)}).items():
        for i, layer in enumerate(names):
            rounded, exact = ([y[i][0, tokens].mean(0) for y in ys] for ys in (plain, outputs))
            close_as_float32_allows(file[pooling][layer], exact, rounded)
    if name == PYTHIA:
        close(
            file["tokens"]["block_03"]["feature_covariance"],
            torch.cat([y[2][0, 1:] for y in outputs]).T.double().cov(),
        )
    draw_all(plan)


def test_swin_of_mixed_widths(here):
    args = {"img_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
    model = timm.create_model("swin_tiny_patch4_window7_224", **args).eval()
    torch.save(model.state_dict(), "swin.pt")
    run = {
        "model": {"timm": "swin_tiny_patch4_window7_224", "args": args, "checkpoints": "swin.pt"},
        "data": {"images": image_folder("photos", 8)},
        "svcca": {"max_components": 3},
    }
    plan = run_stages(run)
    file = stored(plan)
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(model) | {"input_size": (3, 32, 32)}
    )
    outputs = hooked(
        model,
        [b for stage in model.layers for b in stage.blocks],
        torch.stack([*map(transform, photos(file["sample_id"]))]),
    )
    assert [x.shape[1] for x in block_values(file["mean"])] == [8, 8, 16, 16]
    for found, y in zip(block_values(file["mean"]), outputs, strict=True):
        close(found, y.mean((1, 2)))
    draw_all(plan)
    with pytest.raises(InputError, match="`attention` does not apply"):
        run_stages(run | {"metrics": ["attention"]})


def test_nan_activations_name_checkpoint_and_layer(here):
    model = tiny_vit()
    model.blocks[1].mlp.fc2.bias.data[0] = torch.nan
    torch.save(model.state_dict(), "step_7.pt")
    with pytest.raises(InputError, match=r"step_7\.pt, layer block_02.*NaN"):
        run_stages(
            {"model": TINY | {"checkpoints": "*.pt"}, "data": {"images": image_folder("photos", 3)}}
        )


def test_the_constant_class_token_is_undefined(here):
    torch.save(tiny_vit().state_dict(), "model.pt")
    plan = run_stages(
        {
            "model": TINY | {"checkpoints": "*.pt"},
            "data": {"images": image_folder("photos")},
            "metrics": ["twonn"],
        }
    )
    table = ls.load(plan.folder)["twonn"]
    assert np.isnan(values(table, "twonn", layer="pos_embed", pooling="cls"))
    assert list(table["note"][table["value"].isna()]) == ["the layer is the same for every sample"]

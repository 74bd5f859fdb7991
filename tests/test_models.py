"""Stored activations against plain hooks, on real models and on small random ones."""

import numpy as np
import pytest
import timm
import torch
import transformers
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
from torch import nn

import layerscope as ls
from layerscope.errors import InputError


def hooked(model, modules, *args, **named):
    """What plain forward hooks see."""
    seen = []
    handles = [
        m.register_forward_hook(
            lambda _, __, y: seen.append((y[0] if isinstance(y, tuple) else y).clone())
        )
        for m in modules
    ]
    with torch.no_grad():
        model(*args, **named)
    for handle in handles:
        handle.remove()
    return seen


def close(found, expected):
    np.testing.assert_allclose(
        found, expected, atol=1e-4 * float(np.abs(np.asarray(expected)).max())
    )


def block_values(layers):
    return [x for name, x in layers.items() if name.startswith("block_")]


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
    outputs = [hooked(model, model.get_submodule(blocks), **inputs) for inputs in singles]
    one, position = ("cls", 0) if name == DISTILBERT else ("last", -1)
    for i, (mean, single) in enumerate(
        zip(block_values(file["mean"]), block_values(file[one]), strict=True)
    ):
        close(mean, [y[i][0, 1:].mean(0) for y in outputs])
        close(single, [y[i][0, position] for y in outputs])
    if name != DISTILBERT:
        with torch.no_grad():
            states = model(**singles[0], output_hidden_states=True).hidden_states
        close(file["last"]["embed"][0], states[0][0, -1])
        close(file["last"]["final_norm"][0], states[-1][0, -1])
    if name == PYTHIA:
        close(
            file["tokens"]["block_03"]["feature_covariance"],
            torch.cat([y[2][0, 1:] for y in outputs]).T.double().cov(),
        )
    draw_all(plan)


IMAGES = torch.randn(6, 3, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "args, prefix",
    [
        ({"name": "deit_tiny_distilled_patch16_224"}, 2),
        ({"reg_tokens": 4}, 5),
        ({"class_token": False, "global_pool": "avg"}, 0),
        ({"dynamic_img_size": True}, 1),
    ],
)
def test_prefix_tokens_are_never_in_the_mean(args, prefix):
    model = tiny_vit(**args)
    patches, *outputs = hooked(model, [model.patch_embed, *model.blocks], IMAGES)
    mean, default = (ls.capture(model, IMAGES.split(4), pooling) for pooling in ("mean", None))
    close(mean["patch_embed"], patches.reshape(6, 16, -1).mean(1))
    for found, first, y in zip(block_values(mean), block_values(default), outputs, strict=True):
        close(found, y[:, prefix:].mean(1))
        close(first, y[:, 0] if prefix else found)
    if not prefix:
        with pytest.raises(InputError, match="no class token"):
            ls.capture(model, [IMAGES], "cls")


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


def test_hugging_face_register_tokens():
    config = transformers.Dinov2WithRegistersConfig(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=4
    )
    model = transformers.Dinov2WithRegistersModel(config).eval()
    close(
        ls.capture(model, [{"pixel_values": IMAGES}], "mean")["block_02"],
        hooked(model, model.encoder.layer, IMAGES)[1][:, 5:].mean(1),
    )


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x), None


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Pair(), Pair()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)[0].relu_()
        return x


def test_tuples_and_later_changes_in_place():
    model, x = InPlace(), torch.randn(20, 4)
    found = ls.capture(model, iter(x.split(3)))["block_01"]
    assert found.min() < 0
    close(found, model.blocks[0].linear(x).detach())


def test_layers_pick_blocks_and_submodules():
    model = tiny_vit()
    found = ls.capture(model, [(IMAGES, torch.zeros(6))], layers=["3", "blocks.0.mlp.fc1"])
    assert list(found) == ["blocks.0.mlp.fc1", "block_03"]
    close(found["blocks.0.mlp.fc1"], hooked(model, [model.blocks[0].mlp.fc1], IMAGES)[0][:, 0])
    with pytest.raises(InputError, match="Did you mean 'block_02'"):
        ls.capture(model, [IMAGES], layers=["blok_02"])


def test_left_padding_in_a_users_batches():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    ids = torch.tensor([[0, 0, 5, 6, 7], [1, 2, 3, 4, 9]])
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("logits were computed"))
    for pooling in ("mean", "last"):
        padded = ls.capture(
            model, [{"input_ids": ids, "attention_mask": (ids > 0).long()}], pooling
        )
        close(padded["block_02"], ls.capture(model, [ids[:1, 2:], ids[1:]], pooling)["block_02"])


def test_recorder_leaves_training_as_it_was(here):
    def train(record):
        model = tiny_vit(drop_rate=0.3).train()
        model.blocks[0].eval()
        data = torch.utils.data.TensorDataset(torch.randn(30, 3, 16, 16), torch.arange(30) % 3)
        loader = torch.utils.data.DataLoader(data, 8, shuffle=True)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        recorder = ls.Recorder(model, loader, "acts") if record else None
        for epoch in range(3):
            for images, labels in loader:
                nn.functional.cross_entropy(model(images), labels).backward()
                if record:
                    recorder.record(epoch=epoch)
                optimiser.step()
                optimiser.zero_grad()
        assert [block.training for block in model.blocks] == [False, True, True]
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
    plan = run_stages({"activations": "acts/*.h5", "metrics": ["cka", "token_covariance", "probe"]})
    assert list(draw_all(plan)["cka"]["checkpoint"].unique()) == [0, 1, 2]
    assert sorted(stored(plan, "epoch_002")["label"]) == sorted("012" * 10)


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


def test_every_block_of_an_efficientnet_is_found():
    model = timm.create_model("efficientnet_b0")
    assert len(block_values(ls.capture(model, [torch.randn(2, 3, 32, 32)]))) == sum(
        map(len, model.blocks)
    )


def test_clips_text_tower_is_causal_and_random_masking_is_refused():
    small = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    clip = transformers.CLIPModel(
        transformers.CLIPConfig(
            text_config=small, vision_config=small | {"image_size": 16, "patch_size": 4}
        )
    )
    close(
        ls.capture(clip, [{"pixel_values": IMAGES}])["block_02"],
        hooked(clip.vision_model, clip.vision_model.encoder.layers, IMAGES)[1][:, 0],
    )
    with pytest.raises(InputError, match="Use `mean` or `last`"):
        ls.capture(clip, [{"input_ids": torch.tensor([[1, 2, 3]])}], "cls")
    with pytest.raises(InputError, match="at random"):
        ls.capture(
            transformers.ViTMAEModel(
                transformers.ViTMAEConfig(**small, image_size=16, patch_size=4)
            ),
            [IMAGES],
        )

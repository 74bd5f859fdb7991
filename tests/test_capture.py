"""`capture` and `Recorder` against plain hooks, on small random models of many kinds."""

import numpy as np
import pytest
import timm
import torch
import transformers
from hooks import block_values, close, hooked
from support import (
    draw_all,
    run_stages,
    small_llama,
    stored,
    tiny_vit,
)
from torch import nn

import layerscope as ls
from layerscope.errors import InputError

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
    model = small_llama()
    ids = torch.tensor([[0, 0, 5, 6, 7], [1, 2, 3, 4, 9]])
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("logits were computed"))
    for pooling in ("mean", "last"):
        padded = ls.capture(
            model, [{"input_ids": ids, "attention_mask": (ids > 0).long()}], pooling
        )
        close(padded["block_02"], ls.capture(model, [ids[:1, 2:], ids[1:]], pooling)["block_02"])


def test_a_mask_in_a_tuple_is_not_taken_for_labels():
    model, ids = small_llama(), torch.tensor([[5, 6, 7, 0], [1, 2, 3, 4]])
    with pytest.raises(InputError, match="attention mask"):
        ls.capture(model, [(ids, (ids > 0).long(), torch.tensor([0, 1]))])
    close(ls.capture(model, [(ids, ids)])["block_01"], ls.capture(model, ids)["block_01"])


def test_one_batch_one_layer_and_numpys_integers(here):
    recorder = ls.Recorder(tiny_vit(), IMAGES, "acts", layers="block_02")
    assert recorder.record(step=np.int64(3)).name == "step_000003.h5"
    with pytest.raises(InputError, match="whole number"):
        recorder.record(epoch=0.5)
    assert list(ls.capture(tiny_vit(depth=12), IMAGES, layers="12")) == ["block_12"]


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


@pytest.mark.parametrize(
    "name, size, first, last",
    [
        ("tiny_vit_5m_224", (224, 224), 64, 320),  # channels last from the second stage on
        ("pvt_v2_b0", (64, 96), 32, 256),
        ("mvitv2_tiny", (224, 224), 96, 768),
        ("regnety_002", (64, 64), 32, 368),
        ("volo_d1_224", (224, 224), 192, 384),
    ],
)
def test_an_image_axis_is_never_taken_for_the_features(name, size, first, last):
    found = ls.capture(timm.create_model(name), [torch.randn(1, 3, *size)])
    assert (found["patch_embed"].shape[1], block_values(found)[-1].shape[1]) == (first, last)


def test_a_channels_last_grid_that_does_not_say_so():
    small = {"depth": 1, "embed_dim": 24, "num_heads": 2, "img_size": 256}
    model, images = timm.create_model("samvit_base_patch16", **small), torch.randn(2, 3, 256, 256)
    [output] = hooked(model, model.blocks, images)
    close(ls.capture(model, [images])["block_01"], output.mean((1, 2)))


def test_a_grid_has_no_prefix_tokens():
    model, images = timm.create_model("mobilevit_xxs").eval(), torch.randn(2, 3, 64, 64)
    [output] = hooked(model, [model.stages[0][0]], images)
    close(ls.capture(model, [images])["block_01"], output.mean((2, 3)))


@pytest.mark.parametrize(
    "name, path, prefix",
    [
        ("pit_ti_224", "transformers.2.blocks.3", 1),
        ("coat_lite_tiny", "serial_blocks4.1", 1),
        ("convit_tiny", "blocks.11", 1),
        ("cait_xxs24_224", "blocks.23", 0),
    ],
)
def test_a_class_token_is_followed_wherever_it_joins(name, path, prefix):
    model, images = timm.create_model(name).eval(), torch.randn(1, 3, 224, 224)
    [output] = hooked(model, [model.get_submodule(path)], images)
    close(block_values(ls.capture(model, [images], "mean"))[-1], output[:, prefix:].mean(1))


def test_dinov3():
    config = transformers.DINOv3ViTConfig(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        patch_size=4,
        num_register_tokens=2,
    )
    model = transformers.DINOv3ViTModel(config).eval()
    found = ls.capture(model, [{"pixel_values": IMAGES}], "mean")
    close(found["final_norm"], model(IMAGES).last_hidden_state[:, 3:].mean(1).detach())


def test_a_model_that_was_compiled_in_place():
    model = tiny_vit(depth=1)
    expected = ls.capture(model, [IMAGES])["block_01"]
    model.compile(backend="eager")
    with torch.no_grad():
        model(IMAGES)
    close(ls.capture(model, [IMAGES])["block_01"], expected)


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_left_padding_does_not_shift_absolute_positions(pooling):
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)
    model, ids = (
        transformers.GPT2Model(config).eval(),
        torch.tensor([[0, 0, 5, 6, 7], [1, 2, 3, 4, 9]]),
    )
    padded = ls.capture(model, [{"input_ids": ids, "attention_mask": (ids > 0).long()}], pooling)
    alone = hooked(model, model.h, ids[:1, 2:])[1][0]
    close(padded["block_02"][0], alone[-1] if pooling == "last" else alone[1:].mean(0))

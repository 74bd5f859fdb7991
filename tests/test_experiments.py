"""What is learnt by running a model, against plain hooks on one unpadded sample at a time."""

import copy

import numpy as np
import pytest
import torch
import transformers
from hooks import block_values, close, hooked
from own_models import GPT, Block, Encoder, Listener, Looped, padded, seeded, texts
from support import read_h5, small_llama, tiny_vit, values
from torch import nn

import layerscope as ls
from layerscope.errors import InputError

TEXTS = texts(9, 4, 14, 4, 6)
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50}
SMALL |= {"num_attention_heads": 2}


def built(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    return transformers.AutoModel.from_config(config).eval()


def means(model, module, samples, skip=0, call=0):
    return torch.stack([hooked(model, [module], x)[call][0, skip:].mean(0) for x in samples])


def states(model, samples, skip=1):
    """Each reported hidden state, as the mean over each sample's tokens."""
    with torch.no_grad():
        reported = [model(x, output_hidden_states=True).hidden_states for x in samples]
    return [
        torch.stack([x[0, skip:].mean(0) for x in each]) for each in zip(*reported, strict=True)
    ]


@pytest.mark.parametrize("left", [False, True])
def test_an_own_gpt_reads_text_in_any_form(left):
    model = seeded(GPT)
    expected = means(model, model.blocks[2], TEXTS, skip=1)
    for batches in (TEXTS, [{"idx": x} for x in TEXTS], [padded(TEXTS, left)]):
        found = ls.capture(model, batches)
        assert list(found) == ["embed", "block_01", "block_02", "block_03", "final_norm"]
        close(found["block_03"], expected)
    last = [hooked(model, [model.norm], x)[0][0, -1] for x in TEXTS]
    close(ls.capture(model, [padded(TEXTS, left)], "last")["final_norm"], torch.stack(last))


def test_a_model_that_cannot_ignore_padding_gets_none():
    model = seeded(GPT, causal=False)
    close(ls.capture(model, [padded(TEXTS)])["block_03"], means(model, model.blocks[2], TEXTS))


@pytest.mark.parametrize("causal", [True, False])
def test_weights_that_start_at_zero_do_not_hide_causality(causal):
    model = seeded(GPT, causal=causal)
    for block in model.blocks:
        nn.init.zeros_(block.attention.out.weight)
    before = copy.deepcopy(model.state_dict())
    close(ls.capture(model, TEXTS)["block_03"], means(model, model.blocks[2], TEXTS, int(causal)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_samples_that_change_one_another_run_alone():
    norm = nn.BatchNorm1d(3, track_running_stats=False)
    model = seeded(nn.Sequential, nn.Conv1d(2, 3, 1), norm, nn.ReLU())
    x = torch.randn(6, 2, 20) * torch.arange(1, 7)[:, None, None]
    close(ls.capture(model, x)["2"], torch.cat([model(each[None]).mean(2) for each in x]).detach())


def test_a_model_that_takes_one_sample_at_a_time():
    class Single(GPT):
        def forward(self, idx):
            return super().forward(idx.view(1, idx.shape[1]))

    model = seeded(Single)
    close(ls.capture(model, [padded(TEXTS)])["block_02"], means(model, model.blocks[1], TEXTS, 1))


def test_a_random_model_is_refused_by_name():
    class Noisy(Block):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x), 0.1)

    model = seeded(GPT)
    model.blocks[1] = Noisy()
    with pytest.raises(InputError, match="GPT gives other values at block_02 each time"):
        ls.capture(model, TEXTS)
    assert list(ls.capture(model, TEXTS, layers=1)) == ["block_01"]


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("pool", ["first", "mean"])
def test_pytorchs_encoder_with_its_mask(batch_first, pool):
    model, batch = seeded(Encoder, batch_first, pool), padded(TEXTS)
    given = {"src": batch["input_ids"], "src_key_padding_mask": batch["attention_mask"] == 0}
    outputs = [hooked(model, model.encoder.layers, x)[1].reshape(-1, 16) for x in TEXTS]
    found = ls.capture(model, [given])
    assert found.pooling == {"first": "cls", "mean": "mean"}[pool]
    close(found["block_02"], torch.stack([y[0] if pool == "first" else y.mean(0) for y in outputs]))
    assert torch.backends.mha.get_fastpath_enabled()
    entropy = values(ls.measure(model, "attention", batches=[given]), "entropy")
    assert len(entropy) == 2 and ((entropy > 0) & (entropy < 1)).all()


@pytest.mark.parametrize("length", [17, 25, 400])  # the first two make time equal to a width
def test_time_is_not_taken_for_the_features(length):
    model, waves = seeded(Listener), torch.randn(4, length)
    found = ls.capture(model, waves)
    for x, y in zip(block_values(found), hooked(model, model.stages, waves), strict=True):
        close(x, y.mean(2))


def test_each_pass_of_a_shared_module_is_a_layer():
    model = seeded(Looped)
    found = ls.capture(model, [padded(TEXTS)], layers=["block_*", "norm"])
    assert list(found)[:4] == ["norm@1", "block_01", "norm@2", "block_02"] and len(found) == 8
    for call in range(4):
        close(found[f"block_0{call + 1}"], means(model, model.block, TEXTS, 1, call))
        close(found[f"norm@{call + 1}"], means(model, model.norm, TEXTS, 1, call))
    assert list(ls.capture(model, TEXTS, layers="norm@3")) == ["norm@3"]

    def loss(passes):
        x, ids = model.tokens(TEXTS[0]), TEXTS[0][0]
        for i in range(4):
            x = model.block(model.norm(x)) if i in passes else model.norm(x)
        return nn.functional.cross_entropy(model.head(x)[0, :-1], ids[1:]).item()

    table = ls.measure(model, "redundancy", batches=TEXTS[:1])
    expected = [loss({0, 1, 2, 3} - {i}) - loss(range(4)) for i in range(4)]
    assert values(table, "loss_change") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "kind, settings, skip",
    [
        ("albert", SMALL | {"embedding_size": 8, "num_hidden_layers": 3}, 1),
        ("xlnet", {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 8, "vocab_size": 50}, 0),
        ("xlm", {"emb_dim": 16, "n_layers": 4, "n_heads": 2, "vocab_size": 50}, 0),
        ("flaubert", {"emb_dim": 16, "n_layers": 4, "n_heads": 2, "vocab_size": 50}, 0),
        ("squeezebert", SMALL | {"embedding_size": 16}, 1),
        ("longformer", SMALL | {"attention_window": 16}, 1),
        ("longformer", SMALL | {"attention_window": 4}, 1),
    ],
)
def test_the_models_own_hidden_states(kind, settings, skip):
    model = built(kind, **settings)
    found = ls.capture(model, [padded(TEXTS)], "mean")
    for x, y in zip(found.values(), states(model, TEXTS, skip), strict=True):
        close(x, y)


def test_a_decoder_that_is_run_in_both_directions():
    settings = SMALL | {
        "num_key_value_heads": 1,
        "head_dim": 8,
        "use_bidirectional_attention": True,
    }
    model = built("gemma3_text", **settings)
    close(ls.capture(model, [padded(TEXTS)])["block_01"], states(model, TEXTS, 0)[1])
    table = ls.measure(model, "attention", batches=TEXTS)
    assert (values(table, "entropy") <= 1).all()


@pytest.mark.parametrize("kind", ["mistral3", "qwen3_vl"])
def test_the_text_side_of_a_multimodal_model_is_causal(here, kind):
    text = SMALL | {"num_key_value_heads": 1, "head_dim": 128}
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "depth": 1}
    model = built(kind, text_config=text, vision_config=vision | {"num_attention_heads": 2})
    ls.Recorder(model, [padded(TEXTS)], "acts").record(step=0)
    file = read_h5("acts/step_000000.h5")
    assert "last" in file and "cls" not in file
    close(file["mean"]["block_01"], states(model, TEXTS)[1])


def test_siglips_text_tower_has_no_class_token():
    model = built("siglip", text_config=SMALL, vision_config=SMALL | {"image_size": 16})
    alike = [x.index_fill(1, torch.tensor([0]), 7) for x in TEXTS]  # all begin with "a"
    found = ls.capture(model, [padded(alike)])
    assert found.pooling == "mean"
    close(found["block_01"], states(model.text_model, alike, 0)[1])


def test_both_halves_of_an_encoder_decoder():
    model = built("t5", d_model=16, d_kv=8, d_ff=8, num_layers=2, num_heads=2, vocab_size=50)
    targets = texts(3, 8, 5, 5, 2)
    decoder = padded(targets)
    labels = decoder["input_ids"].where(decoder["attention_mask"].bool(), -100)
    with torch.no_grad():
        outputs = [model(x, decoder_input_ids=y) for x, y in zip(TEXTS, targets, strict=True)]
    for mask in ({"decoder_attention_mask": decoder["attention_mask"]}, {"labels": labels}):
        batch = padded(TEXTS) | {"decoder_input_ids": decoder["input_ids"]} | mask
        found = ls.capture(model, [batch])
        assert list(found)[3:6] == ["final_norm", "decoder_embed", "decoder_block_01"]
        close(found["final_norm"], [y.encoder_last_hidden_state[0].mean(0) for y in outputs])
        close(found["decoder_final_norm"], [y.last_hidden_state[0, 1:].mean(0) for y in outputs])
    assert len(values(ls.measure(model, "attention", batches=[batch]), "entropy")) == 4
    with pytest.warns(UserWarning, match="only the encoder is measured"):
        assert list(ls.capture(model, [padded(TEXTS)]))[-1] == "final_norm"


def test_chance_attention_follows_each_layers_window():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    model = built("gemma2", **SMALL, **layers, num_key_value_heads=1, head_dim=8)
    table = ls.measure(model, "attention", batches=texts(12))
    chance = table[table["statistic"] == "distance"]["chance"]
    expected = [np.mean([(min(i + 1, window) - 1) / 2 for i in range(1, 12)]) for window in (3, 12)]
    assert list(chance) == pytest.approx(expected)
    assert values(table, "entropy") == pytest.approx([1, 1], abs=0.01)  # untrained, so nearly even


def test_tokens_that_the_model_appends_are_not_in_the_mean():
    model = built("yolos", **SMALL, image_size=[32, 48], num_detection_tokens=5)
    images = torch.randn(3, 3, 32, 48)
    output = hooked(model, model.encoder.layer, images)[1]
    close(ls.capture(model, images, "mean")["block_02"], output[:, 1:-5].mean(1))


def test_the_class_token_of_an_own_vit_needs_no_particular_name():
    class ViT(nn.Module):
        def __init__(self):
            super().__init__()
            self.cut, self.summary = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(1, 2, 16))
            self.stack = nn.Sequential(Block(False), Block(False))

        def forward(self, images):
            patches = self.cut(images).flatten(2).mT
            return self.stack(torch.cat([self.summary.expand(len(images), -1, -1), patches], 1))

    model, images = seeded(ViT), torch.zeros(3, 3, 8, 12)
    images[:, :, 4:] = torch.randn(3, 3, 4, 12)  # a black border is not a row of class tokens
    output = model(images).detach()
    close(ls.capture(model, images)["block_02"], output[:, 0])
    close(ls.capture(model, images, "mean")["block_02"], output[:, 2:].mean(1))


def test_padding_without_a_mask_gets_a_notice():
    waves = torch.randn(2, 4000)
    waves[1, 1500:] = 0
    with pytest.warns(UserWarning, match="no mask"):
        ls.capture(seeded(Listener), waves)


def test_globs_pick_layers():
    model = small_llama()
    found = ls.capture(model, TEXTS, layers="*.mlp")
    assert list(found) == ["layers.0.mlp", "layers.1.mlp"]
    close(found["layers.1.mlp"], means(model, model.model.layers[1].mlp, TEXTS, 1))
    with pytest.raises(InputError, match=r"unknown layer '\*\.mpl'"):
        ls.capture(model, TEXTS, layers="*.mpl")


def test_a_position_or_a_function_pools():
    model, batch = small_llama(), [padded(TEXTS, left=True)]
    outputs = [hooked(model, model.model.layers, x)[1][0] for x in TEXTS]

    def masked_sum(tokens, mask):
        return (tokens * mask[..., None]).sum(1)

    for pooling, expected in (
        (2, [y[2] for y in outputs]),
        (-2, [y[-2] for y in outputs]),
        (lambda tokens: tokens.amax(1), [y.amax(0) for y in outputs]),
        (masked_sum, [y.sum(0) for y in outputs]),
    ):
        close(ls.capture(model, batch, pooling)["block_02"], torch.stack(expected))
    with pytest.raises(InputError, match="no position 4 in embed: a sample has 4"):
        ls.capture(model, batch, 4)
    with pytest.raises(InputError, match="returns a tensor of samples x features"):
        ls.capture(model, batch, lambda tokens: tokens.mean(0))


@pytest.mark.parametrize("last_only", [False, True])
def test_the_loss_of_an_own_gpt(last_only):
    model, plain = seeded(GPT, last_only=last_only), seeded(GPT)
    losses = [nn.functional.cross_entropy(plain(x)[0][0, :-1], x[0, 1:]).item() for x in TEXTS]
    table = ls.measure(model, "redundancy", batches=[padded(TEXTS)])
    assert values(table, "loss") == pytest.approx([np.mean(losses)], rel=1e-5)


def test_a_small_trial_input_does_not_change_the_model():
    model = built(
        "swin", embed_dim=8, depths=[2, 2], num_heads=[1, 1], image_size=64, window_size=4
    )
    images = torch.randn(2, 3, 64, 64)
    expected = model(images).last_hidden_state.detach()
    close(ls.capture(model, images)["final_norm"], expected.mean(1))
    torch.testing.assert_close(model(images).last_hidden_state, expected)


def test_a_short_trial_text_does_not_switch_off_sparse_attention():
    model = built("big_bird", **SMALL, block_size=2, num_random_blocks=1)
    ls.capture(model, texts(32))
    assert model.attention_type == "block_sparse"


def test_inspection_never_copies_the_weights(monkeypatch):
    model = tiny_vit()
    addresses = [each.data_ptr() for each in model.parameters()]
    for copier in ("__deepcopy__", "clone"):
        monkeypatch.setattr(nn.Parameter, copier, lambda *_: pytest.fail("a weight was copied"))
    ls.capture(model, torch.randn(2, 3, 16, 16))
    assert [each.data_ptr() for each in model.parameters()] == addresses

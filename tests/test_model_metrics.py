"""Token dynamics, attention, redundancy and optimisation, against direct computation."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy.spatial.distance import cdist, pdist
from support import (
    GPT2,
    SMALL,
    TINY,
    VIT_TINY,
    draw_all,
    image_folder,
    run_stages,
    small_llama,
    text_table,
    tiny_vit,
    values,
)
from test_models import hooked
from test_more_metrics import published_mle as mle
from torch import nn
from torch.nn import functional as F

import layerscope as ls
from layerscope.data.samples import Samples
from layerscope.errors import InputError
from layerscope.metrics.model import attention, optimization, redundancy, token_dynamics
from layerscope.models.loading import Loaded
from layerscope.models.measured_model import MeasuredModel
from layerscope.models.objective import own_logits
from layerscope.models.reading import Reading
from layerscope.models.watching_attention import watching_attention
from layerscope.settings.sections import Model
from layerscope.storage.series import Checkpoint

PIXELS = np.random.default_rng(0).integers(256, size=(8, 3, 16, 16), dtype=np.uint8)
IMAGES, TARGETS = torch.tensor(PIXELS) / 127.5 - 1, torch.arange(8) % 3
SAMPLES = Samples(
    list("abcdefgh"),
    ["xyz"[i] for i in TARGETS],
    PIXELS,
    facts={"mean": [0.5] * 3, "std": [0.5] * 3},
)


def measured(model, before=None, **args):
    for name, each in (("now.pt", model), ("before.pt", before or model)):
        torch.save(each.state_dict(), name)
    spec = Model(timm=TINY["timm"], args=SMALL | args, classes=list("xyz"))
    return MeasuredModel.of_checkpoint(
        spec,
        Checkpoint(1, "step", "now.pt"),
        SAMPLES,
        [torch.device("cpu")],
        3,
        Checkpoint(0, "step", "before.pt"),
    )


def lively(seed=0, **args):
    """Weights large enough that attention is far from uniform."""
    model = tiny_vit(seed, **args)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def test_token_dynamics(here):
    model, before = lively(), lively(1)
    table = pd.DataFrame(token_dynamics.measure(measured(model, before), 8))
    below, x = (y[:, 1:].double().numpy() for y in hooked(model, model.blocks[:2], IMAGES))
    then = hooked(before, before.blocks[1:2], IMAGES)[0][:, 1:].numpy()
    grid = pdist(np.mgrid[:4, :4].reshape(2, -1).T).round()

    def near(tokens):
        return [set(row) for row in cdist(tokens, tokens).argsort(1)[:, 1:6]]

    expected = {
        "token_cosine": [1 - pdist(a, "cosine").mean() for a in x],
        "layer_drift": [
            cdist(a, b, "cosine").diagonal().mean() for a, b in zip(x, below, strict=True)
        ],
        "checkpoint_drift": [
            cdist(a, b, "cosine").diagonal().mean() for a, b in zip(x, then, strict=True)
        ],
        "neighbourhood": [
            len(p & q) / 5
            for a, b in zip(x, below, strict=True)
            for p, q in zip(near(a), near(b), strict=True)
        ],
        "local_dimension": [mle(a, 5) for a in x],
    }
    for name, each in expected.items():
        assert values(table, name, layer="block_02") == pytest.approx(np.mean(each), rel=1e-4), name
    at_two = np.mean([1 - pdist(a, "correlation")[grid == 2] for a in x])
    assert values(table, "coupling_at_distance", layer="block_02", distance=2) == pytest.approx(
        at_two, rel=1e-4
    )


def test_a_planted_outlier_token_and_an_unmoved_trajectory(here):
    model = lively()
    model.pos_embed.data[0, 5] *= 1000
    for part in (model.blocks[1].attn.proj, model.blocks[1].mlp.fc2):
        part.weight.data[:], part.bias.data[:] = 0, 0
    table = pd.DataFrame(token_dynamics.measure(measured(model), 8))
    assert values(table, "outsized_share", layer="pos_embed") == pytest.approx(1 / 17)
    paths = [values(table, "trajectory", layer=f"block_0{i}") for i in (1, 2, 3)]
    assert paths[0] == pytest.approx(paths[1]) and paths[1] != pytest.approx(paths[2])


def test_uniform_and_one_hot_attention():
    places = torch.arange(4.0)[:, None]
    maps = torch.stack([torch.full((4, 4), 0.25), torch.eye(4), torch.eye(4)[[2, 2, 2, 2]]])[None]
    found = attention.per_head(maps, torch.ones(4, 4), torch.cdist(places, places))
    expected = {
        "entropy": [1, 0, 0],
        "sparsity": [0, 0.75, 0.75],
        "distance": [1.25, 0, 1],
        "first_token": [0.25, 0.25, 0],
        "sink": [0.25, 0.25, 1],
    }
    for name, each in expected.items():
        assert found[name][0].tolist() == pytest.approx(each, abs=1e-6), name
    assert attention.likeness(maps[:, 1:]).item() == pytest.approx(0.25)
    causal = torch.ones(4, 4).tril()
    assert attention.per_head(
        (causal / causal.sum(1, keepdim=True))[None, None], causal, torch.zeros(4, 4)
    )["entropy"].item() == pytest.approx(1)


def test_fused_attention_gives_the_open_weights_and_their_rollout(here):
    model = lively()
    table = pd.DataFrame(attention.measure(measured(model), 8, 4))
    for block in model.blocks:
        block.attn.fused_attn = False
    maps = hooked(model, [block.attn.attn_drop for block in model.blocks], IMAGES)
    flow = torch.eye(17)
    entropy = torch.special.entr(maps[2]).sum(3).mean((0, 2)) / np.log(17)
    assert values(table, "head_entropy", layer="block_03") == pytest.approx(
        entropy.numpy(), rel=1e-4
    )
    for weights in maps:
        flow = (0.5 * weights[3].mean(0) + 0.5 * torch.eye(17)) @ flow
    assert values(table, "rollout", example=3) == pytest.approx(flow[0, 1:].numpy(), rel=1e-4)


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_grouped_causal_attention_is_real_and_does_not_outlive_its_batch(kernel):
    model = small_llama(initializer_range=0.5, attn_implementation="eager").model
    samples = Samples(["a"], None, tokens=[[3, 1, 4, 1, 5]])
    expected = model(torch.tensor(samples.tokens), output_attentions=True).attentions
    model.set_attn_implementation(kernel)
    reading, seen, alive = Reading.of(model, samples), [], []
    batch = next(reading.batches(samples))

    def keep(_, attention):
        seen.append(attention.weights.clone())
        alive.append(weakref.ref(attention.weights))

    with watching_attention(reading.network, batch, keep), torch.no_grad():
        reading.network.call(batch)
    torch.testing.assert_close(seen, list(expected))
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_skipping_equals_removing_and_an_identity_block_is_free(here):
    model = lively()
    for part in (model.blocks[1].attn.proj, model.blocks[1].mlp.fc2):
        part.weight.data[:], part.bias.data[:] = 0, 0
    table = pd.DataFrame(redundancy.measure(measured(model), 8))
    assert values(table, "loss_change", layer="block_02") == [0]
    assert values(table, "input_similarity", layer="block_02") == pytest.approx(1)
    whole = F.cross_entropy(model(IMAGES), TARGETS).item()
    model.blocks[2] = torch.nn.Identity()
    assert values(table, "loss_change", layer="block_03") == pytest.approx(
        F.cross_entropy(model(IMAGES), TARGETS).item() - whole, abs=1e-5
    )


def test_a_head_of_unknown_classes_is_never_used(here):
    known = measured(lively())
    unknown = replace(known, load=lambda: Loaded(known.loaded.module, has_head=True))
    with pytest.raises(InputError, match="Lower `samples`"):
        list(redundancy.measure(unknown, 8))
    assert (
        "fitted on 8 other"
        in next(redundancy.measure(replace(unknown, spare=lambda: SAMPLES), 8))["note"]
    )


def test_optimisation_against_the_dense_hessian(here):
    args = {"embed_dim": 4, "depth": 1, "mlp_ratio": 1}
    model, before = lively(**args), lively(1, **args)
    model.head.bias.data[0] += 3  # an error that all batches share, so their gradients agree
    table = pd.DataFrame(optimization.measure(measured(model, before, **args), 8, 2, 2, 40, 3, 3))
    model.blocks[0].attn.fused_attn = False
    named = dict(model.named_parameters())
    point = torch.cat([p.detach().flatten() for p in named.values()])

    def loss(flat, part=slice(None)):
        pieces = flat.split([p.numel() for p in named.values()])
        state = {
            name: piece.view_as(named[name]) for name, piece in zip(named, pieces, strict=True)
        }
        return F.cross_entropy(
            torch.func.functional_call(model, state, IMAGES[part]), TARGETS[part]
        )

    hessian = torch.func.jacrev(torch.func.grad(loss))(point)
    assert values(table, "hessian_eigenvalue") == pytest.approx(
        torch.linalg.eigvalsh(hessian).flip(0)[:2].numpy(), rel=2e-3
    )
    [trace] = table.query("statistic == 'hessian_trace'").itertuples()
    assert trace.low < hessian.trace() < trace.high
    density = table.query("statistic == 'hessian_density'")
    assert (density["weight"] * density["value"] ** 2).sum() * len(point) == pytest.approx(
        hessian.square().sum().item(), rel=0.3
    )
    a, b = (torch.func.grad(loss)(point, part) for part in (slice(4), slice(4, 8)))
    assert values(table, "gradient_norm")[-1] == pytest.approx((a + b).norm().item() / 2, rel=1e-4)
    assert values(table, "gradient_alignment") == pytest.approx(
        F.cosine_similarity(a, b, 0).item(), abs=1e-4
    )
    assert a @ b > 0
    assert values(table, "noise_scale") == pytest.approx(
        (4 * (a - b).square().sum() / 2 / (a @ b)).item(), rel=1e-3
    )
    ends = [F.cross_entropy(each(IMAGES), TARGETS).item() for each in (before, model)]
    assert values(table, "path_loss")[[0, -1]] == pytest.approx(ends, rel=1e-5)
    assert values(table, "slice_loss", x=0, y=0) == pytest.approx(ends[1], rel=1e-5)


def normalised_network():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh()) for _ in range(2))
    return nn.Sequential(nn.Sequential(*blocks), nn.Linear(3, 2)).eval()


@pytest.mark.parametrize("count", [5, 7, 10])
def test_optimisation_counts_every_sample_and_each_checkpoints_own_statistics(count):
    before, model = normalised_network(), normalised_network()
    x, y = torch.randn(count, 3), torch.arange(count) % 2
    model.train()(3 * x + 2)
    model.steps = nn.Parameter(torch.tensor(3), requires_grad=False)
    with torch.inference_mode():
        table = ls.measure(
            {0: before, 1: model}, "optimization", batches=[(x, y)], classes=[0, 1], eigenvalues=1
        )
    ends = [F.cross_entropy(each.eval()(x), y).item() for each in (before, model)]
    assert values(table, "path_loss")[[0, -1]] == pytest.approx(ends, rel=1e-5)
    named = {name: p.detach() for name, p in model.named_parameters() if name != "steps"}

    def loss(flat):
        pieces = zip(named.items(), flat.split([p.numel() for p in named.values()]), strict=True)
        state = {name: piece.view_as(p) for (name, p), piece in pieces}
        return F.cross_entropy(torch.func.functional_call(model, state, x), y)

    point, gradient = torch.cat([p.flatten() for p in named.values()]), torch.func.grad(loss)
    largest = torch.linalg.eigvalsh(torch.func.jacrev(gradient)(point))[-1].item()
    assert values(table, "hessian_eigenvalue") == pytest.approx(largest, rel=2e-3)
    assert values(table, "gradient_norm")[-1] == pytest.approx(gradient(point).norm().item(), 1e-4)


@pytest.mark.parametrize("metric", ["redundancy", "pruning", "optimization"])
def test_a_text_of_one_token_has_no_loss_and_a_nan_loss_is_named(metric):
    model, ids = small_llama(), torch.randint(3, 50, (4, 6))
    settings = {"steps": 2, "grid": 3, "eigenvalues": 1} if metric == "optimization" else {}

    def measure(*batches):
        return ls.measure(model, metric, batches=[{"input_ids": x} for x in batches], **settings)

    assert measure(ids[:1, :1], ids)["value"].to_numpy() == pytest.approx(
        measure(ids)["value"].to_numpy(), rel=1e-3, abs=1e-6, nan_ok=True
    )
    model.lm_head.weight.data[1] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        measure(ids)


ALL_FIVE = {
    "metrics": ["semantic", "token_dynamics", "attention", "redundancy", "optimization"],
    "token_moments": False,
    "token_dynamics": {"samples": 3},
    "attention": {"samples": 3},
    "redundancy": {"samples": 4},
    "optimization": {"samples": 4, "batches": 2, "eigenvalues": 1, "steps": 2, "grid": 3},
}


@pytest.mark.hub
def test_all_five_on_a_pretrained_vit_with_other_classes(here):
    model = {"timm": VIT_TINY, "args": {"img_size": 64}}
    plan = run_stages(
        {"model": model, "data": {"images": image_folder("photos")}, "samples": 36, **ALL_FIVE}
    )
    assert "linear head fitted on 24 other samples" in set(
        draw_all(plan)["optimization"]["note"].str.removeprefix("loss of a ")
    )


@pytest.mark.hub
def test_gpt2(here):
    plan = run_stages(
        {
            "model": {"hf": GPT2},
            "data": {"texts": text_table("texts.csv")},
            **ALL_FIVE,
            "metrics": ALL_FIVE["metrics"][:4],
        }
    )
    results, model = draw_all(plan), transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    from layerscope.data.sample_files import load_samples

    texts = [
        torch.tensor([ids]) for ids in load_samples(plan.folder / "cache/probe.json").tokens[:4]
    ]
    assert values(results["redundancy"], "loss") == pytest.approx(
        np.mean([model(ids, labels=ids).loss.item() for ids in texts]), rel=1e-4
    )
    assert values(ls.load(plan.folder)["attention"], "first_token", layer="block_08") > 0.5


def test_a_decoders_classifier_reads_the_last_real_token():
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, pad_token_id=8)
    model = transformers.GPT2ForSequenceClassification(config).eval()
    samples = Samples(["a", "b"], None, tokens=[[3, 1, 4, 0], [5, 1]])
    expected = torch.cat([model(torch.tensor([ids])).logits for ids in samples.tokens])
    reading = Reading.of(model, samples, batch_size=2)
    torch.testing.assert_close(
        own_logits(reading.network, next(reading.batches(samples))), expected
    )


@pytest.mark.parametrize(
    "layers, blocks", [(["*.mlp"], range(1, 7)), ([2, "blocks.4.attn", "pos_embed"], [2, 5])]
)
def test_metrics_that_run_the_model_follow_layers(photos, layers, blocks):
    torch.save(tiny_vit(depth=6).state_dict(), "model.pt")
    model = {"timm": TINY["timm"], "args": SMALL | {"depth": 6}, "checkpoints": "model.pt"}
    metrics = ["cka", "attention", "redundancy", "token_dynamics"]
    run = {"model": model, "data": {"images": "photos"}, "samples": 30, "layers": layers}
    results = draw_all(run_stages(run | {"metrics": metrics}))
    for name, statistic in (("attention", "entropy"), ("redundancy", "loss_change")):
        measured = results[name][results[name]["statistic"] == statistic]["layer"]
        assert list(measured) == [f"block_{b:02d}" for b in blocks]
    assert set(results["token_dynamics"]["layer"]) == set(results["cka"]["layer_a"])
    assert "attention_changes_at_dip" not in set(results["findings"]["claim"])


@pytest.mark.parametrize(
    "kind, sizes, shape, grid",
    [
        ("vit", {"image_size": (16, 64), "patch_size": (4, 16)}, (3, 16, 64), (4, 4)),
        ("vit", {"image_size": 16, "patch_size": (16, 1)}, (3, 16, 16), (1, 16)),
        ("audio-spectrogram-transformer", {"max_length": 96, "num_mel_bins": 46}, (96, 46), (4, 9)),
        (
            "videomae",
            {"image_size": 16, "patch_size": 8, "num_frames": 8},
            (8, 3, 16, 16),
            (4, 2, 2),
        ),
    ],
)
def test_distances_are_those_of_the_models_own_grid(kind, sizes, shape, grid):
    import transformers

    torch.manual_seed(0)
    small = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, **small, **sizes, num_attention_heads=2)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    x, places = torch.randn(4, *shape), torch.tensor(list(np.ndindex(grid))).float()
    weights = model(x, output_attentions=True).attentions[0][..., -len(places) :, -len(places) :]
    distances = torch.cdist(places, places)
    wanted = ((weights * distances).sum(3) / weights.sum(3)).mean().item()
    assert values(ls.measure(model, "attention", batches=x), "distance") == pytest.approx(wanted)
    table = ls.measure(model, "token_dynamics", batches=x)
    assert table["distance"].max() == distances.max().round()

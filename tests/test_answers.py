"""Each answer on planted data, and on data where there is nothing to find."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import (
    TINY,
    image_folder,
    jobs,
    run_stages,
    small_llama,
    snakemake,
    tiny_vit,
    values,
    write_config,
)

import layerscope as ls
from layerscope.metrics.interface.removal import Removal


def answer(table, question):
    return ls.answer(table).set_index("question").loc[question]


def named(arrays):
    return {f"block_{i:02d}": x for i, x in enumerate(arrays, 1)}


def probed(seed, signals, count=300, width=12, shared=0.0):
    rng = np.random.default_rng(seed)
    labels, common = rng.integers(2, size=count), rng.normal(size=(count, width))
    layers = (
        shared * common + rng.normal(s * labels[:, None], size=(count, width)) for s in signals
    )
    return ls.measure(named(layers), "probe", labels=labels, permutations=5)


def test_the_best_layer_its_tie_and_its_gain():
    found = answer(probed(0, [0.1, 0.7, 0.7, 0.2], 1000), "best_layer")
    assert {found["answer"], found["ties"]} == {"block_02", "block_03"}
    assert found["low"] < 0.887 < found["high"]  # the normal distribution at 0.7 sqrt(12) / 2
    assert "Its gain over block_04 is 0.2" in found["detail"]


@pytest.mark.parametrize("signal, shared, expected", [(0, 0, "none"), (0.5, 1, "all tied")])
def test_no_layer_is_best_among_equals(signal, shared, expected):
    tables = (probed(seed, [signal * (1 + shared)] * 6, shared=shared) for seed in range(100))
    assert np.mean([answer(each, "best_layer")["answer"] == expected for each in tables]) >= 0.95


def test_the_score_of_the_best_layer_is_free_of_the_luck_that_chose_it():
    tables = [probed(seed, [0] * 12, 100) for seed in range(40)]
    assert np.mean([table["value"].max() for table in tables]) > 0.58
    scores = [answer(table, "best_layer")["value"] for table in tables]
    assert np.mean(scores) == pytest.approx(0.5, abs=0.02)


def test_labelled_data_gets_a_probe_by_default_and_other_data_no_error(photos):
    plan = run_stages(
        {
            "model": TINY | {"pretrained": False},
            "data": {"images": "photos"},
            "train": {"epochs": 1},
        }
    )
    results = ls.load(plan.folder)
    assert set(results["probe"]["checkpoint"]) == {1}
    assert list(results["answers"]["question"]) == ["best_layer", "collapse", "most_changed"]
    x = np.random.default_rng(0).normal(size=(30, 4))
    np.savez("plain.npz", x=x)
    np.savez("one_label.npz", x=x, label=["a"] * 30)
    for name in ("plain", "one_label"):
        results = ls.load(run_stages({"activations": f"{name}.npz"}, name).folder)
        assert results["answers"].empty and ("probe" in results) == (name != "plain")


def llama_with_idle_blocks(depth, idle):
    """Each other block adds much to the residual stream. The texts are the model's own."""
    model = small_llama(num_hidden_layers=depth, initializer_range=0.3)
    for number in idle:
        block = model.model.layers[number - 1]
        block.self_attn.o_proj.weight.data *= 0
        block.mlp.down_proj.weight.data *= 0
    start = torch.randint(3, 50, (40, 1))
    texts = model.generate(start, do_sample=True, min_length=12, max_length=12, pad_token_id=0)
    return model, {"input_ids": texts}


@pytest.mark.parametrize("depth", [6, 14])
def test_idle_blocks_are_pruned_first_and_tie(depth):
    model, batch = llama_with_idle_blocks(depth, [3, 4])
    table = ls.measure(model, "pruning", batches=[batch])
    found = ls.answer(table).set_index("question")
    assert list(found.index) == [f"prune_{n}" for n in range(1, depth // 2 + 1)]
    assert list(found.loc["prune_1", ["answer", "ties", "value"]]) == ["block_03", "block_04", 0]
    assert list(found.loc["prune_2", ["answer", "ties"]]) == ["block_03 to block_04", ""]
    assert "(model.layers.2, model.layers.3)" in found.loc["prune_2", "detail"]
    assert len(values(table, "loss_change", blocks=1)) == (6 if depth == 6 else 3)
    assert values(table, "angular_distance", blocks=2)[2] == pytest.approx(0, abs=1e-6)
    singles = values(ls.measure(model, "redundancy", batches=[batch]), "loss_change")
    assert set(values(table, "loss_change", blocks=1).round(6)) <= set(singles.round(6))
    assert ls.plot(table).get_ylabel() == "Rise in loss when removed"


def test_a_run_that_turns_the_hidden_state_most_but_costs_nothing_is_found():
    """The head never reads what the last block writes, so angular distance would rule it out."""
    model, batch = llama_with_idle_blocks(14, [])
    last = model.model.layers[-1]
    model.lm_head.weight.data[:, :8] = last.self_attn.o_proj.weight.data[:] = 0
    last.mlp.down_proj.weight.data[8:] = 0
    last.mlp.down_proj.weight.data[:8] *= 100
    model.model.norm = torch.nn.Identity()
    with torch.no_grad():
        batch = {
            "input_ids": model.generate(
                batch["input_ids"][:, :1], min_length=12, max_length=12, pad_token_id=0
            )
        }
    table = ls.measure(model, "pruning", batches=[batch])
    assert values(table, "angular_distance", blocks=1).argmax() == 13
    assert list(answer(table, "prune_1")[["answer", "value"]]) == ["block_14", 0]


def test_a_shortlist_that_ties_does_not_speak_for_all_runs():
    model, batch = llama_with_idle_blocks(14, [3, 6, 9])
    found = answer(ls.measure(model, "pruning", batches=[batch]), "prune_1")
    assert list(found[["answer", "ties"]]) == ["block_03", "block_06; block_09"]
    assert "3 most promising of 14" in found["detail"]


@pytest.mark.parametrize("period", [2, 4, 8])
def test_the_shortlist_is_not_chosen_on_one_of_several_alternating_kinds(period, monkeypatch):
    model, batch = llama_with_idle_blocks(13, [])
    screened, scores = [], Removal.scores
    monkeypatch.setattr(
        Removal, "scores", lambda *given: screened.append(given[2:]) or scores(*given)
    )
    ls.measure(model, "pruning", batches=[{"input_ids": batch["input_ids"][:32, :3]}])
    assert [len({row % period for row in rows}) > 1 for (rows,) in screened[:2]] == [True, True]


def test_runs_that_cost_the_same_are_all_tied():
    from layerscope.metrics.interface.folds import folds_of_mean
    from layerscope.metrics.interface.view import row
    from layerscope.numerics.intervals import mean_of_samples
    from layerscope.storage.tables import tidy

    def table(rng):
        costs = named(rng.exponential(size=128) + rng.exponential(size=(8, 128)))
        keys = {"seed": 0, "blocks": 1, "modules": "m"}
        return tidy(
            row("loss_change", mean_of_samples(x), layer_a=name, layer_b=name, **keys)
            | folds_of_mean(x)
            for name, x in costs.items()
        )

    found = [answer(table(np.random.default_rng(seed)), "prune_1")["answer"] for seed in range(100)]
    assert found.count("all tied") >= 95


def series(rng, spreads=(1,) * 8, ranks=(32,) * 8):
    """Only the second block follows these."""
    base = rng.normal(size=(150, 32))

    def layer(spread, rank):
        x = (base + rng.normal(size=base.shape) / 3) * np.where(np.arange(32) < rank, 1, 0.01)
        return 1 + spread * x

    return {
        10 * i: named([layer(1, 32), layer(*each)])
        for i, each in enumerate(zip(spreads, ranks, strict=True))
    }


@pytest.mark.parametrize(
    "course, expected, words",
    [
        (
            {"spreads": (1, 1, 0.5, 0.03, 0.01, 1e-3, 0, 0)},
            "block_02",
            "step 30, block_02 shrank to a point",
        ),
        (
            {"ranks": (32, 32, 2, 2, 2, 2, 2, 2)},
            "block_02",
            "step 20, block_02 shrank to a few directions",
        ),
        ({"ranks": (32, 2, 2, 2, 8, 16, 20, 24)}, "none", "No layer"),
        ({"ranks": (32, 32, 32, 32, 1, 2, 3, 4)}, "none", "No layer"),
        ({"spreads": (0,) * 8}, "none", "No layer"),
        ({"ranks": (32,) * 7 + (2,)}, "too early to tell", "step 70"),
    ],
    ids=["point", "few directions", "early dip", "recovering", "always constant", "only the last"],
)
def test_collapse(course, expected, words):
    found = answer(ls.measure(series(np.random.default_rng(0), **course), "spectrum"), "collapse")
    assert found["answer"] == expected and words in found["detail"]


def test_steady_layers_never_collapse():
    tables = (ls.measure(series(np.random.default_rng(seed)), "spectrum") for seed in range(20))
    assert {answer(table, "collapse")["answer"] for table in tables} == {"none"}


def test_rankme_alpha_and_spread():
    torch.manual_seed(0)
    x = torch.randn(1000, 1024)
    table = ls.measure(x, "spectrum", intervals=False)
    assert values(table, "rankme") == pytest.approx([813.85], abs=0.005)
    assert values(table, "alpha") == pytest.approx([0.148937], abs=1e-6)
    y = x.double().numpy()[:50, :8] + 3
    expected = y.var(axis=0).sum() / np.square(y).sum(axis=1).mean()
    assert values(ls.measure(y, "spectrum"), "spread") == pytest.approx([expected])


def changed(seed, noises):
    rng = np.random.default_rng(seed)
    before = rng.normal(size=(len(noises), 200, 10))
    after = before + np.reshape(noises, (-1, 1, 1)) * rng.normal(size=before.shape)
    return answer(ls.measure(named(before), "cka", other=named(after)), "most_changed")


def test_the_most_and_the_least_changed_layers():
    found = changed(0, [0.05, 0.4, 1.5, 1.5, 0.4])
    assert {found["answer"], found["ties"]} == {"block_03", "block_04"}
    assert found["low"] < 1 / (1 + 1.5**2) < found["high"]
    assert "The least change is at block_01:" in found["detail"]
    assert changed(0, [0] * 4)["answer"] == "none"
    assert [changed(seed, [0.5] * 6)["answer"] for seed in range(100)].count("all tied") >= 95


def test_a_group_gets_a_summary_and_overlaid_curves(here):
    rng = np.random.default_rng(0)
    first, other = rng.normal(size=(2, 3, 60, 6))
    for name, layers in {"a": first, "b": first[::-1] + other / 3, "c": other[:2, ::-1]}.items():
        for step in (1, 2):
            np.savez(f"{name}_step_{step}.npz", **named(layers * step))
    runs = {name: {"activations": f"{name}_*.npz", "metrics": ["twonn"]} for name in "abc"}
    write_config(here, runs, compare=[{"runs": list("abc"), "metrics": ["procrustes"]}])
    figures = (f"results/compare/a--b--c/figures/{x}.png" for x in ("best_match", "twonn_by_epoch"))
    pair = "results/compare/a--c/figures/procrustes_same_layer.png"
    snakemake(here, *figures, pair, "results/compare/a--b/answers.csv")
    summary = ls.load("results/compare/a--b--c")["best_match"].set_index(["run_a", "run_b"])
    related, unrelated = summary.loc[("a", "b")], summary.loc[("a", "c")]
    assert related["low"] > 0.8 and related["p_value"] == 0.05
    assert int(related["layer_a"][-1]) + int(related["layer_b"][-1]) == 4
    assert unrelated["p_value"] > 0.05 and unrelated["chance"] > 0.02
    assert ls.load("results/compare/a--b")["answers"]["answer"].item() in ("block_01", "block_03")


def test_runs_that_cannot_be_paired_stop_before_any_extraction(photos):
    torch.save(tiny_vit().state_dict(), "model.pt")
    model = TINY | {"checkpoints": "model.pt"}
    folders = {"a": "photos", "b": image_folder("others", start=100)}
    runs = {
        k: {"model": model, "data": {"images": x}, "metrics": ["cka"]} for k, x in folders.items()
    }
    write_config(Path(), runs, compare=["a", "b"])
    output = snakemake(Path(), ok=False)
    assert "match: row" in output and "extract" not in jobs(output)


def test_two_seeds_are_enough_for_a_clear_answer():
    signals = [0.1] * 5 + [0.9] + [0.1] * 6
    seeds = pd.concat(probed(seed, signals, 200).assign(seed=seed) for seed in (0, 1))
    assert list(answer(seeds, "best_layer")[["answer", "ties"]]) == ["block_06", ""]


def test_a_missing_value_or_interval_is_no_tie():
    before, noise = np.random.default_rng(0).normal(size=(2, 3, 100, 4))
    after = named(before + noise * np.reshape([0.1, 2, 0.1], (3, 1, 1)))
    found = answer(ls.measure(named(before), "cka", other=after, intervals=False), "most_changed")
    assert found["answer"] == "block_02" and "no interval, so others" in found["detail"]
    dead = named(before) | {"block_03": np.ones((100, 4))}
    found = answer(ls.measure(named(before), "cka", other=dead), "most_changed")
    assert found["answer"] == "unknown" and "no value for block_03" in found["detail"]
    with pytest.raises(ValueError, match="at least 10 samples"):
        ls.answer(probed(0, [1], 8))


def test_an_outlier_hides_no_collapse_and_plain_pandas_can_read_the_table(here):
    steps = series(np.random.default_rng(0), ranks=(32, *[2] * 7))
    steps[70]["block_02"][0] *= 300
    table = ls.measure({n: {"0": x["block_02"]} for n, x in steps.items()}, "spectrum")
    table.to_csv("spectrum.csv", index=False)
    assert answer(pd.read_csv("spectrum.csv"), "collapse")["answer"] == "0"

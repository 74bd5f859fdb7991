"""`pooling: none`: which tokens are drawn, and intervals that respect their texts."""

import numpy as np
import pytest
import torch
from hooks import close, hooked
from own_models import GPT, Listener, padded, seeded, texts
from support import (
    draw_all,
    read_h5,
    run_stages,
    run_study,
    stored,
    text_table,
    tiny_llama,
    tiny_vit,
    values,
)

import layerscope as ls
from layerscope.api.rows import Rows
from layerscope.errors import InputError
from layerscope.identity import Identity

TEXTS = texts(*range(3, 23))


def test_every_real_token_is_a_row():
    model = seeded(GPT)
    found = ls.capture(model, [padded(TEXTS, left=True)], "none")
    close(found["block_02"], torch.cat([hooked(model, model.blocks, x)[1][0] for x in TEXTS]))
    expected = [(i, p, t) for i, x in enumerate(TEXTS) for p, t in enumerate(x[0].tolist())]
    assert list(map(tuple, found.token_rows.tolist())) == expected
    assert found.sample_ids[:4] == ["0@0", "0@1", "0@2", "1@0"]


def test_the_draw_is_the_same_for_any_batches_and_model():
    model = seeded(GPT)
    every = ls.capture(model, TEXTS, "none")
    few = ls.capture(model, [padded(TEXTS[:7]), padded(TEXTS[7:])], "none", token_samples=40)
    rows = [every.sample_ids.index(name) for name in few.sample_ids]
    assert len(rows) == 40 and rows == sorted(rows) and len(set(few.token_rows[:, 0])) > 12
    close(few["block_03"], every["block_03"][rows])
    backwards = ls.capture(model, TEXTS[::-1], "none", token_samples=40)
    assert np.diag(ls.cka_matrix(few, backwards)) == pytest.approx(1, abs=1e-5)
    other = ls.capture(seeded(GPT, depth=1), TEXTS, "none", token_samples=40)
    assert other.sample_ids == few.sample_ids


def test_the_rows_of_an_image_are_its_patches():
    model, images = tiny_vit(), torch.randn(3, 3, 16, 16)
    found = ls.capture(model, images, "none")
    close(found["block_03"], hooked(model, model.blocks, images)[2][:, 1:].flatten(0, 1))
    assert {len(x) for x in found.values()} == {48}


def test_layers_of_other_sizes_are_refused():
    with pytest.raises(InputError, match="same positions"):
        ls.capture(seeded(Listener), torch.randn(3, 50), "none")


def tokens_of_texts(seed, grouped):
    """Two layers of 40 texts, whose 12 tokens are nearly the same."""
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(40), 12)
    x = rng.normal(size=(40, 4))[groups] + 0.2 * rng.normal(size=(480, 4))
    y = x + rng.normal(size=(40, 4))[groups]
    identity = Identity(480, groups=groups.tolist() if grouped else None)
    return {"x": Rows.of(x, identity), "y": Rows.of(y, identity)}


@pytest.mark.parametrize("grouped, least, most", [(True, 0.88, 1), (False, 0, 0.65)])
def test_intervals_cover_though_tokens_are_alike(grouped, least, most):
    tables = [ls.measure(tokens_of_texts(seed, grouped), "cka").iloc[1] for seed in range(100)]
    value, low, high = (
        np.array([row[name] for row in tables]) for name in ("value", "low", "high")
    )
    assert least <= np.mean((low <= value.mean()) & (value.mean() <= high)) <= most


def test_a_probe_cannot_score_by_recognising_the_text():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(40), 12)
    x = rng.normal(size=(40, 64))[groups] + 0.1 * rng.normal(size=(480, 64))
    tokens = Rows.of(x, Identity(480, groups=groups.tolist()))
    assert values(ls.measure(x, "probe", labels=groups % 2), "probe") > 0.95
    assert values(ls.measure(tokens, "probe", labels=groups % 2), "probe") < 0.7


def test_recorded_tokens_reach_the_workflow(here):
    model = seeded(GPT)
    recorder = ls.Recorder(model, TEXTS, "acts", pooling=["none", -1], token_samples=100)
    for step in range(2):
        recorder.record(step=step)
    expected = ls.capture(model, TEXTS, "none", token_samples=100)
    close(read_h5("acts/step_000001.h5")["none"]["block_03"], expected["block_03"])
    results = draw_all(run_stages({"activations": "acts/*.h5", "metrics": ["cka", "stability"]}))
    assert set(results["cka"]["pooling"]) == {"none", "position_-1"}
    found = values(results["cka"], "cka", pooling="none", checkpoint=1)
    assert found == pytest.approx(values(ls.measure(expected, "cka"), "cka"), abs=1e-5)


@pytest.mark.hub
def test_every_metric_of_stored_activations_takes_tokens(here):
    metrics = (
        ls.list_metrics().query("kind in ('layers', 'pairs')").index.drop(["order", "controls"])
    )
    run = {
        "data": {"texts": text_table("texts.csv")},
        "pooling": ["last", "none"],
        "layers": [1, 2],
    }
    run |= {"token_samples": 200, "svcca": {"max_components": 4}, "pwcca": {"max_components": 4}}
    runs = {
        "a": run | {"model": {"hf": tiny_llama("a")}, "metrics": list(metrics)},
        "b": run | {"model": {"hf": tiny_llama("b", seed=1)}, "metrics": ["cka"]},
    }
    study = run_study({"runs": runs, "compare": [["a", "b"]]})
    assert stored(study["a"])["none"]["block_02"].shape == (200, 16)
    for name, table in draw_all(study["a"]).items():
        if name not in ("answers", "findings"):
            assert table.query("pooling == 'none'")["value"].notna().any(), name
    compared = ls.load("results/compare/a--b")["cka"].query("statistic == 'cka'")
    assert set(compared["pooling"]) == {"last", "none"} and compared["low"].notna().all()

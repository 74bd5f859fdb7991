"""On odd but real runs, a figure shows values or says why it has none."""

import numpy as np
import pytest
from support import run_stages, tiny_llama

import layerscope as ls
from layerscope.metrics.interface.catalog import FIGURES
from layerscope.reporting.findings.table import CLAIMS

METRICS = ["cka", "svcca", "rsa", "twonn", "dimension_scale", "spectrum", "pca", "separability"]


def noise(count, names=("block_01", "block_02", "block_03")):
    rng = np.random.default_rng(count)
    return {name: rng.standard_normal((count, 8)) for name in names}


def run(*checkpoints, metrics=METRICS):
    for step, layers in enumerate(checkpoints, 1):
        np.savez(f"step_{step}.npz", **layers, label=np.arange(len(layers["block_01"])) % 2)
    plan = run_stages({"activations": "*.npz", "metrics": metrics})
    return plan, ls.load(plan.folder)


def says_something(ax):
    drawn = any(np.isfinite(line.get_xydata()).all(axis=1).any() for line in ax.lines)
    points = any(len(each.get_offsets()) > 1 for each in ax.collections)
    return drawn or points or ax.images or any("Undefined" in t.get_text() for t in ax.texts)


@pytest.mark.parametrize(
    "checkpoints",
    [
        [noise(60), {name: np.ones((60, 8)) for name in noise(60)}],
        [noise(60, ("embed", "block_01"))] * 2,
        [noise(5)] * 2,
    ],
    ids=["collapsed at the end", "one block", "five samples"],
)
def test_no_panel_is_blank(here, checkpoints):
    plan, results = run(*checkpoints)
    for name in plan.figures:
        panels = [ax for ax in results.plot(name).axes if ax.get_label() != "<colorbar>"]
        assert all(map(says_something, panels)), name


def test_a_lone_layer_shows_its_interval(here):
    [ax] = run(noise(60, ["block_01"]), metrics=["twonn"])[1].plot("twonn_by_layer").axes
    [band] = ax.collections
    assert np.ptp(band.get_paths()[0].vertices, axis=0).all()


def test_each_layer_has_its_chance_though_their_samples_differ_in_count(here):
    layers = noise(400, ["block_01", "block_02"])
    layers["block_02"][:, 2:] = layers["block_02"][:50] = 0
    ax = run(layers, metrics=["dimension_scale"])[1].plot("dimension_scale").axes[0]
    wide, narrow = (line.get_ydata() for line in ax.lines if line.get_gid() == "chance")
    assert (wide > 5.5).all() and (narrow < 3).all()  # the layers have 8 and 2 dimensions


def test_the_data_fill_the_axes_and_a_far_chance_level_is_noted():
    rng = np.random.default_rng(0)
    layers = {
        f"model.layers.{i}.self_attn": rng.normal(size=(300, 2 + i)) @ rng.normal(size=(2 + i, 60))
        for i in range(3)
    }
    table = ls.measure(layers, "twonn")
    ax = ls.plot(table)
    assert np.ptp(ax.get_ylim()) < 1.3 * (table["high"].max() - table["low"].min())
    assert ax.texts[0].get_text().startswith("↑ chance ")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "1", "2"]


def test_a_claim_leads_to_figures_of_every_table_that_it_reads():
    for claim in CLAIMS:
        figures = [FIGURES[name] for name in (claim.figure, *claim.other_figures.split())]
        shown = {name for metric, figure in figures for name in (metric.name, *figure.uses)}
        assert shown >= set(claim.tables), claim.name


@pytest.mark.hub
def test_a_task_on_a_series_is_drawn_through_training_and_names_its_model(here):
    models = [tiny_llama(f"model_{seed}", seed) for seed in (0, 1)]
    run = {"model": {"hf": models}, "data": {"task": "modular"}, "layers": [1, 32]}
    plan = run_stages(run | {"metrics": ["probe", "pca", "behaviour"], "behaviour": {"shots": [1]}})
    results = ls.load(plan.folder)
    assert plan.drawings["probe_by_epoch"].subject == "run: model_0"
    for name in ("probe_by_epoch", "accuracy_by_epoch"):
        figure = results.plot(name)
        assert (
            list(figure.axes[0].lines[0].get_xdata()) == [0, 1] and figure.get_suptitle() == "run"
        )
    assert [ax.get_title()[:6] for ax in results.plot("pca_by_epoch").axes] == ["step 0", "step 1"]

"""`plot` draws a table's own numbers, on the user's axes, and keeps runs apart."""

import pydoc

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from support import ROOT, values

import layerscope as ls


def layers(depth, width):
    rng = np.random.default_rng(width)
    names = [*(f"block_{i:02d}" for i in range(1, depth + 1)), "final_norm"]
    return {name: rng.standard_normal((80, width)) for name in names}


def curves(ax):
    return {line.get_label(): line.get_ydata() for line in ax.lines if line.get_label()[0] != "_"}


def test_on_the_users_axes_and_nowhere_else():
    figure, (left, right) = plt.subplots(1, 2, figsize=(5, 2))
    table = ls.measure(layers(2, 3), "twonn")
    assert ls.plot(table, right) is right and figure.axes == [left, right]
    assert list(figure.get_size_inches()) == [5, 2] and not (left.has_data() or figure.legends)
    value, chance = (line.get_ydata() for line in right.lines)
    assert list(value) == list(table["value"]) and list(chance) == list(table["chance"])
    assert right.collections[0].get_paths()[0].vertices[:, 1].max() == table["high"].max()


def test_a_figure_of_several_panels_fills_the_axes_that_it_is_given():
    _, axes = plt.subplots(1, 2)
    ls.plot(ls.measure(layers(2, 3), "semantic", labels=np.arange(80) % 2), axes)
    assert [ax.get_ylabel() for ax in axes] == ["Probe accuracy", "Neighbour purity"]


def test_hue_separates_runs_of_different_depth():
    small, large = ls.measure(layers(2, 3), "twonn"), ls.measure(layers(3, 6), "twonn")
    joined = pd.concat([small.assign(run="small", checkpoint=5), large.assign(run="large")])
    ax = ls.plot(joined, hue="run")
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["1", "2", "3", "norm"]
    np.testing.assert_array_equal(curves(ax)["large"], large["value"])
    np.testing.assert_array_equal(curves(ax)["small"], small["value"])
    assert list(ax.lines[0].get_xdata()) == [0, 1, 3]
    with pytest.raises(ValueError, match="pass its name as `hue`"):
        ls.plot(joined.assign(checkpoint=5))


def test_hue_on_a_metric_of_pairs():
    tables = {depth: ls.measure(layers(depth, 4), "cka").assign(depth=depth) for depth in (2, 3)}
    joined = pd.concat(tables.values())
    assert [
        ax.images[0].get_array().shape for ax in ls.plot(joined, hue="depth").figure.axes[:2]
    ] == [(3, 3), (4, 4)]
    found = curves(ls.plot(joined, hue="depth", figure="cka_adjacent"))
    assert found["3"][0] == values(tables[3], "cka", layer_a="block_01", layer_b="block_02")


def test_a_matrix():
    matrix = ls.cka_matrix(layers(2, 3), layers(1, 4))
    for ax in (None, plt.subplots()[1]):
        ax = ls.plot(matrix, ax)
        np.testing.assert_array_equal(ax.images[0].get_array(), matrix)
        assert ax.figure.axes[-1].get_ylabel() == "CKA"
        assert ax.get_xlabel() == "Layer of the second model"


def test_the_rows_decide_the_figure(here):
    series = ls.measure({0: layers(2, 3), 10: layers(2, 5)}, "spectrum", unit="epoch")
    series.to_csv("table.csv", index=False)
    assert ls.plot(pd.read_csv("table.csv")).get_xlabel() == "Epoch"
    last = series[series["checkpoint"] == 10]
    assert (ls.plot(last).get_xlabel(), ls.plot(last).get_ylabel()) == ("Layer", "Effective rank")
    for name in ("anisotropy", "participation_ratio"):
        rows = last[last["statistic"] == name]
        assert list(ls.plot(rows).lines[0].get_ydata()) == list(rows["value"])


def test_results_and_help_read_well():
    results = ls.load(ROOT / "tests/format_1/vit")
    assert "cka_heatmap" in results._repr_html_() and "verdict" in results._repr_html_()
    assert results.plot("cka_heatmap")._repr_png_().startswith(b"\x89PNG")
    assert [name for name in dir(ls) if name[0] != "_"] == sorted(ls.__all__)
    text = pydoc.render_doc(ls, renderer=pydoc.plaintext)
    assert all(f"{name}(" in text for name in ls.__all__)
    assert len(ls.list_metrics()) >= 27 and ls.list_metrics()["question"].str.len().max() < 110


def test_layers_are_in_order_of_depth_however_the_rows_are():
    table = ls.measure(layers(4, 3), "twonn")
    assert list(ls.plot(table.sort_values("value")).lines[0].get_ydata()) == list(table["value"])
    ax = ls.plot(table.assign(run=list("ababa")), hue="run")
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["1", "2", "3", "4", "norm"]
    pairs = ls.measure(layers(2, 3), "cka")
    shown = ls.plot(pairs.sort_values("value")).images[0].get_array()
    np.testing.assert_array_equal(shown.ravel(), values(pairs, "cka"))


def test_a_run_that_finds_no_axes_is_not_dropped_in_silence():
    table = ls.measure(layers(2, 3), "cka")
    with pytest.warns(UserWarning, match="2 panels"):
        ls.plot(pd.concat([table.assign(run=1), table.assign(run=2)]), plt.gca(), hue="run")


def test_each_layers_curve_has_its_own_chance_level():
    rng = np.random.default_rng(0)
    series = {step: {f"width {d}": rng.normal(size=(100, d)) for d in (3, 12)} for step in (0, 1)}
    table = ls.measure(series, "twonn")
    figure = ls.plot(table, figure="twonn_by_epoch").figure
    lines = [line.get_ydata() for line in figure.axes[0].lines if line.get_gid() == "chance"]
    np.testing.assert_allclose(
        lines, table.pivot(index="layer", columns="checkpoint", values="chance")[::-1]
    )

"""Paired intervals, and intervals that are withheld."""

import numpy as np
import pandas as pd
import pytest

import layerscope as ls
from layerscope.storage.tables import read_table, write_table


def close_layers(seed, count=200):
    x, noise = np.random.default_rng(seed).standard_normal((2, count, 8)) * np.linspace(1, 2, 8)
    return {"x": x, "near": x + noise, "further": x + 1.05 * noise}


def with_x(table, layer):
    return table.query("statistic == 'cka' and layer_a == 'x' and layer_b == @layer")


def test_a_paired_interval_covers_and_is_far_narrower_than_those_of_its_parts():
    tables = [ls.measure(close_layers(seed), "cka") for seed in range(200)]
    found = pd.concat(ls.difference(with_x(t, "near"), with_x(t, "further")) for t in tables)
    mean = found["value"].mean()
    assert ((found["low"] <= mean) & (mean <= found["high"])).mean() >= 0.93
    part = with_x(tables[0], "near").iloc[0]
    assert (found["high"] - found["low"]).mean() < (part["high"] - part["low"]) / 5
    assert found["paired"].all()


def test_values_from_other_samples_get_the_interval_of_independent_errors():
    rows = [with_x(ls.measure(close_layers(seed), "cka"), "near") for seed in range(40)]
    found = pd.concat(map(ls.difference, rows[::2], rows[1::2], strict=True))
    widths = [(each["high"] - each["low"]).mean() for each in (found, pd.concat(rows))]
    assert widths[0] == pytest.approx(2**0.5 * widths[1], rel=0.12)


def test_rows_are_matched_by_their_keys_and_survive_a_file(tmp_path):
    layers = close_layers(0)
    first = ls.measure(layers, "spectrum").query("statistic != 'variance_share'")
    scaled = {name: x * np.linspace(1, 1.1, 8) for name, x in layers.items()}
    second = ls.measure(scaled, "spectrum").query("statistic != 'variance_share'")
    write_table(tmp_path / "second.csv", second[::-1])
    found = ls.difference(first, read_table(tmp_path / "second.csv"))
    assert list(found["layer"]) == list(first["layer"])
    np.testing.assert_allclose(found["value"], first["value"] - second["value"], atol=1e-7)
    assert (found.query("statistic == 'effective_rank'")["low"] > 0).all()
    assert len(ls.difference(first, first.iloc[0])) == len(first)
    with pytest.raises(ValueError, match="one to one"):
        ls.difference(first, pd.concat([second, second]))


def test_the_spread_across_seeds_widens_a_difference():
    table = ls.measure(close_layers(0), "cka")
    near, further = (pd.concat([with_x(table, name)] * 3) for name in ("near", "further"))
    near, further = near.assign(seed=range(3)), further.assign(seed=range(3))
    assert ls.difference(near, further)["low"].item() > 0
    near[["value", "low", "high"]] += np.array([[-0.05], [0], [0.05]])
    assert ls.difference(near, further)["low"].item() < 0


@pytest.mark.parametrize("metric", ["cka", "procrustes", "spectrum"])
@pytest.mark.parametrize("count", [200, 3000])
def test_no_interval_is_given_if_one_outlier_decides_the_value(metric, count):
    layers = close_layers(0, count)
    layers["x"][17] *= 60
    table = ls.measure(layers, metric)
    row = table.iloc[1]
    assert np.isfinite(row["value"]) and np.isnan(row["low"]) and "one outlier" in row["note"]


@pytest.mark.parametrize("metric", ["cka", "rsa", "spectrum", "twonn", "participation_ratio"])
def test_no_interval_is_given_for_too_few_samples(metric):
    row = ls.measure(close_layers(0, 6), metric).iloc[1]
    assert np.isnan(row["low"]) and "at least 8 samples" in row["note"]


def test_debiased_cka_of_unrelated_wide_layers_has_an_interval_around_zero():
    draws = (np.random.default_rng(seed).standard_normal((2, 60, 200)) for seed in range(200))
    rows = pd.concat(ls.measure(x, "cka", other=y).iloc[1:] for x, y in draws)
    assert set(rows["statistic"]) == {"cka_debiased"}
    assert 0.90 <= ((rows["low"] <= 0) & (rows["high"] >= 0)).mean() <= 0.99

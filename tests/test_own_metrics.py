"""A user's function gets an interval, a chance level, a table, figures and caching."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
from support import made, snakemake, values, write_config

import layerscope as ls
from layerscope.errors import InputError
from layerscope.pipeline.config.loading import check
from layerscope.pipeline.planning.study import StudyPlan

rng = np.random.default_rng(0)
X = rng.standard_normal((120, 4)) @ rng.standard_normal((4, 8))
LAYERS = {"a": X, "b": X + rng.standard_normal(X.shape)}
MODULE = """
import numpy as np
from helpers import scale

def isoscore(x, power=1):
    return scale() * x.std() ** power

def gap(x, y):
    return np.abs(x - y).mean()
"""


def top_share(x):
    variances = np.linalg.eigvalsh(np.cov(x.T))
    return variances[-1] / variances.sum()


def test_a_function_of_two_layers_matches_the_built_in_metric():
    own = ls.measure(LAYERS, reference.cka).iloc[1]
    ours = ls.measure(LAYERS, "cka").iloc[1]
    assert own["value"] == pytest.approx(ours["value"]) and own["layer_b"] == "b"
    assert own["chance"] == pytest.approx(ours["chance"], abs=0.02)
    assert 0.4 < (own["high"] - own["low"]) / (ours["high"] - ours["low"]) < 2.5


@pytest.mark.parametrize("function", [top_share, lambda x: np.linalg.norm(x, axis=1).mean()])
def test_its_interval_covers(function):
    draws = (
        np.random.default_rng(i).standard_normal((200, 5)) * [3, 2, 1, 1, 1] for i in range(200)
    )
    table = pd.concat(ls.measure(x, function) for x in draws)
    truth = table["value"].mean()
    assert 0.90 <= ((table["low"] <= truth) & (truth <= table["high"])).mean() <= 0.99


def test_settings_labels_and_functions_that_change_their_input():
    def moment(x, power):
        x **= power
        return x.mean()

    before = X.copy()
    for table in (ls.measure(X, moment, power=2), ls.measure(X, partial(moment, power=2))):
        assert values(table, "moment") == pytest.approx((before**2).mean())
    np.testing.assert_array_equal(X, before)
    row = ls.measure(X, lambda x, labels: x[labels == 1, 0].mean(), labels=X[:, 0] > 0).iloc[0]
    assert abs(row["chance"]) < 0.5 < row["low"]


def test_a_function_that_fails_on_half_of_the_samples():
    row = ls.measure(X, lambda x: np.sort(x[:, 0])[100]).iloc[0]
    assert np.isfinite(row["value"]) and np.isnan(row["low"]) and "no interval" in row["note"]


@pytest.mark.parametrize(
    "function, message",
    [(lambda x: x.mean(0), "must return one number"), (lambda x, y, k: 0, r"it takes \(x, y, k\)")],
)
def test_a_function_of_the_wrong_shape(function, message):
    with pytest.raises(ValueError, match=message):
        ls.measure(X, function)


def test_in_the_workflow_each_reruns_alone(here):
    def edit(file, old, new):
        Path(file).write_text(Path(file).read_text().replace(old, new))
        return {name for name in made(snakemake(here, "--dry-run")) if name.endswith(".csv")}

    Path("my_metrics.py").write_text(MODULE)
    Path("helpers.py").write_text("def scale():\n    return 1\n")
    for step in (1, 2):
        np.savez(f"step_{step}.npz", **{name: step * x for name, x in LAYERS.items()})
    metrics = ["twonn", "my_metrics:isoscore", "my_metrics:gap"]
    write_config(
        here, {"run": {"activations": "*.npz", "metrics": metrics, "isoscore": {"power": 2}}}
    )
    snakemake(here)
    results = ls.load("results/run")
    expected = ls.measure(LAYERS, lambda x: x.std() ** 2)[["value", "low", "high", "chance"]]
    pd.testing.assert_frame_equal(results["isoscore"][list(expected)][:2], expected)
    for name in ("isoscore_by_layer", "isoscore_by_epoch", "gap_by_layer", "gap_by_epoch"):
        assert (
            Path(f"results/run/figures/{name}.png").exists()
            and results.plot(name).axes[0].has_data()
        )
        assert name in Path("results/report.html").read_text()
    assert edit("my_metrics.py", "def gap", "# A comment.\ndef gap") == set()
    assert edit("my_metrics.py", ".mean()", ".max()") == {"gap.csv", "findings.csv"}
    snakemake(here, "results/run/findings.csv")
    assert edit("helpers.py", "1", "2") >= {"isoscore.csv"}
    Path("helpers.py").write_text("def scale():\n    return 1 / 0\n")
    assert 'helpers.py", line 2' in snakemake(here, "results/run/metrics/isoscore.csv", ok=False)


def test_a_file_that_the_function_reads_is_part_of_its_key(here):
    np.savez("a.npz", x=X)
    Path("mine.py").write_text("def f(x):\n    return float(open('scale.txt').read())\n")
    keys = set()
    for text in "12":
        Path("scale.txt").write_text(text)
        study = StudyPlan(check({"runs": {"a": {"activations": "a.npz", "metrics": "mine:f"}}}))
        keys.add(study["a"].metric_job("f").key())
    assert len(keys) == 2


@pytest.mark.parametrize(
    "metric, message",
    [
        ("my_metric:gap", "no module `my_metric`"),
        ("my_metrics:gaps", "Did you mean 'gap'"),
        ("my_metrics:cka", "the name `cka` is taken"),
        ("my_metrics:coupling", "the name `coupling` is taken"),
        ("broken:f", r"broken\.py, line 1"),
    ],
)
def test_mistakes_are_named_before_any_job(here, metric, message):
    np.savez("a.npz", x=X)
    Path("my_metrics.py").write_text(MODULE)
    Path("broken.py").write_text("def f(x:\n")
    with pytest.raises(InputError, match=message):
        StudyPlan(
            check({"runs": {"a": {"activations": "a.npz", "metrics": metric}}})
        ).check_inputs()


@pytest.mark.parametrize("given", [np.arange(120) % 12, X[:, 0], np.array(["07", "7"] * 60)])
def test_labels_keep_their_values(given):
    table = ls.measure(X, lambda x, labels: np.array_equal(labels, given), labels=given)
    assert list(table["value"]) == [1]


def test_annotations_may_name_types_that_only_a_type_checker_imports():
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(3, 3)

        def forward(self, x: Unknown):  # noqa: F821
            return self.linear(x)

    def first(tokens: Unknown):  # noqa: F821
        return tokens[:, 0]

    def largest(x: Unknown):  # noqa: F821
        return x.max()

    layers = ls.capture(Model(), [torch.randn(20, 5, 3)], first)
    assert values(ls.measure(layers, largest), "largest") == [layers["linear"].max()]

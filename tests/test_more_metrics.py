"""The further measures, each against a published implementation or its formula."""

from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import reference
import skdim
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize, stats
from scipy.spatial.distance import cdist, pdist
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import calinski_harabasz_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import scale
from support import values

import layerscope as ls
from layerscope.metrics import (
    dimension_scale,
    gride,
    mle,
    mutual_knn,
    order,
    probe,
    procrustes,
    pwcca,
    rbf_cka,
    rsa,
    semantic,
    separability,
    stability,
)
from layerscope.metrics.interface.catalog import METRICS
from layerscope.metrics.interface.view import View
from layerscope.numerics.halfplanes import with_intercept

rng = np.random.default_rng(0)
CLASSES = np.arange(150) % 3
X = rng.standard_normal((150, 12)) * np.arange(1, 13) + 3 * rng.standard_normal((3, 12))[CLASSES]
Y = np.tanh(X @ rng.standard_normal((12, 7)) / 20) + 0.2 * rng.standard_normal((150, 7))
VIEW = View({"x": X, "y": Y}, labels=[str(c) for c in CLASSES])


def only(rows, **where):
    [found] = [row for row in rows if all(row[key] == value for key, value in where.items())]
    assert found["low"] <= found["value"] <= found["high"] and np.isfinite(found["chance"])
    return found["value"]


def x_with_y(rows):
    return only(rows, layer_a="x", layer_b="y")


def nearest(x, k):
    return NearestNeighbors(n_neighbors=k).fit(x).kneighbors(return_distance=False)


@pytest.mark.parametrize("count", [8, 9, len(X)])  # the median of an odd and an even number
def test_rbf_cka(count):
    layers = {"x": X[:count], "y": Y[:count]}
    kernels = [
        np.exp(-d / (2 * 0.8**2 * np.median(d)))
        for d in (cdist(a, a, "sqeuclidean") for a in layers.values())
    ]
    assert x_with_y(rbf_cka.measure(View(layers), 2000, 0.8)) == pytest.approx(
        reference.alignment(*kernels), abs=1e-6
    )


def test_rsa():
    expected = stats.spearmanr(pdist(X, "correlation"), pdist(Y, "correlation")).statistic
    assert x_with_y(rsa.measure(VIEW, 2000)) == pytest.approx(expected, abs=1e-6)


def test_procrustes():
    x, y = reference.centre(X), np.pad(reference.centre(Y), ((0, 0), (0, 5)))
    expected = np.arccos(linalg.orthogonal_procrustes(x, y)[1] / (linalg.norm(x) * linalg.norm(y)))
    assert x_with_y(procrustes.measure(VIEW)) == pytest.approx(expected, abs=1e-6)


def test_pwcca_in_both_directions():
    rows = list(pwcca.measure(VIEW, 1.0, None))
    for (a, x), (b, y) in (VIEW.layers.items(), reversed(VIEW.layers.items())):
        q1, q2 = (np.linalg.qr(reference.centre(each))[0] for each in (x, y))
        u, rho, _ = np.linalg.svd(q1.T @ q2, full_matrices=False)
        weights = np.abs((q1 @ u).T @ reference.centre(x)).sum(1)
        assert only(rows, layer_a=a, layer_b=b) == pytest.approx(
            weights @ rho / weights.sum(), abs=1e-6
        )


def test_mutual_knn():
    shared = [
        len(set(a) & set(b)) / 10 for a, b in zip(nearest(X, 10), nearest(Y, 10), strict=True)
    ]
    assert x_with_y(mutual_knn.measure(VIEW, 10)) == pytest.approx(np.mean(shared))


def published_mle(x, k):
    neighbours = NearestNeighbors(n_neighbors=k).fit(x).kneighbors()
    return skdim.id.MLE().fit(x, precomputed_knn_arrays=neighbours).dimension_


def test_mle():
    expected = published_mle(X, 10)
    assert only(mle.measure(VIEW, 10), layer="x") == pytest.approx(expected, rel=1e-6)


def test_gride():
    r = reference.radii(X)
    mu = r[:, 7] / r[:, 3]
    fit = optimize.minimize_scalar(
        lambda d: -np.log(d * (mu**d - 1) ** 3 / mu ** (7 * d + 1)).sum(),
        bounds=(1, 30),
        options={"xatol": 1e-9},
    )
    assert only(gride.measure(VIEW, 4), layer="x") == pytest.approx(fit.x, rel=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        n
        for n, m in METRICS.items()
        if m.kind in ("layers", "pairs") and set(m.needs) <= {"samples"}
    ],
)
def test_the_same_code_runs_on_torch_tensors(name, monkeypatch):
    """As it must on a GPU, where NumPy cannot take a tensor for an array."""
    monkeypatch.setattr(torch.Tensor, "__array__", lambda *_, **__: pytest.fail("left the device"))
    measure = import_module(METRICS[name].module).measure
    settings = METRICS[name].settings().arguments
    layers = {"x": X[:60].astype(np.float32), "wide": np.tile(Y[:60], 10).astype(np.float32)}
    tensors = {layer: torch.tensor(x) for layer, x in layers.items()}
    tables = (
        pd.DataFrame(measure(View(each, ["id"] * 60, VIEW.labels[:60]), **settings))
        for each in (layers, tensors)
    )
    columns = ["statistic"] if name == "tsne" else ["statistic", "value", "high", "chance"]
    pd.testing.assert_frame_equal(*(table[columns] for table in tables), rtol=1e-3, atol=2e-4)


def test_a_repeated_sample_does_not_give_its_label_away():
    noise, labels = np.random.default_rng(1).standard_normal((100, 200)), ["a", "b"] * 50
    tokens = np.eye(2)[[0, 1] * 50]  # repeated in this layer alone
    layers = {"embed": tokens, "block_01": noise}
    once = list(probe.measure(View(layers, labels=labels), 2, 0.1))
    twice = View({name: np.tile(x, (2, 1)) for name, x in layers.items()}, labels=labels * 2)
    assert list(probe.measure(twice, 2, 0.1)) == [
        row | {"note": "100 repeated samples dropped"} for row in once
    ]
    assert once[0]["value"] == 1 and once[1]["value"] < 0.65


def test_decimation_finds_a_plateau_only_without_noise():
    flat = np.pad(np.random.default_rng(1).uniform(size=(2000, 2)), ((0, 0), (0, 10)))
    noisy = flat + 0.005 * np.random.default_rng(2).standard_normal(flat.shape)
    table = pd.DataFrame(dimension_scale.measure(View({"flat": flat, "noisy": noisy}), False))
    assert values(table, "dimension_scale", layer="flat") == pytest.approx(2, abs=0.25)
    assert (
        values(table, "dimension_scale", layer="noisy")[0]
        > 2 * values(table, "dimension_scale", layer="noisy")[-1]
    )


def test_a_layer_settles_when_it_stops_moving():
    noise = np.random.default_rng(1).standard_normal((5, *X.shape))
    series = {
        epoch: X + size * noise[i]
        for i, (epoch, size) in enumerate({0: 30, 1: 0.1, 5: 10, 7: 0.1, 9: 0}.items())
    }
    table = pd.DataFrame(stability.measure({epoch: View({"x": x}) for epoch, x in series.items()}))
    assert values(table, "settles_at") == [7]
    assert values(table, "stability", checkpoint=1, checkpoint_b=5) == pytest.approx(
        reference.cka(series[1], series[5]), abs=1e-6
    )


grid_points = st.lists(
    st.tuples(st.integers(-3, 3), st.integers(-3, 3), st.booleans()), min_size=2, max_size=14
)


@settings(max_examples=300)
@given(grid_points)
def test_separability_on_tied_and_collinear_points(rows):
    points, members = np.array(rows, float)[:, :2], np.array(rows)[:, 2] == 1
    assert ls.separability(points, members) == reference.separability(points, members)
    assert with_intercept(points, members[None])[0] == reference.separability_with_intercept(
        points, members
    )


@given(st.integers(0, 1000))
def test_separability_on_random_points(seed):
    rng = np.random.default_rng(seed)
    points, members = rng.standard_normal((40, 2)) + rng.standard_normal(2), rng.random(40) < 0.4
    assert ls.separability(points, members) == reference.separability(points, members)


def test_separability_of_many_points():
    points = np.random.default_rng(0).standard_normal((100_000, 2))
    assert ls.separability(points, points @ (0.3, -1.7) > 0) == 1


def test_separability_by_layer_uses_the_top_two_directions():
    table = pd.DataFrame(separability.measure(VIEW, 5))
    for suffix, x in (("", reference.centre(X)), ("_raw", X)):
        points = x @ np.linalg.svd(x)[2][:2].T
        expected = np.mean([reference.separability(points, c == CLASSES) for c in range(3)])
        assert values(table, "separability" + suffix, layer="x") == pytest.approx(expected)


@pytest.mark.parametrize(
    "x", [X, np.hstack([X, np.random.default_rng(1).standard_normal((150, 300))])]
)
def test_probe_equals_scikit_learn(x):
    guesses = cross_val_predict(
        RidgeClassifier(alpha=15), scale(x), CLASSES, cv=PredefinedSplit(probe.folds(CLASSES))
    )
    found = SimpleNamespace(**probe.probed(x, CLASSES, 30, 0.1))
    assert found.value == pytest.approx((guesses == CLASSES).mean())
    assert found.chance == pytest.approx(1 / 3, abs=0.03)


def test_semantic():
    means = np.array([X[c == CLASSES].mean(0) for c in range(3)])
    within, between = np.cov((X - means[CLASSES]).T, bias=True), np.cov(means.T, bias=True)
    expected = {
        "purity": (CLASSES[nearest(X, 10)] == CLASSES[:, None]).mean(),
        "label_alignment": reference.cka(X, np.eye(3)[CLASSES]),
        "fisher_ratio": calinski_harabasz_score(X, CLASSES) * 2 / 147,
        "centroid_distance": pdist(means).mean() / np.sqrt(X.var(0).sum()),
        "nc1": np.trace(within @ np.linalg.pinv(between, 1e-9)) / 3,
        "class_dimension": np.mean([reference.twonn(X[c == CLASSES]) for c in range(3)]),
    }
    rows = list(semantic.measure(VIEW, 10, 0.1))
    assert {name: only(rows, layer="x", statistic=name) for name in expected} == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize(
    "cyclic, count, orders", [(True, 7, 360), (False, 6, 360), (True, 12, 20_160)]
)
def test_order_is_first_only_when_planted(cyclic, count, orders):
    angle = np.arange(count) * (2 * np.pi / count if cyclic else 0.2)
    ring = np.column_stack([np.cos(angle), np.sin(angle)])
    layers = {"planted": ring, "mixed": ring[np.r_[0:count:2, 1:count:2]]}
    table = pd.DataFrame(
        order.measure(View(layers, ids=list("abcdefghijkl"[:count]), cyclic=cyclic))
    )
    assert values(table, "p_value", layer="planted") == [1 / orders]
    assert values(table, "p_value", layer="mixed") > 1 / orders

"""Intervals and chance levels against simulation. `benchmarks/coverage.py` is the full version."""

import numpy as np
import pytest
import reference
import torch
from scipy import stats

from layerscope.metrics import (
    cka,
    mutual_knn,
    participation_ratio,
    procrustes,
    rbf_cka,
    spectrum,
    svcca,
    twonn,
)
from layerscope.metrics.interface.view import View
from layerscope.models.moments import TokenMoments
from layerscope.numerics.intervals import proportion

TRIALS = 600


def coverage(rows):
    value, low, high = np.array([(row["value"], row["low"], row["high"]) for row in rows]).T
    return np.mean((low <= value.mean()) & (value.mean() <= high))


def pair(seed, similarity, n=240, d=40):
    x, noise = np.random.default_rng(seed).standard_normal((2, n, d)) / np.sqrt(np.arange(1, d + 1))
    return View({"x": x, "y": similarity * x + np.sqrt(1 - similarity**2) * noise})


MEASURES = {"cka": cka.measure, "svcca": lambda view: svcca.measure(view, 0.99, 10)}


@pytest.mark.parametrize("similarity", [0.3, 0.95])
@pytest.mark.parametrize("name", MEASURES)
def test_similarity_intervals_cover(name, similarity):
    assert (
        0.90
        <= coverage(list(MEASURES[name](pair(seed, similarity)))[1] for seed in range(TRIALS))
        <= 0.98
    )


@pytest.mark.parametrize("similarity", [0, 0.3, 0.95])
@pytest.mark.parametrize(
    "measure", [procrustes.measure, lambda view: rbf_cka.measure(view, 240, 1.0)]
)
def test_further_intervals_cover(measure, similarity):
    assert (
        0.90 <= coverage(list(measure(pair(seed, similarity)))[1] for seed in range(TRIALS)) <= 0.98
    )


@pytest.mark.parametrize("dimension", [2, 10, 30])
def test_twonn_intervals_cover(dimension):
    points = (
        np.random.default_rng(seed).standard_normal((400, dimension)) for seed in range(TRIALS)
    )
    assert 0.90 <= coverage(twonn.estimate(x, True)._asdict() for x in points) <= 0.98


def test_effective_rank_intervals_cover():
    assert 0.90 <= coverage(next(spectrum.measure(pair(seed, 0))) for seed in range(TRIALS)) <= 0.98


@pytest.mark.parametrize("offset", [0, 0.3])
def test_participation_ratio_intervals_cover(offset):
    views = (View({"x": pair(seed, 0).layers["x"] + offset}) for seed in range(TRIALS))
    for form in zip(*map(participation_ratio.measure, views), strict=True):
        assert 0.90 <= coverage(form) <= 0.98


@pytest.mark.parametrize("shape", [(44, 576), (500, 20)])
@pytest.mark.parametrize("offset", [0, 0.5])
def test_participation_ratio_chance_matches_shuffling_each_feature(shape, offset):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((shape[0], 3)) @ rng.standard_normal((3, shape[1])) + offset
    default, _, raw = participation_ratio.measure(View({"x": x}))
    for found, y in ((default, reference.centre(x)), (raw, x)):
        squares = np.linalg.svdvals([rng.permuted(y, axis=0) for _ in range(100)]) ** 2
        shuffled = squares.sum(1) ** 2 / (squares**2).sum(1)
        assert found["chance"] == pytest.approx(shuffled.mean(), rel=0.003)


@pytest.mark.parametrize("measure", [*MEASURES.values(), lambda view: mutual_knn.measure(view, 10)])
def test_chance_is_the_mean_on_unrelated_layers(measure):
    rows = [list(measure(pair(seed, 0)))[1] for seed in range(60)]
    assert np.mean([row["chance"] for row in rows]) == pytest.approx(
        np.mean([row["value"] for row in rows]), rel=0.04
    )


def test_twonn_chance_is_the_value_on_independent_features():
    found = [twonn.estimate(pair(seed, 0).layers["x"], intervals=True) for seed in range(30)]
    assert np.mean([each.chance for each in found]) == pytest.approx(
        np.mean([each.value for each in found]), rel=0.04
    )


def streamed(tokens, batch=7):
    tokens = torch.tensor(tokens, dtype=torch.float32)
    moments = TokenMoments(tokens[:batch], len(tokens))
    for part in tokens.split(batch):
        moments.add(part)
    return moments.result()


@pytest.mark.parametrize("center", ["features", "tokens"])
@pytest.mark.parametrize("shape", [(50, 9, 20), (11, 150, 130)])
def test_streamed_moments_equal_whole_ones(center, shape):
    rng = np.random.default_rng(0)
    tokens = (
        rng.standard_normal(shape) + rng.standard_normal((shape[0], 1, shape[2])) + 1000
    ).astype(np.float32)
    found, exact = streamed(tokens), tokens.astype(np.float64)
    np.testing.assert_allclose(
        found["feature_covariance"], np.cov(exact.reshape(-1, shape[2]).T), atol=2e-6
    )
    np.testing.assert_allclose(
        found[f"{center}/covariance"], reference.token_covariance(exact, center), atol=2e-6
    )
    for name, x in (("coupling", exact), ("coupling_residual", exact - exact.mean(0))):
        assert found[f"{center}/{name}"][0] == pytest.approx(
            reference.coupling(reference.token_covariance(x, center)), abs=1e-6
        )


@pytest.mark.parametrize("center", ["features", "tokens"])
def test_coupling_chance_matches_taking_each_position_from_another_image(center):
    rng = np.random.default_rng(0)
    tokens = (
        rng.standard_normal((400, 30, 48))
        + rng.standard_normal((400, 1, 48))
        + 0.3 * rng.standard_normal((30, 48))
    )
    mixed = np.stack([rng.permutation(tokens[:, t]) for t in range(30)], axis=1)
    found = streamed(tokens)
    for name, x in (("coupling", mixed), ("coupling_residual", mixed - mixed.mean(0))):
        assert found[f"{center}/{name}"][2] == pytest.approx(
            reference.coupling(reference.token_covariance(x, center)), abs=0.02
        )


@pytest.mark.parametrize("right, count", [(0, 5), (3, 10), (36, 36), (977, 1000)])
def test_wilsons_interval_is_scipys(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert proportion(right / count, count)[1:3] == pytest.approx(expected)

"""The paper's metrics against reference values, plain float64 versions and scikit-dimension."""

import tracemalloc
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import reference
import skdim
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import ortho_group
from threadpoolctl import threadpool_limits

import layerscope as ls
from layerscope.metrics import spectrum
from layerscope.metrics.interface.catalog import METRICS
from layerscope.metrics.interface.view import View
from layerscope.numerics import candidates, neighbours

seeds = st.integers(0, 2**32 - 1)


def related(seed, n=120, widths=(20, 31)):
    rng = np.random.default_rng(seed)
    shared = rng.standard_normal((n, 6))
    return [
        (shared @ rng.standard_normal((6, d)) + 0.5 * rng.standard_normal((n, d))).astype(
            np.float32
        )
        for d in widths
    ]


def test_published_cka():
    rng = np.random.RandomState(1337)
    x = rng.randn(100, 10)
    y = rng.randn(100, 10) + x
    assert ls.cka(x, y) == pytest.approx(0.5576132566, abs=1e-6)
    assert ls.cka(x, y, debiased=True) == pytest.approx(0.5134564895, abs=1e-6)


def test_independent_gaussians_at_the_papers_size():
    x, y = np.random.default_rng(0).standard_normal((2, 1000, 384))
    assert ls.cka(x, y) == pytest.approx(0.277, abs=0.003)
    assert ls.svcca(x, y) == pytest.approx(0.19, abs=0.005)
    assert ls.svcca(x, y, max_components=300) == pytest.approx(0.48, abs=0.01)


@pytest.mark.parametrize("n, widths", [(60, (500, 900)), (300, (200, 256)), (5000, (8, 40))])
def test_against_float64_on_both_routes(n, widths):
    x, y = related(n, n, widths)
    assert ls.cka(x, y) == pytest.approx(reference.cka(x, y), abs=1e-6)
    assert ls.svcca(x, y, max_components=20) == pytest.approx(
        reference.svcca(x, y, most=20), abs=1e-6
    )
    assert ls.twonn(x) == pytest.approx(reference.twonn(x), rel=1e-6)
    if n <= 300:
        assert ls.cka(x, y, debiased=True) == pytest.approx(reference.debiased_cka(x, y), abs=1e-6)


@given(seeds)
def test_similarity_is_symmetric_and_ignores_rotation(seed):
    x, y = related(seed)
    rotated = x @ ortho_group.rvs(x.shape[1], random_state=seed)
    for measure in (ls.cka, ls.svcca):
        assert measure(x, y) == pytest.approx(measure(y, x), abs=1e-6)
        assert measure(rotated, y) == pytest.approx(measure(x, y), abs=1e-6)
        assert measure(x, rotated) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * np.float32(1e10),
        lambda x: x * np.float32(1e-10),
        lambda x: x.astype(np.float64) * 1e200,
        lambda x: x.astype(np.float64) + 1e9,
        lambda x: x + np.float32(1e4),
        lambda x: x.astype(np.float16),
        lambda x: (x * 1000).astype(np.int32),
        lambda x: (x * 5 + 128).astype(np.uint8),
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: torch.tensor(x, requires_grad=True),
        np.asfortranarray,
    ],
)
def test_scale_offset_and_type_do_not_matter(change):
    x, y = related(1)
    given_x = change(x)
    exact = np.asarray(
        given_x.detach().double() if torch.is_tensor(given_x) else given_x, np.float64
    )
    exact = (exact - exact[0]) / np.abs(exact).max()
    assert ls.cka(given_x, y) == pytest.approx(reference.cka(exact, y), abs=1e-6)
    assert ls.svcca(given_x, y) == pytest.approx(reference.svcca(exact, y), abs=1e-6)
    assert ls.twonn(given_x) == pytest.approx(reference.twonn(exact), rel=1e-6)


def test_matrices_hold_every_pair():
    layers = dict(zip("abc", related(2, widths=(10, 20, 30)), strict=True))
    other = {"a": related(3)[0], "z": layers["b"]}
    for matrix, pair in ((ls.cka_matrix, reference.cka), (ls.svcca_matrix, reference.svcca)):
        for second in (None, other):
            expected = [[pair(x, y) for y in (second or layers).values()] for x in layers.values()]
            frame = matrix(layers, second)
            assert (list(frame.index), list(frame.columns)) == (
                list(layers),
                list(second or layers),
            )
            np.testing.assert_allclose(frame, expected, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["cka", "svcca", "pwcca", "procrustes", "rbf_cka", "rsa", "mutual_knn"]
)
def test_a_memory_limit_is_kept_and_changes_no_value(name):
    layers = dict(zip("abcdefgh", related(2, 300, (30, 40, 30, 25) * 2), strict=True))
    layers["c"] = np.ones((300, 30))
    shapes = {layer: x.shape for layer, x in layers.items()}
    measure = import_module(METRICS[name].module).measure
    settings = METRICS[name].settings().arguments
    tables, peaks = [], []
    for memory in (0, 1e9, 0):  # the first call imports and caches
        tracemalloc.start()
        found = measure(View(layers, shapes=shapes, memory=memory), **settings)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        tables.append(pd.DataFrame(found))
    pd.testing.assert_frame_equal(tables[1], tables[2], atol=1e-5)
    assert peaks[2] < peaks[1]


def test_twonn_equals_scikit_dimension():
    x = related(4, 400)[0].astype(np.float64)
    assert ls.twonn(x) == pytest.approx(skdim.id.TwoNN().fit(x).dimension_, rel=1e-6)
    assert ls.twonn(x, standardize=True) == pytest.approx(reference.twonn(x / x.std(0)), rel=1e-6)


def test_twonn_in_tight_clusters_far_apart():
    rng = np.random.default_rng(0)
    x = np.repeat(rng.standard_normal((4, 30)), 50, axis=0) + 1e-6 * rng.standard_normal((200, 30))
    assert ls.twonn(x) == pytest.approx(reference.twonn(x), rel=1e-6)


CLOUDS = {
    "normal": lambda x: x,
    "sorted along a line": lambda x: np.cumsum(np.abs(x), axis=0),
    "a grid with ties and repeats": lambda x: x[:, :2].round(),
    "tight clusters far apart": lambda x: np.sign(x[:, :1]) * 1e3 + x / 100,
    "a tight part first": lambda x: x * np.where(np.arange(len(x)) < 40, 0.1, 1)[:, None],
    "heavy tails": lambda x: x / x[:, :1] ** 2,
}


@given(seeds, st.integers(1, 12), st.integers(14, 300), st.sampled_from(list(CLOUDS)))
def test_neighbours_are_exact_across_tiles(seed, k, count, cloud):
    x = CLOUDS[cloud](np.random.default_rng(seed).standard_normal((count, 6))).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(candidates, "TILE", 20)
        found, index = neighbours.nearest(x, k)
    distances = cdist(x, x) + np.diag(np.full(count, np.inf))
    expected = np.sort(distances)[:, :k]
    np.testing.assert_allclose(np.take_along_axis(distances, index, 1), expected, rtol=1e-6)
    np.testing.assert_allclose(found * expected.max(), expected * found.max(), rtol=1e-6)
    assert all(len(set(row)) == k for row in index)


@pytest.mark.parametrize("spread", [0, 0.5])
def test_repeats_and_sorted_clusters_cost_neighbours_little_memory(spread):
    x = np.random.default_rng(0).standard_normal((12_000, 64), np.float32)
    x[:4000] *= spread
    with threadpool_limits(1):
        tracemalloc.start()
        neighbours.nearest(x, 10)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 100e6


def test_repeated_rows_are_dropped_and_counted():
    x = related(5)[0]
    with pytest.warns(RuntimeWarning, match="30 repeated rows"):
        assert ls.twonn(np.vstack([x, x[:30]])) == ls.twonn(x)


@pytest.mark.parametrize(
    "compute, reason",
    [
        (lambda x, c: ls.cka(x, c), "same for every sample"),
        (lambda x, c: ls.svcca(c, x), "same for every sample"),
        (lambda x, c: ls.twonn(c), "same for every sample"),
        (lambda x, c: ls.participation_ratio(c), "same for every sample"),
        (lambda x, c: ls.twonn(x[:2]), "at least 3 samples"),
        (lambda x, c: ls.cka(x[:3], x[:3], debiased=True), "at least 4 samples"),
        (
            lambda x, c: ls.svcca(x[:12], x[12:24], variance=1),
            "use at least 23 samples, or at most 5 directions",
        ),
        (lambda x, c: ls.twonn(np.mgrid[:9, :9].reshape(2, -1).T), "equally far"),
        (lambda x, c: ls.token_coupling(np.zeros((3, 3))), "zero"),
    ],
)
def test_undefined_values_say_why(compute, reason):
    x = related(6)[0]
    with pytest.warns(RuntimeWarning, match=reason):
        assert np.isnan(compute(x, np.tile(1000.1 * x[0], (len(x), 1))))


@pytest.mark.parametrize(
    "compute, reason",
    [
        (lambda x: ls.cka(x, x[1:]), "120 samples and 'y' has 119"),
        (lambda x: ls.cka_matrix({"a": x, "b": x * np.nan}), "'b' holds NaN"),
        (lambda x: ls.twonn(x * np.inf), "NaN or infinity"),
        (lambda x: ls.twonn(x[0]), "samples x features"),
        (lambda x: ls.svcca(x, x, variance=99), "variance"),
        (lambda x: ls.cka(x.astype(str), x), "real numbers"),
        (lambda x: ls.cka(pd.DataFrame(x), pd.DataFrame(x)[::-1]), "identity or order"),
        (lambda x: ls.separability(x, x[:, 0] > 0), "N x 2"),
    ],
)
def test_bad_input_is_refused(compute, reason):
    with pytest.raises(ValueError, match=reason):
        compute(related(7)[0])


@pytest.mark.parametrize("shape", [(20_000, 6), (30, 40_000)])
def test_memory_follows_the_smaller_side(shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    tracemalloc.start()
    for measure in (
        ls.cka,
        lambda a, b: ls.svcca(a, b, max_components=5),
        lambda a, _: ls.twonn(a),
    ):
        assert measure(x, x) > 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * max(shape) ** 2 / 20


@pytest.mark.parametrize("center", ["features", "tokens"])
@pytest.mark.parametrize("offset, scale", [(0, 1), (1e4, 1), (0, 1e-25)])
def test_token_covariance(center, offset, scale):
    tokens = (np.random.default_rng(0).standard_normal((9, 7, 40)) * scale + offset).astype(
        np.float32
    )
    expected = reference.token_covariance(tokens, center)
    np.testing.assert_allclose(
        ls.token_covariance(tokens, center), expected, atol=1e-6 * expected.max()
    )
    assert ls.token_coupling(expected) == pytest.approx(reference.coupling(expected))


def test_coupling_of_independent_tokens():
    tokens = np.random.default_rng(0).standard_normal((1000, 197, 384), np.float32)
    assert ls.token_coupling(ls.token_covariance(tokens[0])) == pytest.approx(0.889, abs=0.002)
    assert ls.token_coupling(ls.token_covariance(tokens)) == pytest.approx(0.203, abs=0.002)


def test_spectrum():
    x = related(8)[1]
    p = np.linalg.eigvalsh(np.cov(x.astype(np.float64).T))
    p /= p.sum()
    found = {row["statistic"]: row["value"] for row in spectrum.measure(View({"x": x}))}
    expected = {
        "entropy": -(p * np.log(p)).sum(),
        "effective_rank": reference.effective_rank(x),
        "participation_ratio": 1 / (p**2).sum(),
        "stable_rank": 1 / p.max(),
        "anisotropy": p.max(),
        "flatness": np.exp(np.log(p).mean()) / p.mean(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert ls.participation_ratio(x) == pytest.approx(expected["participation_ratio"], rel=1e-6)


@pytest.mark.parametrize("metric", ["twonn", "mle", "gride"])
@pytest.mark.parametrize("copies", [1, 3])
def test_near_duplicates_count_once(metric, copies):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 10))
    twins = np.tile(x[:100], (copies, 1))
    found = ls.measure(np.vstack([x, twins + 1e-6 * rng.normal(size=twins.shape)]), metric).iloc[0]
    assert found["value"] == pytest.approx(ls.measure(x, metric)["value"][0], rel=1e-4)
    assert found["note"] == f"{100 * copies} nearly repeated rows dropped"


def test_participation_ratio_has_one_meaning():
    x = np.random.default_rng(0).normal(size=(200, 30))
    x[0] *= 1000
    with pytest.warns(RuntimeWarning, match="1 outlier"):
        assert ls.participation_ratio(x) == pytest.approx(
            ls.measure(x, "participation_ratio")["value"][0]
        )
    assert ls.participation_ratio(x, outliers=True) < 1.1

import numpy as np
import pytest
import torch

from layerscope.models.lanczos import Lanczos, VectorFile, dot

SPECTRA = {
    "one far above the rest": np.r_[1e4, 30, 20, np.linspace(-1, 1, 197)],
    "the largest in size is negative": np.r_[-500, 9, 7, 5, np.linspace(-1, 1, 196)],
    "a power law": 1 / np.arange(1, 201),
    "rank two": np.r_[3, 2, np.zeros(48)],
    "zero": np.zeros(20),
    "all equal": np.ones(20),
    "fewer than the steps": np.array([4.0, 3, -1, 2]),
}


def process(spectrum, basis=None, seed=0):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=[len(spectrum)] * 2))[0]
    matrix = torch.tensor(rotation * spectrum @ rotation.T, dtype=torch.float32)
    lanczos = Lanczos(
        lambda x, total: total.addmv_(matrix, x), lambda: torch.zeros(len(matrix)), seed, basis
    )
    return matrix, lanczos


@pytest.mark.parametrize("in_memory", [1, 2**28])
@pytest.mark.parametrize("name", SPECTRA)
def test_the_largest_eigenvalues_are_found_once_each(name, in_memory, monkeypatch):
    monkeypatch.setattr("layerscope.models.lanczos.MOST_BYTES_IN_MEMORY", in_memory)
    monkeypatch.setattr("layerscope.models.lanczos.PIECE", 64)
    with VectorFile() as basis:
        matrix, lanczos = process(SPECTRA[name], basis)
        lanczos.quadrature(12)
        lanczos.store_eigenvectors(3)
        vectors = torch.stack(
            [each.clone() for each in basis.read_each_into(torch.zeros(len(matrix)))]
        )
    expected = np.diag(np.sort(SPECTRA[name])[::-1][:3])
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(3), atol=1e-4)
    np.testing.assert_allclose(vectors @ matrix @ vectors.T, expected, rtol=1e-3, atol=5e-3)


@pytest.mark.parametrize("name", SPECTRA)
def test_the_quadrature_has_the_moments_of_its_probe(name):
    matrix, lanczos = process(SPECTRA[name])
    probe = lanczos.vector.double().clone()
    nodes, weights = lanczos.quadrature(12)
    for power in range(4):
        expected = probe @ matrix.double().matrix_power(power) @ probe
        assert nodes**power @ weights == pytest.approx(expected.item(), rel=1e-3, abs=1e-6)


def test_a_long_dot_product_keeps_its_digits():
    x = torch.full((30_000_000,), 0.1)
    assert dot(x, x) == pytest.approx(300_000, rel=2e-6)

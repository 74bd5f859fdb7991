"""A part of `make bench ARGS=coverage`: intervals on sets drawn from real activations."""

import pandas as pd
import pytest
from support import ROOT


@pytest.mark.calibration
def test_intervals_cover_on_real_sentences(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import coverage

    metrics = ["cka", "procrustes", "twonn", "spectrum"]
    rows = pd.concat(coverage.trial("MiniLM, mean", 250, seed, metrics) for seed in range(200))
    for found in (coverage.cells(rows), coverage.cells(coverage.differences(rows))):
        assert found["withheld"].mean() <= 0.05
        assert found.groupby("statistic")["covered"].mean().min() >= 0.90
        assert 0.93 <= found["covered"].mean() <= 0.98

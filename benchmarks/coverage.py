"""How often a 95% interval covers the estimator's mean: 200 seeded trials at 1000 x 384."""

from collections import defaultdict

import numpy as np
from joblib import Parallel, delayed

from benchmarks.timing import header, line
from layerscope.metrics import cka, svcca, twonn
from layerscope.metrics.interface.view import View

TRIALS, SHAPE = 200, (1000, 384)
SPECTRA = {"flat spectrum": 0, "variances 1/i": 0.5, "variances 1/i^2.6": 1.3}
SIMILARITIES = (0, 0.3, 0.95)


def trial(seed):
    rng, found = np.random.default_rng(seed), {}
    for spectrum, power in SPECTRA.items():
        x, *noise = rng.standard_normal((4, *SHAPE)) * np.arange(1, SHAPE[1] + 1) ** -float(power)
        others = {
            f"{spectrum}, correlation {r}": r * x + (1 - r * r) ** 0.5 * z
            for r, z in zip(SIMILARITIES, noise, strict=True)
        }
        view = View({"x": x} | others)
        for row in (*cka.measure(view), *svcca.measure(view, 0.99, 50)):
            if row["layer_a"] == "x" != row["layer_b"] and row["statistic"] != "cka_debiased":
                found[row["statistic"], row["layer_b"]] = [
                    row[key] for key in ("value", "low", "high", "chance")
                ]
    for dimension in (2, 10, 30):
        basis = np.linalg.qr(rng.standard_normal((SHAPE[1], dimension)))[0]
        found["twonn", f"dimension {dimension}"] = twonn.estimate(
            rng.standard_normal((SHAPE[0], dimension)) @ basis.T
        )[:4]
    return found


def coverage():
    cases = defaultdict(list)
    for found in Parallel(-1)(delayed(trial)(seed) for seed in range(TRIALS)):
        for case, numbers in found.items():
            cases[case].append(numbers)
    header("Statistic", "Data", "Mean", "Stated chance", "Covered")
    for case, numbers in sorted(cases.items()):
        value, low, high, chance = np.array(numbers).T
        line(
            *case,
            f"{value.mean():.3f}",
            f"{chance.mean():.3f}",
            f"{np.mean((low <= value.mean()) & (value.mean() <= high)):.1%}",
        )

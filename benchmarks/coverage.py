"""How often a 95% interval contains the estimator's mean, on sets drawn from real activations."""

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import layerscope as ls
from benchmarks.populations import HELD_OUT, KEPT, NAMES, population
from benchmarks.timing import header, line
from layerscope.numerics.intervals import mean_of_samples
from layerscope.reporting.paired import Perturbation, bounds

TRIALS, SAMPLES = 400, (250, 1000)
METRICS = {
    **{name: {} for name in ("cka", "rbf_cka", "rsa", "procrustes", "svcca", "pwcca")},
    **{name: {} for name in ("mutual_knn", "twonn", "mle", "gride", "dimension_scale")},
    **{name: {} for name in ("spectrum", "participation_ratio", "semantic")},
    "separability": {"permutations": 1},
}
ONLY_SMALL = "separability", "dimension_scale"
"""These are left out at the larger size, where they would take a quarter of the time."""
CELL = ["statistic", "population", "samples", "layer"]


def own_metric(x):
    """As a user might write one: the mean cosine between two samples."""
    return float(np.square((x / np.linalg.norm(x, axis=1, keepdims=True)).mean(axis=0)).sum())


def mean_over_samples(layers):
    """The metrics that run the model average a value of each sample, as this does with length."""
    return pd.DataFrame(
        {"layer": name, "statistic": "mean_over_samples"}
        | mean_of_samples(np.linalg.norm(x, axis=1))._asdict()
        for name, x in layers.items()
    )


def trial(name, samples, seed, metrics):
    layers, labels = population(name)
    drawn = np.random.default_rng(seed).permutation(len(labels))[:samples]
    layers, labels = {layer: x[drawn] for layer, x in layers.items()}, labels[drawn]
    tables = [ls.measure(layers, own_metric), mean_over_samples(layers)]
    for metric in metrics:
        table = ls.measure(layers, metric, labels=labels, **METRICS[metric])
        if "layer_a" in table:
            table = table[table["layer_a"] < table["layer_b"]]
            table = table.assign(layer=table["layer_a"] + " and " + table["layer_b"])
        if metric == "dimension_scale":
            table["layer"] += " in parts: " + table.groupby("layer").cumcount().astype(str)
        if metric == "spectrum":
            table = table[table["statistic"] != "variance_share"]
            table = table.replace({"participation_ratio": "participation_ratio of spectrum"})
        tables.append(table)
    rows = pd.concat(tables)[["statistic", "layer", "value", "low", "high", "error_pattern"]]
    return rows.assign(population=name, samples=samples, trial=seed)


def measured(name, samples):
    metrics = [each for each in METRICS if samples == SAMPLES[0] or each not in ONLY_SMALL]
    trials = (delayed(trial)(name, samples, seed, metrics) for seed in range(TRIALS))
    return pd.concat(Parallel(-1)(trials))


def differences(rows):
    """In each trial, a statistic of the first layer or pair minus that of the second."""
    parts = []
    for _, own in rows.groupby(CELL[:3]):
        a, b = (own[own["layer"] == layer] for layer in own["layer"].unique()[:2])
        draws = Perturbation().draws
        value, low, high = bounds(draws(a) - draws(b))
        parts.append(a.assign(value=value, low=low, high=high))
    return pd.concat(parts)


def cells(rows):
    """The share of each cell's intervals that cover, and the share of its trials without one."""

    def shares(cell):
        # Sets from a finite population vary less, so the intervals are narrowed to match.
        name, samples = cell.name[1:3]
        narrowing = np.sqrt(1 - samples / len(population(name)[1]))
        error, given = cell["value"].mean() - cell["value"], cell["low"].notna()
        below, above = ((cell[end] - cell["value"]) * narrowing for end in ("low", "high"))
        covered = error.between(below, above)[given].mean()
        return pd.Series({"covered": covered, "withheld": 1 - given.mean()})

    return rows.groupby(CELL, sort=False)[["value", "low", "high"]].apply(shares).reset_index()


def show(rows):
    found, paired = cells(rows), cells(differences(rows))
    found.to_csv(KEPT / "coverage.csv", index=False)
    header("Statistic", "Mean", "Lowest cell", "Cells under 90%", "Held out", "Withheld", "Paired")
    for statistic, own in found.groupby("statistic", sort=False):
        covered, held_out = own["covered"], own[own["population"] == HELD_OUT]["covered"]
        withheld = own[own["samples"] == SAMPLES[-1]]["withheld"]
        line(
            f"`{statistic}`",
            f"{covered.mean():.1%}",
            f"{covered.min():.1%}",
            f"{(covered < 0.9).sum()} of {covered.count()}",
            f"{held_out.mean():.1%} (lowest {held_out.min():.1%})",
            f"{withheld.mean():.1%}" if len(withheld) else "",
            f"{paired[paired['statistic'] == statistic]['covered'].mean():.1%}",
        )
    print(f"\nEach cell is in {KEPT / 'coverage.csv'}.")


def coverage():
    for name in NAMES:
        population(name)
    show(pd.concat(measured(name, samples) for samples in SAMPLES for name in NAMES))

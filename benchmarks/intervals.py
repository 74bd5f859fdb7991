"""What intervals and chance levels add to a metric's time, on real layers."""

import numpy as np
from support import snakemake, write_config

from benchmarks.layers import real
from benchmarks.metrics import table_of
from benchmarks.timing import cost, header, line, ratio, scratch

DIMENSIONS = ["twonn", "dimension_scale", "mle", "gride"]
OPTIONAL = ["cka", "svcca", "pwcca", "procrustes", *DIMENSIONS, "spectrum", "semantic"]
"""The other metrics always give their intervals."""
CHECKPOINTS = 3


def table_through_snakemake(metric, intervals):
    with scratch() as folder:
        layers, labels = real()
        for step in range(CHECKPOINTS):
            np.savez(f"step_{step}.npz", label=labels, **layers)
        run = {"activations": "*.npz", "metrics": [metric], "intervals": intervals}
        write_config(folder, {"run": run})
        snakemake(folder, "results/run/activations/seed_0/part_0.json")
        return cost(lambda: snakemake(folder, f"results/run/metrics/{metric}.csv"), 0)


def intervals():
    header("Metric", "Values alone", "With intervals and chance", "Ratio", "Through Snakemake")
    layers, labels = real()
    for metric in OPTIONAL:
        plain, full = (cost(lambda: table_of(metric, layers, labels, on)) for on in (False, True))
        without, with_them = (table_through_snakemake(metric, on) for on in (False, True))
        line(f"`{metric}`", plain, full, ratio(full, plain), ratio(with_them, without))

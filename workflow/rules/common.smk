"""The grammar of output paths, and what all rules share.

results/<run>/run.json                                   the checked run
results/<run>/checkpoints/<key>/seed_<seed>.json         lists a seed's checkpoints
results/<run>/activations/seed_<seed>/part_<part>.json   lists one job's HDF5 files
results/<run>/metrics/<metric>.csv
results/<run>/figures/<figure>.<format>
results/compare/<run>--<run>/...

Snakemake deletes a job's declared outputs before it starts. So checkpoints and HDF5 files are
not declared: a manifest that lists them is. Each rule has one parameter, `job`, that holds its
settings and the fingerprint of its code.
"""

import re

from layerscope.config.catalog import COMPARISONS, FIGURES, METRICS
from layerscope.files import canonical
from layerscope.planning.run import stage
from layerscope.planning.sizing import threads as sized

ENVIRONMENT = str(ROOT / "envs/layerscope.yaml")


def one_of(names):
    return "|".join(map(re.escape, names)) or "(?!)"


def metrics_that_read(source):
    return one_of(name for name, metric in METRICS.items() if metric.reads == source)


def for_run(get):
    """An input or parameter that `get` takes from the run's plan and the wildcards."""
    return lambda wildcards: get(plan[wildcards.run], wildcards)


def job(get):
    return for_run(lambda run, wildcards: canonical(get(run, wildcards)))


def threads_for(kind):
    return for_run(lambda run, _: sized(run, kind, workflow.global_resources["_cores"].value or 8))


wildcard_constraints:
    run=one_of(plan.runs),
    pair=one_of(plan.pairs),
    seed=r"\d+",
    part=r"\d+",
    key="[0-9a-f]+",
    format="png|pdf|svg",

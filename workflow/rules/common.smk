# The grammar of output paths, and what all rules share.
#
#   results/<run>/run.json                                   the checked run and its probe set
#   results/<run>/checkpoints/<key>/seed_<seed>.json         lists a seed's checkpoints
#   results/<run>/activations/seed_<seed>/part_<part>.json   lists one job's HDF5 files
#   results/<run>/metrics/<metric>.csv
#   results/<run>/figures/<figure>.<format>
#   results/compare/<run>--<run>/...
#
# Snakemake deletes a job's declared outputs before it starts. So checkpoints and HDF5 files are
# not declared: a manifest that lists them is.
#
# No input is `ancient`. Snakemake skips its checks on all that follows a job that must rerun,
# so behind an ancient input a changed setting would go unnoticed.

import re

from layerscope.config.catalog import COMPARISONS, FIGURES, METRICS
from layerscope.planning.sizing import Machine, local_gpus

ENVIRONMENT = str(ROOT / "envs/layerscope.yaml")

# Without a limit on the resource `gpu`, Snakemake would start every job on the same one.
if "gpu" not in workflow.global_resources:
    workflow.register_resource("gpu", local_gpus())
MACHINE = Machine(
    workflow.global_resources["_cores"].value or 8, workflow.global_resources["gpu"].value
)


def one_of(names):
    return "|".join(map(re.escape, names)) or "(?!)"


def metrics_that_read(source):
    return one_of(name for name, metric in METRICS.items() if metric.reads == source)


def for_run(get):
    """An input or parameter that `get` takes from the run's plan and the wildcards."""
    return lambda wildcards: get(plan[wildcards.run], wildcards)


def job(get):
    """A rule's parameters: the job that `get` makes of the wildcards, and the key that reruns it."""
    return {"job": get, "key": lambda wildcards: get(wildcards).key}


def threads_for(kind):
    return for_run(lambda run, _: MACHINE.threads_for(run, kind))


def gpus_for(kind):
    return for_run(lambda run, _: int(MACHINE.gpus_for(run.run, kind)))


wildcard_constraints:
    run=one_of(plan.runs),
    pair=one_of(plan.pairs),
    seed=r"\d+",
    part=r"\d+",
    key="[0-9a-f]+",
    format="png|pdf|svg",

# The grammar of output paths, and what all rules share.
#
#   results/<run>/run.json                                   the checked run and its layers
#   results/<run>/checkpoints/<key>/seed_<seed>.json         lists a seed's checkpoints
#   results/<run>/activations/seed_<seed>/part_<part>.json   lists one job's HDF5 files
#   results/<run>/metrics/<metric>.csv
#   results/<run>/answers.csv, findings.csv
#   results/<run>/figures/<figure>.<format>
#   results/compare/<run>--<run>/...                         of a pair, or of a whole group
#
# Snakemake deletes a job's declared outputs before it starts. So checkpoints and HDF5 files are
# not declared: a manifest that lists them is.
#
# Receipts decide which jobs are out of date (see `layerscope.storage.receipts`). No input is
# `ancient`, because Snakemake would then not pass that on to the jobs that follow.

import re

from layerscope.metrics.interface.catalog import METRICS
from layerscope.pipeline.planning.sizing import Machine, local_gpus

ENVIRONMENT = str(ROOT / "envs/layerscope.yaml")

# Without a limit on the resource `gpu`, Snakemake would start every job on the same one.
if "gpu" not in workflow.global_resources:
    workflow.register_resource("gpu", local_gpus())
MACHINE = Machine(
    workflow.global_resources["_cores"].value or 8, workflow.global_resources["gpu"].value
)


def one_of(names):
    return "|".join(map(re.escape, names)) or "(?!)"


def metrics_of_kind(*kinds):
    """A user's own metrics count as metrics of layers."""
    declared = METRICS | {each.name: each for each, _ in plan.study.known_figures.values()}
    return one_of(name for name, metric in declared.items() if metric.kind in kinds)


def for_run(get):
    """A value that `get` takes from the run's plan and the wildcards."""
    return lambda wildcards: get(plan[wildcards.run], wildcards)


def inputs_of(get):
    """The inputs of the job that `get` makes of the wildcards. If it is out of date, it will run."""
    return lambda wildcards: launch.inputs(get(wildcards), workflow.dag)


def planned_job(wildcards, output):
    return launch.jobs[output[0]]


def threads_for(kind):
    return for_run(lambda run, _: MACHINE.threads_for(run, kind))


def gpus_for(kind):
    return for_run(lambda run, _: int(MACHINE.gpus_for(run.run, kind)))


wildcard_constraints:
    run=one_of(plan.runs),
    group=one_of(plan.comparisons),
    seed=r"\d+",
    part=r"\d+",
    key="[0-9a-f]+",
    format="png|pdf|svg",

# data -> train -> extract -> one table per metric -> figures, findings and a report

import sys
from pathlib import Path

from snakemake.utils import min_version

min_version("9.27")

ROOT = Path(workflow.basedir)
# From a checkout, the library need not be installed.
sys.path.insert(0, str(ROOT / "src"))

from layerscope.pipeline.planning.ending import after_failure, after_success
from layerscope.pipeline.planning.launch import prefer_in_jobs, start

prefer_in_jobs(ROOT / "src")
launch = start(
    default=ROOT / "config/config.yaml",
    files=workflow.overwrite_configfiles,
    overrides=workflow.config_settings.config,
    is_launcher=workflow.is_main_process,
    dry_run=workflow.output_settings.dryrun,
)
plan = launch.plan


report: "workflow/captions/study.rst"


include: "workflow/rules/common.smk"
include: "workflow/rules/prepare.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/extract.smk"
include: "workflow/rules/measure.smk"
include: "workflow/rules/compare.smk"
include: "workflow/rules/present.smk"


rule all:
    default_target: True
    input:
        plan.targets(),


onstart:
    launch.on_start(workflow.dag, workflow.dag_settings)
    launch.warm_up(workflow.local_exec and not workflow.deployment_settings.deployment_method)


onsuccess:
    after_success(launch)


onerror:
    after_failure(launch)

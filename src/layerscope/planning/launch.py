"""What the Snakefile does before Snakemake builds its graph."""

import shlex
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from layerscope import locking
from layerscope.config.loading import load_study
from layerscope.errors import InputError
from layerscope.files import manifest_holds, read_json
from layerscope.jobs import failures
from layerscope.planning.code import fingerprint
from layerscope.planning.run import RESULTS, RunPlan
from layerscope.planning.study import StudyPlan

STARTED = time.time()
LOGS = RESULTS / "logs"


def training_code() -> str:
    return fingerprint("layerscope.training.loop", "layerscope.stages.decode")


def launch(
    default: Path, files: list[Path], overrides: dict[str, Any], is_launcher: bool, dry_run: bool
) -> StudyPlan:
    """Read and check the config. A mistake ends the process with one message."""
    try:
        plan = StudyPlan(load_study(default, files, overrides))
        if not is_launcher:  # a cluster job reads the Snakefile again
            return plan
        alone = locking.take_over()
        if not (alone or dry_run):
            raise InputError(
                "another run is at work in this folder. Wait for it, or stop it, and run again."
            )
        plan.check_inputs()
        if alone:
            forget_stale(plan, _is_unknown_to_snakemake())
    except InputError as error:
        sys.exit(f"Error: {error}")
    for run in plan.runs.values():
        for notice in notices(run):
            print(f"{run.name}: {notice}", file=sys.stderr)
    return plan


def _is_unknown_to_snakemake() -> bool:
    """Whether the results came without Snakemake's record of their settings, as when moved."""
    ours, theirs = RESULTS / ".origin", locking.STATE / "origin"
    return not (ours.exists() and theirs.exists() and ours.read_text() == theirs.read_text())


def forget_stale(plan: StudyPlan, everything: bool) -> None:
    """Remove manifests that cannot be trusted, so that their jobs run and check file by file."""
    for run in plan.runs.values():
        for manifest in map(Path, run.description + run.trained() + run.extracted):
            if not manifest_holds(manifest):
                manifest.unlink(missing_ok=True)
    if everything:
        for pattern in (
            "*/run.json",
            "*/cache/decoded/*.json",
            "*/activations/*/part_*.json",
            "*/checkpoints/*/seed_*.json",
        ):
            for manifest in RESULTS.glob(pattern):
                manifest.unlink()
        RESULTS.mkdir(exist_ok=True)
        origin = uuid.uuid4().hex
        for mark in (RESULTS / ".origin", locking.STATE / "origin"):
            mark.write_text(origin)


def notices(run: RunPlan) -> list[str]:
    found = []
    if left_out := run.brought[1]:
        found.append(f"left out {', '.join(left_out)}, for want of a number in the name.")
    manifests = [read_json(path) for path in map(Path, run.trained()) if path.exists()]
    if any(
        record["code"] != training_code()
        for manifest in manifests
        for record in manifest["records"]
    ):
        folder, aside = (
            shlex.quote(f"{run.training_folder}{end}")
            for end in ("", time.strftime(".%Y%m%d-%H%M%S"))
        )
        found.append(
            "the training code has changed since these checkpoints were made. They are kept and "
            f"used. To retrain, run `mv {folder} {aside}` and then this command again."
        )
    return found


def report_failures() -> None:
    for cause in failures(LOGS, STARTED):
        print(f"Error in {cause}", file=sys.stderr)

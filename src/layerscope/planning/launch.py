"""What the Snakefile does before Snakemake builds its graph."""

import logging
import os
import shlex
import shutil
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from layerscope import locking
from layerscope.config.loading import load_study
from layerscope.errors import InputError
from layerscope.files import CURRENT_METRICS, manifest_holds, read_json, write_json
from layerscope.jobs import DISK_FULL, NO_ROOM, failures
from layerscope.planning.run import RESULTS, RunPlan, training_code
from layerscope.planning.study import StudyPlan

STARTED = time.time()
LOGS = RESULTS / "logs"


def prefer_in_jobs(source: Path) -> None:
    """Have jobs run this checkout's code, whatever is installed. Under conda, Snakemake drops
    PYTHONPATH and hands the launcher's path to every script itself."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(source), os.getenv("PYTHONPATH")]))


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
        for run in plan.runs.values() if alone else ():
            forget_absent_seeds(run)
            recheck_if_in_doubt(run)
            if not dry_run:
                write_json(run.folder / CURRENT_METRICS, run.metrics)
    except OSError as error:
        sys.exit(f"Error: {DISK_FULL if error.errno in NO_ROOM else error}")
    except InputError as error:
        sys.exit(f"Error: {error}")
    hide_exit_status()
    for run in plan.runs.values():
        for notice in notices(run):
            print(f"{run.name}: {notice}", file=sys.stderr)
    return plan


def recheck_if_in_doubt(run: RunPlan) -> None:
    """Snakemake does not see the files behind a manifest, and it trusts results that its record
    does not describe, such as moved or restored ones. So each launch leaves the same mark with
    both. Jobs that recheck keep all that is current."""
    marks = locking.STATE / "launches" / run.name, run.folder / "cache/launch"
    known = all(path.exists() for path in (*marks, run.recheck))
    known = known and read_json(marks[0]) == read_json(marks[1])
    manifests = [Path(name) for name in run.description + run.extracted]
    present = [manifest for manifest in manifests if manifest.exists()]
    mark = uuid.uuid4().hex
    if not known or not all(map(manifest_holds, present)):
        write_json(run.recheck, mark)
    for path in marks:
        write_json(path, mark)


def forget_absent_seeds(run: RunPlan) -> None:
    """A seed's list of checkpoints stands beside their folder, and stays if that is moved away."""
    for seed in run.seeds:
        for manifest in run.trained(seed):
            if not run.is_trained(seed):
                Path(manifest).unlink(missing_ok=True)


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


def hide_exit_status() -> None:
    """A job that fails names its cause. Snakemake would add a traceback of its own to that."""
    logging.getLogger("snakemake.logging").addFilter(
        lambda record: "returned non-zero exit status 1." not in str(record.msg)
    )


def report_failures() -> None:
    # On a disk without room, the logs cannot say so.
    full = shutil.disk_usage(".").free < 2**20
    for cause in [f"this folder: {DISK_FULL}"] if full else failures(LOGS, STARTED):
        print(f"Error in {cause}", file=sys.stderr)
    if (RESULTS / "report.html").exists():
        print(f"{RESULTS / 'report.html'} is from an earlier run.", file=sys.stderr)


def report_success() -> None:
    page = RESULTS / "report.html"
    if page.exists() and page.stat().st_mtime >= STARTED:
        print(f"Done. Open {page.resolve()}", file=sys.stderr)

"""What the Snakefile does before Snakemake builds its graph, and before the first job starts."""

import atexit
import gc
import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from layerscope.errors import InputError
from layerscope.pipeline import events, warm_start
from layerscope.pipeline.config.loading import load_study
from layerscope.pipeline.jobs import DISK_FULL, NO_ROOM, Job
from layerscope.pipeline.planning.libraries import needed_by
from layerscope.pipeline.planning.run import RunPlan, training_code
from layerscope.pipeline.planning.study import StudyPlan
from layerscope.storage import locking, receipts
from layerscope.storage.files import read_json
from layerscope.storage.hashes import file_hashes


@dataclass
class Launch:
    """Tells Snakemake which jobs must run, since its own record sees no content and no code."""

    plan: StudyPlan
    is_launcher: bool = True
    """A job on a cluster reads the Snakefile again, and decides nothing."""
    jobs: dict[str, Job] = field(default_factory=dict)
    """By output."""
    outdated: set[str] = field(default_factory=set)
    running: list[str] = field(default_factory=list)
    """The outputs that this command makes."""

    def consider(self, job: Job) -> None:
        if job.output not in self.jobs:
            self.jobs[job.output] = job
            if self.is_launcher and (
                self.outdated.intersection(job.inputs) or not job.is_current()
            ):
                self.outdated.add(job.output)

    def review(self) -> None:
        """Find the tables that are out of date, whichever targets were asked for."""
        for job in self.plan.table_jobs():
            self.consider(job)

    def inputs(self, job: Job, dag: Any) -> list[str]:
        """The job's inputs. If it is out of date, Snakemake's graph is told to run it."""
        self.consider(job)
        if job.output not in self.outdated:  # waiting for a job that reruns would rerun it too
            return list(job.inputs)
        dag.forcefiles.add(job.output)
        return [*job.inputs, *job.after]

    def mark_tables(self) -> None:
        """A table that is out of date, or has left the config, is hidden from `layerscope.load`."""
        planned = [output for output in self.jobs if output.endswith(".csv")]
        for run in self.plan.runs.values():
            planned += map(str, run.folder.glob("metrics/*.csv"))
        for table in planned:
            receipts.mark_outdated(Path(table), table in self.outdated or table not in self.jobs)

    def begin(self, outputs: Iterable[str], forced: Iterable[str] = ()) -> None:
        """Before these jobs run. One that the user forced, or whose output the user deleted,
        reuses none of its earlier work."""
        afresh = set(forced)
        for run in self.plan.runs.values():
            if run.run.train:
                run.training.set_up()
            set_aside_other_series(run)
        for name in outputs:
            output = Path(name)
            if name in afresh or (receipts.was_finished(output) and not output.exists()):
                for part in self.jobs[name].parts:
                    receipts.forget(Path(part))
            receipts.withdraw(output)

    def on_start(self, dag: Any, settings: Any) -> None:
        """`settings` are the user's own requests, which the graph has mixed with ours."""
        named = {*settings.forcerun, *(settings.targets if settings.forcetargets else ())}
        named |= {os.path.relpath(name) for name in named}
        rules = {str(job.output[0]): job.rule.name for job in dag.needrun_jobs() if job.output}
        forced = (name for name in rules if settings.forceall or {name, rules[name]} & named)
        try:
            self.begin(rules, forced)
        except OSError as error:
            sys.exit(_explained(error))
        self.running = list(rules)
        events.send("plan", {name: self.jobs[name].stage for name in rules})

    def warm_up(self, jobs_run_here: bool) -> None:
        """Jobs on a cluster or in an environment of their own cannot be forks of a process here."""
        os.environ.pop(warm_start.ADDRESS, None)
        if jobs_run_here and sys.platform == "linux":
            jobs = map(self.jobs.__getitem__, self.running)
            stages = {job.stage for job in jobs if not job.runs_users_code}
            runs = [each.run for each in self.plan.runs.values()]
            warm_start.start_server(needed_by(stages, runs))


def prefer_in_jobs(source: Path) -> None:
    """Have jobs run this checkout's code, whatever is installed. Under conda, Snakemake drops
    PYTHONPATH and hands the launcher's path to every script itself."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(source), os.getenv("PYTHONPATH")]))


def start(
    default: Path, files: list[Path], overrides: dict[str, Any], is_launcher: bool, dry_run: bool
) -> Launch:
    """Read and check the config. A mistake ends the process with one message."""
    atexit.register(gc.freeze)  # skips the slow garbage collection at exit
    try:
        launch = Launch(StudyPlan(load_study(default, files, overrides)), is_launcher)
        if not is_launcher:
            return launch
        if not (dry_run or locking.take_over()):
            raise InputError(
                "another run is in progress in this folder. Wait for it, or stop it, and run again."
            )
        launch.plan.check_inputs()
        launch.review()
        if not dry_run:
            launch.mark_tables()
    except (OSError, InputError) as error:
        sys.exit(_explained(error))
    hide_job_tracebacks()
    for run in launch.plan.runs.values():
        for notice in notices(run):
            events.say("notice", f"{run.name}: {notice}")
    events.send("study", [str(part.folder) for part in launch.plan.parts])
    return launch


def _explained(error: Exception) -> str:
    return f"Error: {DISK_FULL if getattr(error, 'errno', None) in NO_ROOM else error}"


def set_aside_other_series(run: RunPlan) -> None:
    """Leave only this series in `activations/`. The rest is moved and not deleted, because the
    checkpoints that it came from may be gone."""
    current = {*run.extracted, *(file for files in run.activation_files.values() for file in files)}
    for file in sorted(run.folder.glob("activations/seed_*/*")):
        if str(file) in current:
            continue
        if re.fullmatch(r"part_\d+\.json", file.name):
            file.unlink()
        elif re.fullmatch(r"(model|(epoch|step)_\d+)\.h5", file.name):
            name = f"{file.stem}-{file_hashes([file])[0][:8]}.h5"
            aside = run.folder / "set_aside" / file.parent.name / name
            aside.parent.mkdir(parents=True, exist_ok=True)
            file.rename(aside)
            events.say("notice", f"{run.name}: {file.name} has left the series. It is now {aside}.")


def notices(run: RunPlan) -> list[str]:
    found = []
    if left_out := run.user_series[1]:
        found.append(f"left out {', '.join(left_out)}, because the name has no number.")
    if run.run.train and run.training.inherited:
        found.append(
            f"{run.training.inherited} has this same training. Its checkpoints are reused."
        )
    manifests = [read_json(path) for path in map(Path, run.trained()) if path.exists()]
    doubts = []
    if any(record["code"] != training_code() for each in manifests for record in each["records"]):
        doubts.append("the training code has changed since these checkpoints were made")
    if run.run.train and run.training.start_is_unknown:
        doubts.append("it is not known whether the model's local weights have changed since")
    if doubts:
        folder, aside = (
            shlex.quote(f"{run.training.folder}{end}")
            for end in ("", time.strftime(".%Y%m%d-%H%M%S"))
        )
        found.append(
            f"{', and '.join(doubts)}. The checkpoints are kept and used. To retrain, run "
            f"`mv {folder} {aside}` and then this command again."
        )
    return found


def hide_job_tracebacks() -> None:
    """A job that fails names its cause. Snakemake would add a traceback of its own runner."""
    logging.getLogger("snakemake.logging").addFilter(
        lambda record: getattr(record, "exception", None) != "RuleException"
    )

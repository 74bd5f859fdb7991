"""What the Snakefile does once the jobs have ended."""

import shutil
import threading
import time
from contextlib import suppress

from layerscope.pipeline import events, jobs
from layerscope.pipeline.planning.launch import Launch
from layerscope.pipeline.planning.report import PAGE, report_job
from layerscope.pipeline.planning.run_files import RESULTS
from layerscope.pipeline.planning.study import StudyPlan

STARTED = time.time()
LOGS = RESULTS / "logs"


def after_success(launch: Launch) -> None:
    _cancel_timers()
    if str(PAGE) in launch.running:
        events.say("done", f"Done. Open {PAGE.resolve()}")


def after_failure(launch: Launch) -> None:
    _cancel_timers()
    # On a disk without room, the logs cannot say so.
    full = shutil.disk_usage(".").free < 2**20
    causes = [f"this folder: {jobs.DISK_FULL}"] if full else jobs.failures(LOGS, STARTED)
    for cause in causes:
        events.say("error", f"Error in {cause}")
    if (
        causes
        and not full
        and str(PAGE) in launch.running
        and _report_the_rest(launch.plan, causes)
    ):
        events.say("error", f"What did not fail is in {PAGE.resolve()}")
    elif PAGE.exists():
        events.say("error", f"{PAGE} is from an earlier run.")


def _cancel_timers() -> None:
    """Python would wait up to a second for those that the scheduler has left running."""
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer) and "snakemake" in thread.function.__module__:
            thread.cancel()


def _report_the_rest(plan: StudyPlan, causes: list[str]) -> bool:
    """Snakemake runs no job whose inputs failed, so the launcher writes this report itself.

    One that has only Snakemake installed cannot.
    """
    now = Launch(plan)
    now.review()
    for drawing in (each for part in plan.parts for each in part.drawings.values()):
        now.consider(plan.figure_job(drawing, "png"))
    with suppress(ImportError, SystemExit):
        job = report_job(plan.parts, lambda file: file not in now.outdated, causes)
        jobs.run(job, str(LOGS / "report.log"))
        return True
    return False

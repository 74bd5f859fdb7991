"""How the launcher and its jobs speak to `layerscope run`: marked lines on standard error.

Under plain `snakemake` nobody listens, and messages are printed as they are.
"""

import json
import os
import sys
from functools import partialmethod
from typing import Any

LISTENING = "LAYERSCOPE_EVENTS"
MARK = "@layerscope "
PROGRESS = "@progress "


def is_heard() -> bool:
    # A cluster's jobs inherit the environment, but write to logs of their own.
    return LISTENING in os.environ and os.environ[LISTENING] == os.getenv("SLURM_JOB_ID", "")


def listening() -> dict[str, str]:
    """The environment in which events are sent."""
    return os.environ | {LISTENING: os.getenv("SLURM_JOB_ID", "")}


def send(kind: str, content: Any) -> None:
    if is_heard():
        sys.stderr.write(f"{MARK}{json.dumps([kind, content])}\n")


def say(kind: str, text: str) -> None:
    """A `notice`, an `error` or a `done` that the user should see in either case."""
    if is_heard():
        send(kind, text)
    else:
        print(text, file=sys.stderr)


def send_progress_of(output: str) -> None:
    """Turn this job's progress bars into events, and those of the processes that it starts."""
    if is_heard():
        from tqdm import tqdm

        form = f"{PROGRESS}{output} {{n}} {{total}} {{desc}}{{postfix}}\n"
        os.environ["TQDM_BAR_FORMAT"] = form  # tqdm reads this only when it is first imported
        tqdm.__init__ = partialmethod(tqdm.__init__, bar_format=form)


def read(line: str) -> tuple[str, Any] | None:
    if MARK in line:
        kind, content = json.loads(line.partition(MARK)[2])
        return kind, content
    if PROGRESS in line:
        output, done, total, activity = line.partition(PROGRESS)[2].split(" ", 3)
        share = float(done) / float(total) if total not in ("None", "0") else 0.0
        return "progress", (output, share, activity.strip())
    return None

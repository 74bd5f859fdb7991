"""Running a stage as a job: its log, and one clear message when it fails."""

import errno
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from pydantic import validate_call

from layerscope.errors import InputError
from layerscope.files import digest
from layerscope.locking import join

FAILED = "FAILED: "


class _Both:
    def __init__(self, log: TextIO) -> None:
        self.log = log

    def write(self, text: str) -> int:
        with suppress(OSError):  # a full disk must not hide the message that says so
            self.log.write(text)
        return sys.stderr.write(text)

    def flush(self) -> None:
        sys.stderr.flush()


@dataclass(frozen=True)
class Job:
    """Snakemake tracks parameters of built-in types only, so it sees `key` and not this."""

    arguments: dict[str, Any]
    watched: Any = None
    """What else reruns the job when it changes: its code's fingerprint, its list of inputs."""
    advisory: dict[str, Any] = field(default_factory=dict)
    """Arguments that change no output, and so rerun nothing."""

    @property
    def key(self) -> str:
        return digest(self.arguments, self.watched)

    def call(self, stage: Callable[..., None], **files: Any) -> None:
        """With each argument converted to the type that the stage declares."""
        validate_call(stage)(**self.arguments, **self.advisory, **files)


def run(stage: Callable[..., None], log: str, job: Job, **files: Any) -> None:
    join()
    with suppress(OSError), Path(log).open("w", buffering=1) as file, redirect_stdout(_Both(file)):  # type: ignore[type-var]
        cause = _attempt(lambda: job.call(stage, **files))
        if cause is None:
            return
        print(FAILED + cause)
    sys.exit(1)


def _attempt(call: Callable[[], None]) -> str | None:
    try:
        call()
    except InputError as error:
        return str(error)
    except Exception as error:
        reason: BaseException | None = error
        while reason:
            if isinstance(reason, OSError) and reason.errno in (errno.ENOSPC, errno.EDQUOT):
                return "the disk is full. Free some space and run again; finished work is kept."
            reason = reason.__context__
        print(traceback.format_exc())
        return f"{type(error).__name__}: {error}"
    return None


def failures(logs: Path, since: float) -> list[str]:
    """The causes that jobs have logged since that time."""
    recent = (log for log in sorted(logs.rglob("*.log")) if log.stat().st_mtime >= since)
    found = ((log, log.read_text(errors="replace").partition(FAILED)[2].strip()) for log in recent)
    return list(
        dict.fromkeys(f"{log.relative_to(logs).parts[0]}: {cause}" for log, cause in found if cause)
    )

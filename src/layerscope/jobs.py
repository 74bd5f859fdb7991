"""Running a stage as a job: its log, and one clear message when it fails."""

import errno
import io
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import validate_call

from layerscope.errors import InputError
from layerscope.files import digest
from layerscope.locking import join

FAILED, FINISHED = "FAILED: ", "FINISHED\n"
NO_ROOM = errno.ENOSPC, errno.EDQUOT
DISK_FULL = "the disk is full. Free some space and run again; finished work is kept."


class _LoggedOutput(io.TextIOBase):
    """Writes to standard error and to the log. A full disk must not hide the message that says so.

    It stands in for `sys.stdout`, so libraries may ask it whatever they ask of any text stream.
    """

    encoding = "utf-8"

    def __init__(self, log: Path) -> None:
        self.log = log
        with suppress(OSError):
            log.write_text("")

    def write(self, text: str) -> int:
        self.note(text)
        return sys.stderr.write(text)

    def note(self, text: str) -> None:
        with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
            file.write(text)

    def flush(self) -> None:
        sys.stderr.flush()

    def fileno(self) -> int:
        return sys.stderr.fileno()

    def writable(self) -> bool:
        return True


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
    output = _LoggedOutput(Path(log))
    with redirect_stdout(output):
        if cause := _attempt(lambda: job.call(stage, **files)):
            print(FAILED + cause)
            sys.exit(1)
    output.note(FINISHED)


def _attempt(call: Callable[[], None]) -> str | None:
    try:
        call()
    except InputError as error:
        return str(error)
    except Exception as error:
        reason: BaseException | None = error
        while reason:
            if isinstance(reason, OSError) and reason.errno in NO_ROOM:
                return DISK_FULL
            reason = reason.__context__
        print(traceback.format_exc())
        return f"{type(error).__name__}: {error}"
    return None


def failures(logs: Path, since: float) -> list[str]:
    """The causes that jobs have logged since that time, each once."""
    causes = []
    for log in sorted(logs.rglob("*.log")):
        if log.stat().st_mtime >= since:
            text = log.read_text("utf-8", "replace")
            killed = (
                f"the job {log.stem} was killed, which usually means that it ran out of memory."
            )
            if not text.endswith(FINISHED):
                cause = text.partition(FAILED)[2].strip() or killed
                causes.append(f"{log.relative_to(logs).parts[0].removesuffix('.log')}: {cause}")
    return list(dict.fromkeys(causes))

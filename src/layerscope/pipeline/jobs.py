"""Running a stage as a job: its log, and one clear message when it fails."""

import errno
import gc
import io
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from importlib import import_module
from inspect import signature
from pathlib import Path
from typing import Any

from layerscope.data.user_code import users_line
from layerscope.errors import InputError
from layerscope.pipeline import events
from layerscope.storage import receipts
from layerscope.storage.locking import in_use

FAILED, FINISHED, STOPPED = "FAILED: ", "FINISHED\n", "STOPPED\n"
NO_ROOM = errno.ENOSPC, errno.EDQUOT
DISK_FULL = "the disk is full. Free some space and run again; finished work is kept."


class _LoggedOutput(io.TextIOBase):
    """Writes to standard error and to the log. A full disk must not hide the message that says so.

    It stands in for `sys.stdout`, so libraries may ask it whatever they ask of any text stream.
    """

    encoding = "utf-8"

    def __init__(self, log: Path, run: str) -> None:
        self.log, self.run, self._line = log, run, ""
        with suppress(OSError):
            log.write_text("")

    def write(self, text: str) -> int:
        """What a stage prints is a notice for the user."""
        self.note(text)
        if not events.is_heard():
            return sys.stderr.write(text)
        *lines, self._line = (self._line + text).split("\n")
        for line in filter(str.strip, lines):
            is_named = line.startswith((f"{self.run}:", "results/"))
            events.send("notice", line if is_named else f"{self.run}: {line}")
        return len(text)

    def fail(self, text: str) -> None:
        self.note(f"{text}\n")
        print(text, file=sys.stderr)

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
    """One call of a stage, and all that decides whether its output is current."""

    stage: str
    """A module of `layerscope.pipeline.stages`, and the function of that name in it."""
    output: str
    code: str
    """A fingerprint of the code that it runs."""
    arguments: dict[str, Any] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    """The outputs of other jobs that it reads."""
    sources: Sequence[str] = ()
    """The user's files that it reads."""
    watched: Any = None
    """Anything else that its output depends on."""
    advisory: dict[str, Any] = field(default_factory=dict)
    """Arguments that are no part of the key: they change no output, or only repeat the above."""
    after: Sequence[str] = ()
    """Outputs that it waits for, but that are no part of the key."""
    parts: Sequence[str] = ()
    """Files and folders of work that it reuses piece by piece, unless the user forces it."""
    runs_users_code: bool = False
    """Such code expects a fresh process: it may set up libraries, or leave work for the exit."""

    def key(self) -> str:
        settings = self.arguments, self.watched, self.code
        return receipts.key_of(settings, self.sources, self.inputs)

    def is_current(self) -> bool:
        """A job that has never run is not, and no large file is read to learn that."""
        output = Path(self.output)
        return receipts.was_finished(output) and receipts.is_current(output, self.key())


def run(job: Job, log: str, memory_mb: int | None = None, gpus: int = 0) -> None:
    """Every job comes this way. A failure ends the process, and the log names its cause."""
    from pydantic import validate_call  # a script that hands its job over never needs it

    events.send_progress_of(job.output)
    gc.disable()  # it would only slow the imports down
    stage = getattr(import_module(f"layerscope.pipeline.stages.{job.stage}"), job.stage)
    gc.enable()
    offered = {"code": job.code, "memory_mb": memory_mb}
    taken = {name: offered[name] for name in offered.keys() & signature(stage).parameters.keys()}
    output = _LoggedOutput(Path(log), Path(log).parent.name)
    with in_use(), redirect_stdout(output):
        try:
            if gpus:
                from layerscope.models.devices import require_usable_gpu

                require_usable_gpu()
            key = job.key()  # first, so that a file that changes meanwhile is noticed next time
            # Each argument is converted to the type that the stage declares.
            kept = validate_call(stage)(job.output, **job.arguments, **job.advisory, **taken)
            receipts.write_receipt(Path(job.output), key, kept)
        except Exception as error:
            output.fail(_explanation(error, job.output))
            raise SystemExit(1) from error
        except KeyboardInterrupt:
            output.note(STOPPED)
            raise
    output.note(FINISHED)


def _explanation(error: Exception, output: str) -> str:
    """The cause in one message. If it may be our fault, a traceback comes before it."""
    if isinstance(error, InputError):
        return FAILED + str(error)
    reason: BaseException | None = error
    while reason:
        if isinstance(reason, OSError) and reason.errno in NO_ROOM:
            return FAILED + DISK_FULL
        reason = reason.__context__
    cause = (
        f"{traceback.format_exc()}\n{FAILED}{type(error).__name__}: {error}, while making {output}."
    )
    return f"{cause}\n  {line}" if (line := users_line(error)) else cause


def failures(logs: Path, since: float) -> list[str]:
    """The causes that jobs have logged since that time, each once."""
    causes = []
    for log in sorted(logs.rglob("*.log")):
        if log.stat().st_mtime >= since:
            text = log.read_text("utf-8", "replace")
            killed = (
                f"the job {log.stem} was killed, which usually means that it ran out of memory."
            )
            if not text.endswith((FINISHED, STOPPED)):
                cause = text.partition(FAILED)[2].strip() or killed
                causes.append(f"{log.relative_to(logs).parts[0].removesuffix('.log')}: {cause}")
    return list(dict.fromkeys(causes))

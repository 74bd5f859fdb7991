"""Running a stage as a job: its log, and one clear message when it fails."""

import errno
import json
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from pydantic import ConfigDict, validate_call

from layerscope.errors import InputError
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


def run(stage: Callable[..., None], log: str, job: str, **files: Any) -> None:
    """Call `stage` with the job's arguments, converted to the types that it declares."""
    join()
    checked = validate_call(stage, config=ConfigDict(arbitrary_types_allowed=True))
    with suppress(OSError), Path(log).open("w", buffering=1) as file, redirect_stdout(_Both(file)):  # type: ignore[type-var]
        cause = _attempt(lambda: checked(**json.loads(job), **files))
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

"""A job, with a fingerprint of all the code that it runs."""

from pathlib import Path
from typing import Any

from layerscope.pipeline.jobs import Job
from layerscope.pipeline.planning.code import fingerprint
from layerscope.pipeline.planning.user_code import user_code
from layerscope.storage.files import digest


def job(stage: str, output: str | Path, *modules: str, **fields: Any) -> Job:
    """`modules` are what the stage imports by name: ours, or the user's `module:function`."""
    own = [user_code(name) for name in modules if ":" in name]
    ours = fingerprint(f"layerscope.pipeline.stages.{stage}", *(m for m in modules if ":" not in m))
    fields["runs_users_code"] = bool(own or fields.get("runs_users_code"))
    return Job(stage, str(output), digest(ours, own), **fields)

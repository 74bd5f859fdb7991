"""What a checkpoint trained here says of itself, read without loading its weights."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from layerscope.errors import InputError


def damaged(path: Path, error: Exception | str) -> InputError:
    cause = (str(error).splitlines() or [type(error).__name__])[0][:120]
    return InputError(
        f"the checkpoint {path} is damaged ({cause}). Restore it, or move it away and run again."
    )


def read_record(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata()
    except (OSError, SafetensorError) as error:
        raise damaged(path, error) from None
    return {"weights": header["weights"], **json.loads(header["record"])}

"""What the launcher can learn of this machine without importing torch."""

import os
import shutil
import subprocess
from functools import cache


@cache
def gpu_count() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        present
        if visible is None
        else min(present, len([v for v in visible.split(",") if v not in ("", "-1")]))
    )

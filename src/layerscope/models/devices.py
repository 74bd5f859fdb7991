"""Choosing where a job's model runs."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, Timeout

from layerscope.errors import InputError

_claims: list[BaseFileLock] = []


def claim(wanted: str, count: int = 1) -> list[torch.device]:
    """`count` devices. GPUs are held until the process ends, so that no two jobs share one."""
    release()
    if wanted == "mps":
        if count > 1 or not torch.backends.mps.is_available():
            raise InputError("`device: mps` needs a Mac with Apple's GPU, and a single process.")
        return [torch.device("mps")]
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return [torch.device("cpu")] * count
    visible = torch.cuda.device_count()
    if visible < count:
        raise InputError(f"this job needs {count} GPU(s), and torch sees {visible}.")
    if "SLURM_JOB_ID" in os.environ and visible == count:  # the scheduler gave this job its own
        return [torch.device("cuda", i) for i in range(count)]
    while len(free := _lock(visible, count)) < count:
        release()
        time.sleep(0.5 + os.getpid() % 10 / 10)
    torch.cuda.set_device(free[0])
    return [torch.device("cuda", i) for i in free]


def _lock(visible: int, count: int) -> list[int]:
    free: list[int] = []
    for i in range(visible):
        if len(free) < count:
            # Outside the study's folder, so that the user's other studies see it too.
            name = f"layerscope-{os.getuid()}-gpu-{torch.cuda.get_device_properties(i).uuid}.lock"
            lock = FileLock(Path(tempfile.gettempdir(), name))
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            _claims.append(lock)
            free.append(i)
    return free


def release() -> None:
    while _claims:
        _claims.pop().release()


def require_usable_gpu() -> None:
    """Stop a job that was granted a GPU it cannot use, or it would run on the CPU unnoticed."""
    if not torch.cuda.is_available():
        cause = (
            f"torch {torch.__version__} finds no GPU with a driver for CUDA {torch.version.cuda}"
            if torch.backends.cuda.is_built()
            else f"torch {torch.__version__} was built without CUDA"
        )
        raise InputError(
            f"this job was given a GPU, but {cause}. To use the CPU, pass `--resources gpu=0`."
        )


def input_like(module: torch.nn.Module) -> torch.Tensor:
    """An empty tensor on the device where the module takes its inputs, in its precision.

    Weights that accelerate has offloaded are on no device, and it moves the inputs itself.
    """
    weights = (each for each in module.parameters() if each.is_floating_point())
    first = next(weights, torch.empty(0))
    return torch.empty(0, dtype=first.dtype, device="cpu" if first.is_meta else first.device)


def where_float64_works(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, moved to the CPU if it is on Apple's MPS, which has no float64."""
    return tensor.cpu() if tensor.is_mps else tensor


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, and no TF32 or bfloat16 inside float32 products and convolutions."""
    every: Any = torch.backends
    # A setting is inherited until it is set, and cannot be unset. So parents go first, and only
    # those that then still differ are changed, since they have a value of their own to restore.
    parents = every, every.cudnn, every.mkldnn
    on_gpu = every.cuda.matmul, every.cudnn.conv, every.cudnn.rnn
    on_cpu = every.mkldnn.matmul, every.mkldnn.conv, every.mkldnn.rnn
    with ExitStack() as stack:
        for backend in (*parents, *on_gpu, *on_cpu):
            if (own := backend.fp32_precision) != "ieee":
                stack.callback(setattr, backend, "fp32_precision", own)
                backend.fp32_precision = "ieee"
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield

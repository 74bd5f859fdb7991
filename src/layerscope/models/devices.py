"""Choosing where a job's model runs."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock, Timeout

from layerscope.errors import InputError

_claims: list[BaseFileLock] = []


def claim(wanted: str, count: int = 1) -> list[torch.device]:
    """`count` devices. GPUs are held until the process ends, so that local jobs never share one."""
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return [torch.device("cpu")] * count
    visible = torch.cuda.device_count()
    if visible < count:
        raise InputError(f"this job needs {count} GPU(s), and torch sees {visible}.")
    if "SLURM_JOB_ID" in os.environ and visible == count:  # the scheduler gave this job its own
        return [torch.device("cuda", i) for i in range(count)]
    while len(free := _lock(visible, count)) < count:
        _release()
        time.sleep(0.5 + os.getpid() % 10 / 10)
    torch.cuda.set_device(free[0])
    return [torch.device("cuda", i) for i in free]


def _lock(visible: int, count: int) -> list[int]:
    free: list[int] = []
    for i in range(visible):
        if len(free) < count:
            lock = FileLock(
                Path(".snakemake") / f"gpu-{torch.cuda.get_device_properties(i).uuid}.lock"
            )
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            _claims.append(lock)
            free.append(i)
    return free


def _release() -> None:
    while _claims:
        _claims.pop().release()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast and no TF32, which cuDNN's convolutions otherwise use unasked."""
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = "none"  # it may only have inherited its setting
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision

"""How many threads each kind of job can use on this machine."""

from layerscope.planning.machine import gpu_count
from layerscope.planning.run import RunPlan

LARGE_PROBE = 5000


def threads(plan: RunPlan, kind: str, cores: int) -> int:
    """Small jobs are mostly start-up, so they share the machine and large ones fill it."""
    run = plan.run
    small = "samples" not in run.traits
    if kind == "measure":
        return cores if run.samples >= LARGE_PROBE and not small else max(cores // 4, 1)
    if run.model and run.model.device != "cpu" and gpu_count():
        processes = run.train.processes if run.train and kind == "train" else 1
        return max(cores * processes // gpu_count(), 1)
    return max(cores // 2, 1) if small else cores

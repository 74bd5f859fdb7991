"""How many threads and GPUs each kind of job asks for."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from layerscope.pipeline.config.schema import Run
from layerscope.pipeline.planning.run import RunPlan

MANY_SAMPLES = 5000
LARGE_FILE = 10**8
MOST_THREADS = 32


def local_gpus() -> int:
    """Counted without torch, which the launcher may not have.

    A cluster job is not told what the launcher asked for, and counts again on its node. There
    Slurm's grant counts, so that a GPU with a broken driver stops the job.
    """
    present = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    if not present and shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        present = sum(line.startswith("GPU ") for line in listing.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0," * present).split(",")
    return min(present, sum(name not in ("", "-1") for name in visible))


@dataclass(frozen=True)
class Machine:
    """What Snakemake may use at once. A job's kind is `train`, `model`, `decode` or `measure`."""

    cores: int
    gpus: int

    def gpus_for(self, run: Run, kind: str) -> int:
        if kind == "measure":
            return min(run.metrics_device == "cuda", self.gpus)
        if kind == "decode" or not run.model or run.model.device in ("cpu", "mps"):
            return 0
        return min(
            run.train.processes if run.train and kind == "train" else run.model.gpus, self.gpus
        )

    def threads_for(self, plan: RunPlan, kind: str) -> int:
        """Small jobs are mostly start-up, so they share the machine. Large ones fill it."""
        share = 1.0
        if kind == "measure":
            share = 1 if has_large_layers(plan) else 1 / 8
        elif gpus := self.gpus_for(plan.run, kind):
            share = gpus / self.gpus / 2  # the other half measures what is already extracted
        elif "samples" not in plan.run.traits:
            share = 1 / 2
        return max(int(min(self.cores, MOST_THREADS) * share), 1)


def has_large_layers(plan: RunPlan) -> bool:
    if plan.run.activations:
        return Path(str(plan.checkpoints()[0].path)).stat().st_size >= LARGE_FILE
    return "samples" in plan.run.traits and plan.run.samples >= MANY_SAMPLES

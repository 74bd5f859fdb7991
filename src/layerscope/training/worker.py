"""One of torchrun's processes."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist

from layerscope.data.sample_files import load_samples
from layerscope.errors import InputError
from layerscope.settings.sections import Model, Train
from layerscope.storage.locking import in_use
from layerscope.training.archive import Archive
from layerscope.training.loop import fit


@in_use()
def main(arguments: str) -> None:
    job, rank = json.loads(arguments), int(os.environ["RANK"])
    device = torch.device(job["devices"][rank])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        training, validation = (load_samples(Path(path)) for path in job["samples"])
        fit(
            Model(**job["model"]),
            Train(**job["train"]),
            training,
            validation,
            Archive(Path(job["folder"])),
            device,
            rank,
            job["code"],
        )
    except InputError as error:
        Path(job["cause"]).write_text(str(error))
        raise SystemExit(1) from None
    dist.barrier()
    dist.destroy_process_group()

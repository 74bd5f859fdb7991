"""Train one seed, or go on where a killed job stopped, and list its checkpoints."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from layerscope.data.sample_files import load_samples
from layerscope.errors import InputError
from layerscope.models.commits import read_commits
from layerscope.models.devices import claim
from layerscope.settings.resources import threads
from layerscope.settings.sections import Model, Train
from layerscope.storage.checkpoints import read_record
from layerscope.storage.files import write_json
from layerscope.storage.receipts import Kept
from layerscope.training import loop, worker
from layerscope.training.archive import Archive


def train(manifest: Path, model: Model, train: Train, training_code: str) -> Kept:
    archive = Archive(manifest.with_suffix(""))
    finished = archive.finished(train.epochs)
    if finished <= train.epochs:
        if finished:
            print(f"Resuming {archive.folder} after epoch {finished - 1}.")
        run_folder = manifest.parents[2]
        model = read_commits(run_folder).model(model)
        training = run_folder / "cache/decoded/training.json"
        validation = training.with_name("validation.json")
        devices = claim(model.device, train.processes)
        if train.processes == 1:
            loop.fit(
                model,
                train,
                load_samples(training),
                load_samples(validation),
                archive,
                devices[0],
                0,
                training_code,
            )
        else:
            job = {
                "model": model.model_dump(),
                "train": train.model_dump(),
                "code": training_code,
                "folder": archive.folder,
            }
            _torchrun(
                job | {"samples": [training, validation], "devices": devices}, train.processes
            )
    files = [archive.checkpoint(epoch) for epoch in range(train.epochs + 1)]
    write_json(manifest, {"seed": train.seeds[0], "records": [read_record(file) for file in files]})
    return Kept(files)


def _torchrun(job: dict[str, Any], processes: int) -> None:
    # Under conda this package is importable only through a path that Snakemake appended.
    entry = f"import sys; sys.path.append(sys.argv[1]); import {worker.__name__} as worker; "
    entry += "worker.main(sys.argv[2])"
    with TemporaryDirectory() as scratch:
        cause = Path(scratch) / "cause"
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += [
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
            "--no-python",
        ]
        command += [
            sys.executable,
            "-c",
            entry,
            str(Path(__file__).parents[3]),
            json.dumps(job | {"cause": cause}, default=str),
        ]
        loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        if subprocess.run(
            command,
            env=loopback
            | dict(os.environ)
            | {"OMP_NUM_THREADS": str(max(threads() // processes, 1))},
        ).returncode:
            raise InputError(
                cause.read_text() if cause.exists() else "torchrun failed; its output is above."
            )

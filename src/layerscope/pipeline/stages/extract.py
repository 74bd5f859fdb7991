"""Write one HDF5 file for each of a group of checkpoints, skipping those that are current."""

import sys
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from layerscope.data.sample_files import load_samples, sample_files
from layerscope.errors import InputError
from layerscope.models.commits import read_commits
from layerscope.models.devices import claim
from layerscope.models.loading import load_model
from layerscope.models.pooling import choose_poolings
from layerscope.models.reading import Reading
from layerscope.models.weights import model_hash
from layerscope.pipeline.stages.keys import checkpoint_key, model_key
from layerscope.settings.sections import Model
from layerscope.storage.activations import open_activations, write_activations
from layerscope.storage.checkpoints import damaged, read_record
from layerscope.storage.disk import require_space
from layerscope.storage.files import read_json, write_json
from layerscope.storage.receipts import Kept, is_current, key_of, write_receipt
from layerscope.storage.series import Checkpoint


def extract(
    manifest: Path,
    model: Model,
    model_files: list[Path],
    checkpoints: list[Checkpoint],
    seed: int,
    pooling: list[str] | None,
    layers: list[str] | None,
    token_moments: bool,
    token_samples: int,
    batch_size: int | None,
    code: str,
) -> Kept:
    sample_file, commits = (
        manifest.parents[2] / "cache/probe.json",
        read_commits(manifest.parents[2]),
    )
    model = commits.model(model)
    samples, devices = load_samples(sample_file), cache(lambda: claim(model.device, model.gpus))
    files = {manifest.with_name(f"{c.name}.h5"): commits.checkpoint(c) for c in checkpoints}
    samples_key = key_of(None, sample_files(sample_file, samples))
    stored = pooling, layers, token_moments, token_samples
    settings = model_key(model, model_files), samples_key, stored, code
    wanted = {path: key_of((settings, checkpoint_key(each))) for path, each in files.items()}
    stale = [path for path in files if not is_current(path, wanted[path])]
    print(
        f"Extracting {len(stale)} of {len(files)} checkpoint(s) into {manifest.parent}.",
        file=sys.stderr,
    )
    prepared = read_json(sample_file.parents[1] / "run.json")
    require_space(
        manifest, prepared["file_bytes"] * sum(not path.exists() for path in stale), "Extraction"
    )
    with tqdm(
        total=len(stale) * len(samples), desc="extracting", unit="sample", delay=3, mininterval=1
    ) as bar:
        for path in stale:
            checkpoint = files[path]
            module = load_model(model, checkpoint, *devices()).module
            weights = model_hash(module)
            if (
                checkpoint.trained_here
                and model.dtype == "float32"
                and weights != read_record(Path(str(checkpoint.path)))["weights"]
            ):
                raise damaged(Path(str(checkpoint.path)), "its weights do not match their hash")
            reading = Reading.of(module, samples, layers, batch_size)
            poolings = choose_poolings(reading.network, bool(samples.marks), pooling)
            where = checkpoint.path or checkpoint.revision or checkpoint.repository or model.name
            _require_read_alike(prepared["found"], reading.network.describe(), where)
            activations = reading.activations(
                samples, poolings, token_moments, where, bar.update, token_samples
            )
            provenance = {
                "seed": seed,
                "checkpoint": checkpoint.number,
                "unit": checkpoint.unit,
                "model": model.model_dump(exclude_defaults=True),
                "source": where,
                "commit": checkpoint.commit or model.revision,
                "weights_sha256": weights,
                "probe_set": samples_key,
                "layers": {layer.name: layer.path for layer in reading.network.layers},
                "device": devices()[0].type,
            } | {
                name: samples.facts[name]
                for name in ("cyclic", "prompt", "mean", "std")
                if name in samples.facts
            }
            write_activations(path, activations, wanted[path], provenance)
            write_receipt(path, wanted[path])
            del module, reading  # before the next is loaded beside it
    write_json(manifest, {"files": [path.name for path in files], "notes": _same_weights(files)})
    return Kept(list(files))


def _require_read_alike(first: dict[str, Any], found: dict[str, Any], where: str) -> None:
    """A pooling must take the same tokens at every checkpoint, or a trend would mean nothing."""
    differing = [name for name in ("causal", "class_token") if found[name] != first[name]]
    differing += [x for x, own in found["layers"].items() if first["layers"].get(x, own) != own]
    if differing:
        raise InputError(
            f"{where} is not read like the run's first checkpoint: `{differing[0]}` differs from "
            "what run.json says under `found`. Give it a run of its own."
        )


def _same_weights(files: dict[Path, Checkpoint]) -> list[str]:
    by_weights = defaultdict(list)
    for path, checkpoint in files.items():
        with open_activations(path) as stored:
            by_weights[stored.provenance["weights_sha256"]].append(checkpoint.name)
    notes = [
        f"{' and '.join(names)} have the same weights."
        for names in by_weights.values()
        if len(names) > 1
    ]
    for note in notes:
        print(note)
    return notes

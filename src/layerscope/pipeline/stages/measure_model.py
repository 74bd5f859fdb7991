"""Run a metric that needs the model itself, checkpoint by checkpoint."""

import gc
import sys
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from layerscope.data.sample_files import load_samples, sample_files
from layerscope.metrics.interface.running import Measurement
from layerscope.metrics.interface.view import Row
from layerscope.models.commits import read_commits
from layerscope.models.devices import claim
from layerscope.models.heads import series_classes
from layerscope.models.measured_model import MeasuredModel
from layerscope.pipeline.stages.keys import checkpoint_key, model_key
from layerscope.settings.resources import keep_freed_memory
from layerscope.settings.sections import Model
from layerscope.storage.receipts import key_of
from layerscope.storage.row_cache import RowCache
from layerscope.storage.series import Checkpoint
from layerscope.storage.tables import tidy, write_table


def measure_model(
    table: Path,
    metric: str,
    settings: dict[str, Any],
    model: Model,
    model_files: list[Path],
    batch_size: int | None,
    layers: list[str] | None,
    steps: list[tuple[int, Checkpoint, Checkpoint | None]],
    spare: bool,
    cache: Path,
    code: str,
) -> None:
    keep_freed_memory()
    row_cache = RowCache(cache)
    commits, folder = read_commits(table.parents[1]), table.parents[1] / "cache"
    model, samples = commits.model(model), load_samples(folder / "probe.json")
    read = [folder / "probe.json", *[folder / "spare.json"] * spare]
    data = key_of(None, [file for path in read for file in sample_files(path, load_samples(path))])
    devices = lru_cache(lambda: claim(model.device, model.gpus))
    measurement, classes, rows = Measurement.built_in(metric, settings), None, []

    def at(checkpoint: Checkpoint, before: Checkpoint | None = None, **more: Any) -> MeasuredModel:
        return MeasuredModel.of_checkpoint(
            model, checkpoint, samples, devices(), batch_size, before, layers, **more
        )

    def compute(seed: int, checkpoint: Checkpoint, before: Checkpoint | None) -> list[Row]:
        others = partial(load_samples, folder / "spare.json")
        keys = {"seed": seed, "checkpoint": checkpoint.number, "unit": checkpoint.unit}
        return measurement.of_model(keys, at(checkpoint, before, spare=others, classes=classes))

    if "loss" in measurement.metric.checks and samples.labels and len(steps) > 1:
        classes = series_classes(*(at(commits.checkpoint(steps[end][1])) for end in (0, -1)))
        gc.collect()  # a model that is spread over devices is not freed without it
    shared = model_key(model, model_files), model.classes, classes, layers, data, settings, code
    for seed, checkpoint, before in tqdm(steps, desc=table.stem, delay=10, mininterval=2):
        checkpoint, before = commits.checkpoint(checkpoint), before and commits.checkpoint(before)
        key = key_of((shared, checkpoint_key(checkpoint), before and checkpoint_key(before)))
        name = f"seed_{seed}/{checkpoint.name}"
        rows += row_cache.rows(name, key, partial(compute, seed, checkpoint, before))
    print(f"{table}: {row_cache}", file=sys.stderr)
    write_table(table, tidy(rows))

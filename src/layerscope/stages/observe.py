"""Run a metric that needs the model itself, checkpoint by checkpoint."""

from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from tqdm import tqdm

from layerscope.config.sections import Model
from layerscope.data.samples import load_samples, sample_files
from layerscope.measuring import Row
from layerscope.models.commits import read_commits
from layerscope.models.devices import claim, full_precision
from layerscope.models.subject import Subject
from layerscope.receipts import key_of
from layerscope.row_cache import RowCache
from layerscope.series import Checkpoint
from layerscope.stages.keys import checkpoint_key, model_key
from layerscope.tables import tidy, write_table


def observe(
    table: Path,
    module: str,
    settings: dict[str, Any],
    model: Model,
    model_files: list[Path],
    batch_size: int | None,
    steps: list[tuple[int, Checkpoint, Checkpoint | None]],
    spare: bool,
    cache: Path,
    code: str,
) -> None:
    metric, row_cache = import_module(module), RowCache(cache)
    commits, folder = read_commits(table.parents[1]), table.parents[1] / "cache"
    model, samples = commits.model(model), load_samples(folder / "probe.json")
    read = [folder / "probe.json", *[folder / "spare.json"] * spare]
    data = key_of(None, [file for path in read for file in sample_files(path, load_samples(path))])
    shared = model_key(model, model_files), model.classes, data, settings, code
    device = lru_cache(lambda: claim(model.device)[0])
    rows = []

    def compute(checkpoint: Checkpoint, before: Checkpoint | None) -> list[Row]:
        subject = Subject(
            model,
            checkpoint,
            samples,
            device(),
            batch_size,
            before,
            partial(load_samples, folder / "spare.json"),
        )
        with full_precision(subject.device):
            return list(metric.observe(subject, **settings))

    for seed, checkpoint, before in tqdm(steps, desc=table.stem, delay=10, mininterval=2):
        checkpoint, before = commits.checkpoint(checkpoint), before and commits.checkpoint(before)
        key = key_of((shared, checkpoint_key(checkpoint), before and checkpoint_key(before)))
        name = f"seed_{seed}/{checkpoint.name}"
        found = row_cache.rows(name, key, partial(compute, checkpoint, before))
        keys = {
            "seed": seed,
            "checkpoint": checkpoint.number,
            "unit": checkpoint.unit,
            "pooling": "",
        }
        rows += [keys | each for each in found]
    print(f"{table}: {row_cache}")
    write_table(table, tidy(rows))

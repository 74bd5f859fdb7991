"""Run a metric that needs the model itself, checkpoint by checkpoint."""

from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from tqdm import tqdm

from layerscope.config.sections import Model
from layerscope.data.samples import load_samples
from layerscope.files import digest
from layerscope.measuring import Row
from layerscope.memo import Memo
from layerscope.models.devices import claim, full_precision
from layerscope.models.subject import Subject
from layerscope.records import identity
from layerscope.series import Checkpoint
from layerscope.tables import tidy, write_table


def observe(
    module: str,
    settings: dict[str, Any],
    model: Model,
    batch_size: int | None,
    steps: list[tuple[int, Checkpoint, Checkpoint | None]],
    key: str,
    table: Path,
) -> None:
    metric = import_module(module)
    memo = Memo(table)
    folder = table.parents[1] / "cache"
    samples = load_samples(folder / "probe.json")
    device = cache(lambda: claim(model.device)[0])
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
        inputs = digest(
            key, settings, model.classes, identity(checkpoint), before and identity(before)
        )
        found = memo.rows(
            f"seed_{seed}/{checkpoint.name}", inputs, partial(compute, checkpoint, before)
        )
        keys = {
            "seed": seed,
            "checkpoint": checkpoint.number,
            "unit": checkpoint.unit,
            "pooling": "",
        }
        rows += [keys | each for each in found]
    print(memo)
    write_table(table, tidy(rows))

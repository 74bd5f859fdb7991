"""The table of the losses and accuracies that training recorded."""

from pathlib import Path

from layerscope.metrics.training import measure
from layerscope.storage.files import read_json
from layerscope.storage.tables import tidy, write_table


def training_table(table: Path, seeds: list[Path]) -> None:
    manifests = map(read_json, seeds)
    rows = (row | {"seed": each["seed"]} for each in manifests for row in measure(each["records"]))
    write_table(table, tidy(rows))

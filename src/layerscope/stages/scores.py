"""The table of losses and accuracies that training recorded."""

from pathlib import Path

from layerscope.files import read_json
from layerscope.measuring import row
from layerscope.numerics.intervals import proportion
from layerscope.tables import tidy, write_table


def scores(table: Path, seeds: list[Path]) -> None:
    rows = []
    for manifest in map(read_json, seeds):
        for epoch, record in enumerate(manifest["records"]):
            for name, value in record["scores"].items():
                if name == "val_accuracy":
                    value = proportion(value, record["validation_size"], 1 / len(record["classes"]))
                rows.append(row(name, value, seed=manifest["seed"], checkpoint=epoch, unit="epoch"))
    write_table(table, tidy(rows))

"""Every layer of one model against every layer of another, each at its last checkpoint."""

from pathlib import Path
from typing import Any

from layerscope.errors import InputError
from layerscope.metrics.interface.running import Measurement
from layerscope.pipeline.stages.sides import Sides
from layerscope.settings.resources import room_for_layers
from layerscope.storage.tables import tidy, write_table


def compare(
    table: Path,
    metric: str,
    settings: dict[str, Any],
    intervals: bool,
    sides: Sides,
    memory_mb: int | None = None,
) -> None:
    memory = room_for_layers(memory_mb)
    measurement = Measurement.named(metric, settings, intervals=intervals, memory=memory)
    if measurement.metric.kind != "pairs":
        raise InputError(f"`compare` needs a metric of two layers, and {metric} takes one.")
    rows = (
        seeds | row
        for seeds, first, second, note in sides.paired(table.parents[1])
        for row in measurement.between(first, second, note)
    )
    write_table(table, tidy(rows))

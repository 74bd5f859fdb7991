"""Write a run's findings from its tables."""

from pathlib import Path

from layerscope.reporting.findings import table
from layerscope.storage.tables import read_table, write_table


def findings(output: Path, tables: list[Path], untrained: int | None) -> None:
    read = {path.stem: read_table(path) for path in tables}
    write_table(output, table.findings(read, untrained))

"""Write the answers of a run or a comparison from its tables."""

from pathlib import Path

from layerscope.reporting.answers import table
from layerscope.storage.tables import read_table, write_table


def answers(output: Path, tables: list[Path]) -> None:
    write_table(output, table.answers(map(read_table, tables)))

"""Write a run's findings from its tables."""

from pathlib import Path

from layerscope.findings import table
from layerscope.tables import read_table, write_table


def judge(findings: Path, tables: list[Path]) -> None:
    write_table(findings, table.findings({path.stem: read_table(path) for path in tables}))

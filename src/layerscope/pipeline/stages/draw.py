"""Draw one figure from its tables."""

from pathlib import Path
from typing import Any

import pandas as pd

from layerscope.reporting.figures import drawing
from layerscope.storage.files import atomic
from layerscope.storage.tables import read_table


def draw(
    image: Path,
    function: str,
    options: dict[str, Any],
    look: dict[str, Any],
    subject: str,
    tables: list[Path],
    overlaid: list[str],
) -> None:
    """`overlaid` names the run of each table, if they are one metric's of several runs."""
    table, *others = read = list(map(read_table, tables))
    if overlaid:
        runs = (each.assign(run=name) for name, each in zip(overlaid, read, strict=True))
        table = drawing.apart(pd.concat(runs, ignore_index=True), "run", look["pooling"])
    else:
        options |= {path.stem: each for path, each in zip(tables[1:], others, strict=True)}
    figure = drawing.draw(function, table, options, look, subject=subject)
    with atomic(image) as scratch:
        figure.savefig(scratch, format=image.suffix[1:])

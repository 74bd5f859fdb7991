"""Draw one figure from its tables."""

from pathlib import Path
from typing import Any

from layerscope.reporting.figures import drawing
from layerscope.storage.files import atomic
from layerscope.storage.tables import read_table


def draw(
    image: Path, function: str, options: dict[str, Any], look: dict[str, Any], tables: list[Path]
) -> None:
    others = {path.stem: read_table(path) for path in tables[1:]}
    figure = drawing.draw(function, read_table(tables[0]), options | others, look)
    with atomic(image) as scratch:
        figure.savefig(scratch, format=image.suffix[1:])

"""A finished run, for use in Python."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from layerscope.config.catalog import FIGURES
from layerscope.config.schema import Look
from layerscope.errors import InputError, unknown
from layerscope.files import CURRENT_METRICS, read_json
from layerscope.tables import read_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Results(Mapping[str, pd.DataFrame]):
    """A run's tables by name, such as `results["cka"]` and `results["findings"]`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files = sorted(folder.glob("metrics/*.csv"))
        if (folder / CURRENT_METRICS).exists():
            current = read_json(folder / CURRENT_METRICS)
            files = [file for file in files if file.stem in current]
        self._files = {file.stem: file for file in (*files, *folder.glob("findings.csv"))}

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._files and (self.folder / f"metrics/{name}.csv").exists():
            raise KeyError(
                f"{name}.csv may be out of date, since the run's `metrics` no longer has `{name}`. "
                "Add it, and run again."
            )
        if name not in self._files:
            raise KeyError(str(unknown("table", name, self._files)))
        return read_table(self._files[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __repr__(self) -> str:
        return f"Results({str(self.folder)!r}: {', '.join(self)})"

    def plot(self, figure: str, table: pd.DataFrame | None = None, **look: Any) -> "Figure":
        """Draw a figure by name, from this run's table or from your own selection of its rows."""
        from layerscope.figures.drawing import draw

        if figure not in FIGURES:
            raise unknown("figure", figure, FIGURES)
        metric, spec = FIGURES[figure]
        others = {name: self[name] for name in spec.uses if name in self._files}
        table = self[metric.name] if table is None else table
        return draw(spec.draw, table, spec.options | others, Look(**look).model_dump(), self.folder)


def load(run_folder: str | Path) -> Results:
    """The tables of a run, such as `results/vit`."""
    results = Results(Path(run_folder).expanduser())
    if not results:
        raise InputError(
            f"{run_folder} holds no tables. Expected a run's folder, such as results/vit."
        )
    return results

"""A finished run, for use in Python."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from layerscope.config.catalog import FIGURES
from layerscope.config.schema import Look
from layerscope.errors import InputError, unknown
from layerscope.files import read_json
from layerscope.receipts import has_receipt, is_marked_outdated
from layerscope.tables import read_table, require_one_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Results(Mapping[str, pd.DataFrame]):
    """A run's tables by name, such as `results["cka"]` and `results["findings"]`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files = [*sorted(folder.glob("metrics/*.csv")), *folder.glob("findings.csv")]
        self._outdated = {file.stem for file in files if _is_outdated(file)}
        self._files = {file.stem: file for file in files if file.stem not in self._outdated}

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name in self._outdated:
            raise KeyError(
                f"{name}.csv may be out of date: its inputs or settings have changed, or it has "
                "left the run's `metrics`. Run the study again with it."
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
        if table is None:
            table = self[metric.name]
        else:
            require_one_run(table, self[metric.name] if metric.name in self._files else None)
        return draw(spec.draw, table, spec.options | others, Look(**look).model_dump(), self.folder)


def _is_outdated(table: Path) -> bool:
    listed = table.parents[1] / "cache/metrics.json"  # by release 0.1.0, which wrote no receipts
    if not has_receipt(table) and table.parent.name == "metrics" and listed.exists():
        return table.stem not in read_json(listed)
    return is_marked_outdated(table)


def load(run_folder: str | Path) -> Results:
    """The tables of a run, such as `results/vit`."""
    results = Results(Path(run_folder).expanduser())
    if not (results or results._outdated):
        raise InputError(
            f"{run_folder} holds no tables. Expected a run's folder, such as results/vit."
        )
    return results

"""A finished run, for use in Python."""

from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from layerscope.errors import InputError, unknown
from layerscope.metrics.interface.catalog import FIGURES, METRICS
from layerscope.metrics.interface.declaration import (
    RUN_MAP,
    Metric,
    comparison_figures,
    general_figures,
    stored_arrays,
)
from layerscope.metrics.interface.declaration import Figure as FigureDeclaration
from layerscope.settings.base import checked
from layerscope.settings.look import Look
from layerscope.storage.files import read_json
from layerscope.storage.receipts import has_receipt, is_marked_outdated
from layerscope.storage.tables import SEVERAL_RUNS, read_table, require_one_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONCLUSIONS = "answers", "findings"


class Results(Mapping[str, pd.DataFrame]):
    """A run's tables by name, such as `results["cka"]` and `results["findings"]`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files = [
            *sorted(folder.glob("metrics/*.csv")),
            *(file for name in CONCLUSIONS for file in folder.glob(f"{name}.csv")),
        ]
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

    def _repr_html_(self) -> str:
        """In a notebook: the tables with their figures, and the findings."""
        figures = {name: ", ".join(self._figures(name)) for name in self}
        html = pd.DataFrame({"figures": figures}).rename_axis("table").to_html()
        if "answers" in self._files and len(self["answers"]):
            html += self["answers"][["question", "answer", "detail"]].to_html(index=False)
        if "findings" in self._files:
            html += self["findings"][["statement", "verdict", "detail"]].to_html(index=False)
        return f"<p>Results in <code>{escape(str(self.folder))}</code></p>{html}"

    def _figures(self, table: str) -> dict[str, FigureDeclaration]:
        metric = METRICS.get(table) or Metric(table, "layers", general_figures(table))
        figures = metric.figures
        if self.folder.resolve().parent.name == "compare":
            figures = (RUN_MAP,) if table == RUN_MAP.name else comparison_figures(metric)
        return {} if table in CONCLUSIONS else {each.name: each for each in figures}

    def plot(self, figure: str, table: pd.DataFrame | None = None, **look: Any) -> "Figure":
        """Draw one of the run's figures as the workflow does.

        Parameters
        ----------
        figure : str
            The figure's name, such as ``"cka_heatmap"``.
        table : DataFrame, optional
            Your own selection of its table's rows. For rows of several runs, use `layerscope.plot`.
        **look
            The settings under ``figures`` in a config, such as `font_size` or `cmap`.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from layerscope.reporting.figures.drawing import draw

        known = {name: (metric.name, spec) for name, (metric, spec) in FIGURES.items()}
        known |= {name: (own, spec) for own in self for name, spec in self._figures(own).items()}
        if figure not in known:
            raise unknown("figure", figure, known)
        name, spec = known[figure]
        if table is not None:
            require_one_run(table)
            self._require_own_checkpoints(name, table)
        options = spec.options | stored_arrays(spec, self.folder)
        options |= {other: self[other] for other in spec.uses if other in self._files}
        rows = self[name] if table is None else table.reset_index(drop=True)
        settings = checked(Look, look, "plot").model_dump()
        return draw(spec.draw, rows, options, settings, subject=self.folder.resolve().name)

    def _require_own_checkpoints(self, name: str, table: pd.DataFrame) -> None:
        """Another run's seeds or checkpoints repeat none of our rows, but do not belong here."""

        def checkpoints(rows: pd.DataFrame) -> set[str]:
            return set(
                map(str, rows[["seed", "checkpoint", "unit"]].drop_duplicates().to_numpy().tolist())
            )

        given, own = checkpoints(table), checkpoints(self[name]) if name in self._files else set()
        if given & own and given - own:
            raise InputError(SEVERAL_RUNS)


def _is_outdated(table: Path) -> bool:
    listed = table.parents[1] / "cache/metrics.json"  # by release 0.1.0, which wrote no receipts
    if not has_receipt(table) and table.parent.name == "metrics" and listed.exists():
        return table.stem not in read_json(listed)
    return is_marked_outdated(table)


def load(run_folder: str | Path) -> Results:
    """Read the tables of a run that the workflow has finished.

    Parameters
    ----------
    run_folder : str or Path
        The run's folder, such as ``results/vit``, or a comparison's, such as
        ``results/compare/base--tuned``.

    Returns
    -------
    Results
        A mapping from each metric's name, ``"answers"`` and ``"findings"`` to a DataFrame. Its
        `plot` method draws any of the run's figures. A table that is out of date is left out.

    Examples
    --------
    >>> import layerscope as ls
    >>> results = ls.load("results/vit")
    >>> table = results["cka"]
    >>> results.plot("cka_heatmap", table[table["pooling"] == "mean"]).savefig("cka.pdf")
    """
    results = Results(Path(run_folder).expanduser())
    if not (results or results._outdated):
        raise InputError(
            f"{run_folder} holds no tables. Expected a run's folder, such as results/vit."
        )
    return results

"""`plot`: the usual figure for a table."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from layerscope.errors import InputError, unknown
from layerscope.metrics.interface.catalog import FIGURES, METRICS
from layerscope.metrics.interface.declaration import Figure, general_figures
from layerscope.reporting.figures.drawing import StyledFigure, apart, draw, draw_on
from layerscope.settings.base import checked
from layerscope.settings.look import Look
from layerscope.storage.tables import require_one_run, tidy


def plot(
    table: pd.DataFrame,
    ax: Any = None,
    hue: str | None = None,
    figure: str | None = None,
    **look: Any,
) -> Axes:
    """Draw the usual figure for a table, with its 95% intervals and chance levels.

    A metric of single layers becomes a curve against depth, and a metric of pairs a heatmap. If
    the table has several checkpoints, the values are plotted against the epoch or step. To draw
    another statistic, pooling or checkpoint, pass only its rows.

    Parameters
    ----------
    table : DataFrame
        A table from `measure` or `load`, any selection of its rows, or a matrix from `cka_matrix`
        or `svcca_matrix`.
    ax : Axes or sequence of Axes, optional
        Where to draw. A figure with several panels fills as many axes as you give, in order. By
        default a new pyplot figure is made.
    hue : str, optional
        A column that tells runs apart, in a table that you joined from several. Each run gets its
        own curve, or its own panel if the figure is a heatmap or has a line for each layer.
    figure : str, optional
        The name of another figure of the metric, such as ``"cka_adjacent"``. `list_metrics` has
        the names.
    **look
        The settings under ``figures`` in a config, such as `cmap`, `limits` or `titles`. On your
        own axes, your Matplotlib style decides the size, fonts and palette.

    Returns
    -------
    Axes
        The first panel. Save the whole figure with ``ax.figure.savefig(path)``.

    Examples
    --------
    >>> import numpy as np, pandas as pd, layerscope as ls
    >>> rng = np.random.default_rng(0)
    >>> tables = [
    ...     ls.measure({"block_01": rng.normal(size=(200, width))}, "twonn").assign(model=name)
    ...     for name, width in (("narrow", 3), ("wide", 9))
    ... ]
    >>> ax = ls.plot(pd.concat(tables), hue="model")
    >>> ax.get_ylabel()
    'TwoNN dimension'
    """
    if not isinstance(table, pd.DataFrame) or table.empty:
        raise InputError("`plot` takes a DataFrame with at least one row, as `measure` returns.")
    given: Any = (table if "statistic" in table else _from_matrix(table)).to_dict("records")
    rows = tidy(given)
    if figure is not None and figure not in FIGURES:
        raise unknown("figure", figure, FIGURES)
    settings = checked(Look, look, "plot").model_dump()
    if settings["pooling"] in rows["pooling"].to_numpy():
        rows = rows[rows["pooling"] == settings["pooling"]]
    chosen = FIGURES[figure][1] if figure else _usual_figure(rows, hue)
    if chosen.reads == "activations":
        raise InputError(f"`{chosen.name}` reads a run's files. Draw it with `load(folder).plot`.")
    if "control" in rows and "shots" not in rows:
        rows = _separated(rows, "control", chosen)
    rows = _separated(rows, hue, chosen) if hue else rows
    require_one_run(rows)
    compares = "seed_b" in rows and chosen.draw == "heatmaps.layer_pairs"
    sides = ["Layer of the first model", "Layer of the second model"]
    options = chosen.options | ({"sides": sides} if compares else {})
    if ax is not None:
        axes = list(np.ravel(ax))
        if (missing := draw_on(axes, chosen.draw, rows, options, settings)) and hue:
            message = (
                f"this figure has {len(axes) + missing} panels, and `ax` has room for {len(axes)}"
            )
            warnings.warn(message, stacklevel=2)
        return axes[0]
    from matplotlib import pyplot

    # Not within our style, whose end would undo what pyplot sets up in a notebook on first use.
    empty = pyplot.figure(FigureClass=StyledFigure, layout="constrained")
    return draw(chosen.draw, rows, options, settings, empty).axes[0]


def _from_matrix(matrix: pd.DataFrame) -> pd.DataFrame:
    if not all(map(pd.api.types.is_numeric_dtype, matrix.dtypes)):
        raise InputError("`plot` needs a `statistic` column, or a matrix of numbers.")
    pairs = pd.MultiIndex.from_product([map(str, matrix.index), map(str, matrix.columns)])
    return pairs.to_frame(False, ["layer_a", "layer_b"]).assign(
        seed=0,
        statistic=matrix.attrs.get("statistic", "similarity"),
        value=matrix.to_numpy().ravel(),
        pairing=matrix.attrs.get("pairing", ""),
        **({"seed_b": 0} if matrix.attrs.get("two_models") else {}),
    )


def _usual_figure(rows: pd.DataFrame, hue: str | None) -> Figure:
    """The first figure that fits, of the metric that shows most of the table's statistics."""
    statistics = list(rows["statistic"].unique())
    runs = rows.groupby(hue) if hue in rows else [(None, rows)]
    is_series = any(own["checkpoint"].nunique() > 1 for _, own in runs)

    def fit(name: str) -> tuple[int, bool]:
        shown = {each for figure in METRICS[name].figures for each in figure.shows}
        return len(shown.intersection(statistics)), name in statistics

    figures = METRICS[max(METRICS, key=fit)].figures
    fitting = [each for each in figures if set(each.shows).intersection(statistics)]
    if "first_to_last" not in statistics:  # that one statistic sums up the whole series
        fitting.sort(key=lambda each: each.series != is_series)
    return fitting[0] if fitting else general_figures(statistics[0])[is_series]


def _separated(rows: pd.DataFrame, hue: str, figure: Figure) -> pd.DataFrame:
    if hue not in rows:
        raise unknown("column for `hue`", hue, map(str, rows.columns))
    if not figure.shows:
        raise InputError(f"`{figure.name}` shows one run. Draw each run on its own axes.")
    return apart(rows, hue)

"""Drawing any figure by the name of its function: as a whole figure, or on the user's axes."""

import io
import textwrap
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from layerscope.errors import Undefined
from layerscope.reporting.figures.canvas import Canvas, mark_far_chance, pooling_name
from layerscope.reporting.figures.style import PLAIN_TEXT, require_font, style
from layerscope.reporting.summaries import require_values


class StyledFigure(Figure):
    """Matplotlib reads colours, fonts and ticks only as it renders, so the look must come along."""

    look: dict[str, Any]

    def draw(self, renderer: Any) -> None:
        with style(self.look):
            super().draw(renderer)

    def savefig(self, *args: Any, **options: Any) -> None:
        with style(self.look):
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        with io.BytesIO() as buffer:
            self.savefig(buffer, format="png", dpi=110)
            return buffer.getvalue()


def apart(rows: pd.DataFrame, column: str, pooling: str | None = None) -> pd.DataFrame:
    """Figures keep poolings apart, so each run's name in this column is joined to its pooling's."""
    if pooling in rows["pooling"].to_numpy():
        rows = rows[rows["pooling"] == pooling]
    names = rows[column].astype(object).fillna("").astype(str)
    if column != "pooling" and rows["pooling"].nunique() > 1:
        names = names + ", " + rows["pooling"].map(pooling_name)
    return rows.assign(pooling=names)


def draw(
    function: str,
    table: pd.DataFrame,
    options: dict[str, Any],
    look: dict[str, Any],
    figure: Any = None,
    subject: str = "",
) -> Figure:
    """Draw a table with a figure's function, on the empty `figure` if one is given.

    `subject` names its run and model.
    """
    figure = figure or StyledFigure(layout="constrained")
    with style(look):
        require_font()
        figure.look = look
        _fill(Canvas(figure, look["cmap"]), function, table, options, look)
        if look["size"]:
            figure.set_size_inches(look["size"])
        if not look["titles"]:
            figure.suptitle("").set_in_layout(False)
        elif subject:
            width = int(figure.get_figwidth() * 120 / look["font_size"])
            lines = [*(textwrap.fill(x, width) for x in subject.split("\n")), figure.get_suptitle()]
            figure.suptitle("\n".join(filter(None, lines)), fontsize="medium", color="0.35")
            if not look["size"]:
                figure.set_figheight(figure.get_figheight() + 0.17 * len(lines))
    return figure


def draw_on(
    axes: Sequence[Axes],
    function: str,
    table: pd.DataFrame,
    options: dict[str, Any],
    look: dict[str, Any],
) -> int:
    """Returns how many panels found no axes. The user's style and figure are left as they are."""
    figure: Any = axes[0].figure
    with mpl.rc_context(PLAIN_TEXT):
        _fill(canvas := Canvas(figure, look["cmap"], axes), function, table, options, look)
    return len(canvas.hidden)


def _fill(
    canvas: Canvas,
    function: str,
    table: pd.DataFrame,
    options: dict[str, Any],
    look: dict[str, Any],
) -> None:
    module, name = function.split(".")
    plot = getattr(import_module(f"layerscope.reporting.figures.{module}"), name)
    if look["pooling"] in table["pooling"].to_numpy():
        table = table[table["pooling"] == look["pooling"]]
    try:
        plot(canvas, require_values(table), **options)
    except Undefined as reason:
        if not canvas.given:
            canvas.figure.clear()
        canvas.explain(canvas.panels(1)[0], str(reason))
    for ax in canvas.axes:
        if not (look["limits"] or canvas.given):
            mark_far_chance(ax)
        if not look["titles"]:
            ax.set_title("")
        if look["limits"] and ax.images:
            ax.images[-1].set_clim(look["limits"])
        elif look["limits"]:
            ax.set_ylim(look["limits"])

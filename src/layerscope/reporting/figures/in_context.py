"""A task's results, with its controls beside them."""

import pandas as pd
from matplotlib.axes import Axes

from layerscope.reporting.figures.canvas import (
    Canvas,
    curve,
    depth_axis,
    depth_curve,
    log_if_wide,
    moment,
    pooling_name,
    time_axis,
    title,
)
from layerscope.reporting.summaries import at_last, layers_of, of, over_seeds, require_values

VARIANTS = {
    "_raw": "Uncentred",
    "_trimmed": "Uncentred, without outliers",
    "": "Centred, without outliers",
}
CONTROLS = {
    "shuffled_order": ("C1", "examples shuffled"),
    "shuffled_labels": ("C2", "labels shuffled"),
    "arbitrary_labels": ("C4", "random labels"),
}


def _with_controls(
    ax: Axes, table: pd.DataFrame, controls: pd.DataFrame | None, statistic: str
) -> None:
    rows, layers = require_values(at_last(of(table, statistic))), layers_of(table)

    for i, (pooling, own) in enumerate(rows.groupby("pooling", sort=False)):
        entry = pooling_name(str(pooling)) if controls is None else "the task"
        depth_curve(ax, layers, own, f"C{i}", entry or None, linewidth=1.8, marker="", zorder=3)
    if controls is not None:
        for name, own in at_last(of(controls, statistic)).groupby("control", sort=False):
            colour, entry = CONTROLS[str(name)]
            line = over_seeds(own, "layer").reindex(layers)["value"]
            ax.plot(range(len(layers)), line, color=colour, label=entry, linewidth=1)
    depth_axis(ax, layers)
    log_if_wide(ax, rows)


def variants(
    canvas: Canvas,
    table: pd.DataFrame,
    statistic: str,
    label: str,
    controls: pd.DataFrame | None = None,
) -> None:
    """A panel for each variant. On one of the user's axes, that is the centred variant."""
    shown = [each for each in VARIANTS.items() if not of(table, statistic + each[0]).empty]
    shown = shown[-len(canvas.given) :]
    for ax, (suffix, name) in zip(canvas.panels(len(shown)), shown, strict=True):
        _with_controls(ax, table, controls, statistic + suffix)
        ax.set(ylabel=label, title=title(name, moment(at_last(table))))
    canvas.legend(table)


def controlled(
    canvas: Canvas,
    table: pd.DataFrame,
    statistic: str,
    label: str,
    controls: pd.DataFrame | None = None,
) -> None:
    [ax] = canvas.panels(1, size=(4.2, 3.0))
    _with_controls(ax, table, controls, statistic)
    ax.set(ylabel=label, title=moment(at_last(table)))
    canvas.legend(table)


def shots(canvas: Canvas, table: pd.DataFrame) -> None:
    [ax], last = canvas.panels(1, size=(3.8, 2.9)), at_last(table)
    for i, (run, rows) in enumerate(last[last["control"] == ""].groupby("pooling", sort=False)):
        line = over_seeds(rows, "shots")
        curve(ax, line.index, line, f"C{3 * i}", str(run) or "the task")
    for marker, (name, own) in zip(
        "+x", last[last["control"] != ""].groupby("control", sort=False), strict=False
    ):
        colour, entry = CONTROLS[str(name)]
        ax.plot(own["shots"], own["value"], marker, color=colour, label=entry, markersize=8)
    ax.set(
        xlabel="Examples in the prompt",
        ylabel="Accuracy on held-out queries",
        ylim=(0, 1.02),
        title=moment(last),
    )
    canvas.legend(table)


def accuracy_by_checkpoint(canvas: Canvas, table: pd.DataFrame) -> None:
    [ax], task = canvas.panels(1, size=(3.8, 2.9)), table[table["control"] == ""]
    full = task[task["shots"] == task["shots"].max()]
    for i, (run, rows) in enumerate(full.groupby("pooling", sort=False)):
        line = over_seeds(rows, "checkpoint")
        curve(ax, line.index, line, f"C{i}", str(run) or None)
    time_axis(ax, table)
    ax.set(ylabel="Accuracy on held-out queries", title=f"{full['shots'].max()} examples")
    canvas.legend(table)

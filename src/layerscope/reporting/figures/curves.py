"""Statistics against depth, time, rank, scale and distance."""

import math
from collections.abc import Sequence
from itertools import pairwise, product

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from layerscope.errors import Undefined
from layerscope.layers import by_depth
from layerscope.reporting import summaries
from layerscope.reporting.figures.canvas import (
    Canvas,
    curve,
    depth_axis,
    depth_curve,
    log_if_wide,
    moment,
    name_ticks,
    plain_log,
    pooling_name,
    shortened,
    time_axis,
    title,
)
from layerscope.reporting.summaries import (
    at_last,
    block_mean,
    has_same_layers,
    layers_of,
    left_out,
    of,
    over_seeds,
    require_values,
    why_undefined,
)

type Panels = list[tuple[str, str]]
"""Statistics and their axis labels."""


def _poolings(table: pd.DataFrame) -> list[tuple[str, str | None, pd.DataFrame]]:
    """A colour, a legend entry and the rows of each pooling."""
    groups = list(table.groupby("pooling", sort=False))
    return [
        (f"C{i}", pooling_name(str(name)) or None, rows) for i, (name, rows) in enumerate(groups)
    ]


def by_layer(canvas: Canvas, table: pd.DataFrame, panels: Panels) -> None:
    last, layers = at_last(table), layers_of(table)
    shown = [(name, label) for name, label in panels if not of(last, name).empty]
    for ax, (name, label) in zip(
        canvas.panels(len(shown), 2 if len(shown) == 4 else 3), shown, strict=True
    ):
        rows = of(last, name)
        if rows["value"].isna().all():
            canvas.explain(ax, why_undefined(rows))
            ax.set_title(label)
            continue
        for colour, entry, pooled in _poolings(rows):
            depth_curve(ax, layers, pooled, colour, entry)
        depth_axis(ax, layers)
        ax.set(ylabel=label, title=moment(rows))
        if (rows["value"].dropna() % 1 == 0).all():
            ax.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        log_if_wide(ax, rows)
    canvas.legend(table)


def _line_per_layer(
    canvas: Canvas,
    groups: list[tuple[str, pd.DataFrame]],
    x: str,
    layers: list[str],
    columns: int = 3,
) -> list[tuple[Axes, pd.DataFrame]]:
    """A panel for each (axis label, rows). Each layer has its own chance level, in its colour."""
    axes = canvas.panels(len(groups), columns)
    colours = canvas.depth_colours(layers, axes)
    for ax, (label, rows) in zip(axes, groups, strict=True):
        for layer, own in rows.groupby("layer", sort=False):
            line = over_seeds(own, x).sort_index()
            curve(ax, line.index, line, colours[str(layer)], alpha=0.1, marker="", linewidth=1)
        ax.set(ylabel=label, title=pooling_name(rows["pooling"].iloc[0]))
        log_if_wide(ax, rows)
    canvas.legend(groups[0][1])
    return list(zip(axes, (rows for _, rows in groups), strict=True))


def _split(table: pd.DataFrame, panels: Panels) -> list[tuple[str, pd.DataFrame]]:
    groups = [
        (label, rows)
        for name, label in panels
        for _, rows in of(table, name).groupby("pooling", sort=False)
        if rows["value"].notna().any()
    ]
    if not groups:
        raise Undefined(why_undefined(table))
    return groups


def by_checkpoint(canvas: Canvas, table: pd.DataFrame, panels: Panels) -> None:
    groups = _split(table, panels)
    columns = 2 if len(groups) == 4 else 3
    for ax, rows in _line_per_layer(canvas, groups, "checkpoint", layers_of(table), columns):
        time_axis(ax, rows)


def spectra(canvas: Canvas, table: pd.DataFrame) -> None:
    groups = _split(at_last(table), [("variance_share", "Share of variance")])
    for ax, rows in _line_per_layer(canvas, groups, "rank", layers_of(table)):
        ax.set(
            xscale="log",
            yscale="log",
            xlabel="Rank of the direction",
            title=title(ax.get_title(), moment(rows)),
        )
        plain_log(ax.xaxis)
        plain_log(ax.yaxis)


def scale(canvas: Canvas, table: pd.DataFrame) -> None:
    groups = _split(at_last(table), [("dimension_scale", "TwoNN dimension")])
    groups = [(label, rows.dropna(subset="value")) for label, rows in groups]
    for ax, rows in _line_per_layer(canvas, groups, "samples", layers_of(table)):
        ax.set(
            xscale="log", xlabel="Samples per estimate", title=title(ax.get_title(), moment(rows))
        )
        plain_log(ax.xaxis)


def by_distance(canvas: Canvas, table: pd.DataFrame) -> None:
    groups = _split(at_last(table), [("coupling_at_distance", "Correlation of tokens")])
    for ax, rows in _line_per_layer(canvas, groups, "distance", layers_of(table)):
        ax.set(xlabel="Distance between them, in patches or tokens", title=moment(rows))


def mean_by_checkpoint(canvas: Canvas, table: pd.DataFrame, statistic: str, label: str) -> None:
    [ax], pairs = canvas.panels(1), of(table, statistic)
    if (means := block_mean(pairs))["value"].isna().all():
        raise Undefined("no two blocks have a value at every checkpoint")
    for colour, entry, rows in _poolings(means):
        line = over_seeds(rows, "checkpoint")
        curve(ax, line.index, line, colour, entry)
    time_axis(ax, table)
    over = "blocks" if "layer" in table else "pairs of blocks"
    ax.set(ylabel=label, title=f"mean over {over}\n{left_out(pairs)}".strip())
    canvas.legend(table)


def adjacent(canvas: Canvas, table: pd.DataFrame, statistic: str, label: str) -> None:
    [ax], layers = canvas.panels(1, size=(3.4, 3.0)), layers_of(table)
    if len(layers) < 2:
        raise Undefined("there is only one layer")
    rows = require_values(summaries.adjacent(at_last(of(table, statistic))))
    for colour, entry, pooled in _poolings(rows):
        depth_curve(ax, layers[1:], pooled, colour, entry)
    name_ticks(ax.xaxis, [f"{a}-{b}" for a, b in pairwise(shortened(layers))])
    ax.set(xlabel="Adjacent layers", ylabel=label, title=moment(rows))
    canvas.legend(table)


def pruning(canvas: Canvas, table: pd.DataFrame) -> None:
    """A line for each length of run, against the run's first block."""
    last = at_last(table)
    layers = by_depth([*last["layer_a"], *last["layer_b"]])
    labels = {"loss_change": "Rise in loss when removed", "angular_distance": "Angular distance"}
    axes, lengths = canvas.panels(2), sorted(last["blocks"].unique())
    colours = canvas.depth_colours([f"{n:g}" for n in lengths], axes, "Blocks removed")
    for ax, (name, label) in zip(axes, labels.items(), strict=True):
        for length, rows in of(last, name).groupby("blocks"):
            line = over_seeds(rows, "layer_a").reindex(layers).assign(chance=math.nan)
            curve(ax, range(len(layers)), line, colours[f"{length:g}"], alpha=0.1, markersize=2.5)
        depth_axis(ax, layers, "First block removed")
        ax.set(ylabel=label, title=moment(last))
        log_if_wide(ax, of(last, name))
    canvas.legend(table)


def same_layer(
    canvas: Canvas, table: pd.DataFrame, panels: Panels, sides: Sequence[str] = ("Layer",)
) -> None:
    """Each layer of one model with the same layer of another, or else with its closest there."""
    if has_same_layers(table):
        rows, across = table[table["layer_a"] == table["layer_b"]], "Layer"
    else:
        table = table.dropna(subset="value")
        closeness = table["value"].where(table["statistic"] != "procrustes", -table["value"])
        places = [table[name] for name in ("seed", "seed_b", "pooling", "statistic", "layer_a")]
        rows = table.loc[closeness.groupby(places, sort=False).idxmax()].assign(chance=math.nan)
        across = f"{sides[0]}, with its best match"
    by_layer(canvas, rows.assign(layer=rows["layer_a"]), panels)
    for ax in canvas.axes:
        ax.set_xlabel(across)


def training(canvas: Canvas, table: pd.DataFrame) -> None:
    for ax, name in zip(canvas.panels(2), ("loss", "accuracy"), strict=True):
        splits = {"train": "training (augmented)", "val": "validation"}
        lines = product(table.groupby("pooling", sort=False), splits.items())
        for i, ((run, rows), (split, entry)) in enumerate(lines):
            line = over_seeds(of(rows, f"{split}_{name}"), "checkpoint")
            curve(ax, line.index, line, f"C{i}", title(str(run), entry))
        time_axis(ax, table)
        ax.set_ylabel(name.capitalize())
    canvas.legend(table)

"""Points: samples, concepts, tokens and blocks."""

from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from layerscope.errors import Undefined
from layerscope.layers import blocks, evenly
from layerscope.reporting.figures.canvas import Canvas, clipped, moment, pooling_name, title
from layerscope.reporting.summaries import (
    at_last,
    first_seed,
    layers_of,
    of,
    over_seeds,
    require_values,
    why_undefined,
)

MOST_LABELS = 30


def _last_of(table: pd.DataFrame, statistic: str) -> pd.DataFrame:
    return of(at_last(first_seed(table)), statistic)


def by_label(
    canvas: Canvas, table: pd.DataFrame, axis: str, through_training: bool = False
) -> None:
    """A panel for each layer, or for some checkpoints of the deepest layer."""
    rows, across = _last_of(table, table["statistic"].iloc[0]), "layer"
    if through_training:
        shown = table["checkpoint"].isin(evenly(sorted(table["checkpoint"].unique()), 4))
        rows, across = (
            first_seed(table[shown & (table["layer"] == layers_of(table)[-1])]),
            "checkpoint",
        )
        rows = pd.concat([own for _, own in rows.groupby("pooling", sort=False)])
    require_values(rows)
    labels = sorted(rows.dropna(subset="value")["label"].unique())
    palette = (
        rcParams["axes.prop_cycle"].by_key()["color"]
        if len(labels) <= MOST_LABELS
        else canvas.colours(len(labels), "hsv")
    )
    marks = {
        label: (colour, "os^"[i // 10 % 3])
        for i, (label, colour) in enumerate(zip(labels, cycle(palette), strict=False))
    }
    groups = list(rows.groupby(["pooling", across], sort=False))
    for ax, ((pooling, place), own) in zip(
        canvas.panels(len(groups), min(rows[across].nunique(), 4), (2.5, 2.4)), groups, strict=True
    ):
        points = own.dropna(subset="value")
        name = moment(own) if through_training else clipped(str(place))
        ax.set_title(title(name, pooling_name(str(pooling))))
        if points.empty:
            canvas.explain(ax, why_undefined(own))
            continue
        for label, alike in points.groupby("label"):
            colour, marker = marks[label]
            ax.scatter(
                alike["value"],
                alike["y"],
                color=colour,
                marker=marker,
                s=20 if len(points) < 100 else 7,
                linewidths=0,
            )
        x, y = (f" ({points[s].iloc[0]:.0%})" if s in points else "" for s in ("share", "share_y"))
        if left_out := len(own) - len(points):
            x += f"\n{left_out} outlier(s) left out"
        ax.set(xlabel=f"{axis} 1{x}", ylabel=f"{axis} 2{y}")
    shared = clipped(rows["layer"].iloc[0]) if through_training else moment(rows)
    canvas.heading(title(shared, f"{max(len(own) for _, own in groups):,} samples"))
    if 1 < len(labels) <= MOST_LABELS:
        handles = [
            Line2D([], [], color=colour, marker=marker, linestyle="", markersize=5)
            for colour, marker in marks.values()
        ]
        names = [clipped(label) for label in labels]
        canvas.key(
            handles, names, "outside right center", title="Label", ncols=-(-len(labels) // 12)
        )


def _annotate(ax: Axes, x: np.ndarray, y: np.ndarray, texts: list[str]) -> None:
    """Put each text on the side of its point that is farthest from what is already there."""
    ax.margins(0.22)
    points = np.column_stack([(v - v.min()) / (np.ptp(v) or 1) for v in (x, y)])
    sides = np.array(
        [(0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1), (0, 2.4), (0, -2.4)]
    )
    taken = list(points)
    for i, text in enumerate(texts):
        half = np.array([0.022 * len(text) + 0.03, 0.06])
        spots = points[i] + sides * half
        others = np.delete(np.array(taken), i, axis=0)
        room = (np.abs(spots[:, None] - others) / half).max(axis=2).min(axis=1, initial=1.6)
        best = int(room.argmax())
        taken += [spots[best] + (shift * half[0], 0) for shift in (-0.7, 0, 0.7)]
        dx, dy = sides[best]
        align: dict[str, Any] = {
            "ha": ("center", "left", "right")[int(np.sign(dx))],
            "va": ("center", "bottom", "top")[int(np.sign(dy))],
        }
        ax.annotate(
            text,
            (x[i], y[i]),
            (4 * dx, 3 * dy * abs(dy) ** 0.6),
            textcoords="offset points",
            fontsize="small",
            **align,
        )


def concept_map(canvas: Canvas, table: pd.DataFrame) -> None:
    rows = _last_of(table, "position")
    scores = _last_of(table, "p_value").set_index("layer")
    names = layers_of(rows)
    layers = names if len(names) <= 4 else evenly(blocks(names), 3)
    for ax, layer in zip(canvas.panels(len(layers), 3, (3.3, 3.1)), layers, strict=True):
        own = rows[rows["layer"] == layer]
        x, y = own["value"].to_numpy(), own["y"].to_numpy()
        path = [*range(len(x)), 0] if scores.loc[layer, "test"] == "tour" else list(range(len(x)))
        ax.plot(x[path], y[path], color="0.75", zorder=1)
        ax.scatter(x, y, c=range(len(x)), cmap=canvas.cmap, s=30, zorder=2)
        _annotate(ax, x, y, [clipped(label) for label in own["label"]])
        ax.set(
            xlabel="PC 1",
            ylabel="PC 2",
            title=f"{clipped(layer)}, p = {scores.loc[layer, 'value']:.2g}",
        )


def trajectories(canvas: Canvas, table: pd.DataFrame) -> None:
    rows = _last_of(table, "trajectory")
    [ax] = canvas.panels(1, size=(4.4, 3.4))
    if rows.empty:
        raise Undefined("no two layers have the same tokens and width")
    for _, path in rows.groupby("position"):
        ax.plot(path["value"], path["y"], color="0.8", linewidth=0.5, zorder=1)
    ax.scatter(
        rows["value"],
        rows["y"],
        c=rows["layer"].map(canvas.depth_colours(layers_of(rows), [ax])).tolist(),
        s=9,
        zorder=2,
    )
    ax.set(xlabel="PC 1 of all layers", ylabel="PC 2 of all layers", title=moment(rows))


def redundancy(canvas: Canvas, table: pd.DataFrame) -> None:
    last = at_last(table)
    cost, likeness = (
        over_seeds(of(last, name), "layer") for name in ("loss_change", "input_similarity")
    )
    both = cost.join(likeness["value"].rename("x")).dropna(subset=["value", "x"])
    [ax] = canvas.panels(1, size=(4.0, 3.2))
    ax.axhline(0, color="0.3", linestyle=":", linewidth=1)
    ax.vlines(both["x"], both["low"], both["high"], color="0.8", zorder=1)
    colours = canvas.depth_colours(list(cost.index), [ax])
    ax.scatter(both["x"], both["value"], c=[colours[name] for name in both.index], s=24, zorder=2)
    ax.set(
        xlabel="CKA of a block's output with its input",
        ylabel="Rise in loss when skipped",
        title=moment(last),
    )

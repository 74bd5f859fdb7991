"""Matrices: of layers, of checkpoints, of tokens and of heads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from layerscope.layers import blocks, by_depth, evenly
from layerscope.reporting.figures.canvas import (
    Canvas,
    clipped,
    moment,
    name_ticks,
    pooling_name,
    shortened,
    title,
)
from layerscope.reporting.figures.style import colour_map
from layerscope.reporting.summaries import at_last, first_seed, layers_of, of
from layerscope.storage.activations import open_activations
from layerscope.storage.series import Checkpoint


def _matrix(
    ax: Axes,
    rows: pd.DataFrame,
    index: str,
    columns: str,
    names: Sequence[Sequence[Any]],
    most: int = 16,
    **limits: Any,
) -> Any:
    """The mean over seeds, with undefined cells in grey."""
    values = (
        rows.groupby([index, columns])["value"]
        .mean()
        .unstack()
        .reindex(index=names[0], columns=names[1])
    )
    ax.set_facecolor("0.8")
    for axis, labels in zip((ax.yaxis, ax.xaxis), names, strict=True):
        name_ticks(
            axis,
            shortened([label if isinstance(label, str) else f"{label:.0f}" for label in labels]),
            most,
        )
    return ax.imshow(
        values.to_numpy(float), origin="lower", aspect="auto", interpolation="nearest", **limits
    )


def layer_pairs(
    canvas: Canvas,
    table: pd.DataFrame,
    statistic: str,
    label: str,
    sides: Sequence[str] = ("Layer", "Layer"),
    from_0_to_1: bool = True,
) -> None:
    last = at_last(of(table, statistic))
    limits = [last["value"].min(), last["value"].max(), *[0, 1] * from_0_to_1]
    scale = Normalize(min(limits), max(limits))
    groups = list(last.groupby("pooling", sort=False))
    axes = canvas.panels(len(groups), size=(3.5, 3.1))
    for ax, (pooling, rows) in zip(axes, groups, strict=True):
        names = [by_depth(rows[side].unique()) for side in ("layer_a", "layer_b")]
        image = _matrix(
            ax, rows, "layer_a", "layer_b", names, norm=scale, cmap=colour_map(canvas.cmap)
        )
        different = rows.loc[(rows["layer_a"] != rows["layer_b"]), "chance"].dropna()
        ends = dict.fromkeys(f"{level:.2f}" for level in (different.min(), different.max()))
        chance = f"chance {' to '.join(ends)}" if len(different) else ""
        ax.set(
            ylabel=sides[0],
            xlabel=sides[1],
            title=f"{title(pooling_name(str(pooling)), moment(rows))}\n{chance}".strip(),
        )
    canvas.colorbar(image, ax=axes, label=label, aspect=30, pad=0.02)
    if pairing := next(iter(last.get("pairing", ())), ""):
        canvas.footnote(f"{pairing.capitalize()}.")


def run_pairs(canvas: Canvas, table: pd.DataFrame) -> None:
    """Each cell gives its value, and below it the chance level of such a maximum."""
    runs = list(dict.fromkeys([*table["run_a"], *table["run_b"]]))
    both = pd.concat([table, table.assign(run_a=table["run_b"], run_b=table["run_a"])])
    side = max(3.0, 1.2 + 0.6 * len(runs))
    [ax] = canvas.panels(1, size=(side + 0.6, side))
    image = _matrix(ax, both, "run_a", "run_b", [runs, runs], len(runs), vmin=0, vmax=1)
    for (a, b), own in both.groupby(["run_a", "run_b"])[["value", "chance"]].mean().iterrows():
        text, colour = "{:.2f}\n({:.2f})".format(*own), "black" if own["value"] > 0.6 else "white"
        ax.text(runs.index(b), runs.index(a), text, ha="center", va="center", color=colour)
    ax.set(xlabel="Run", ylabel="Run", title="best pair of blocks (chance)")
    canvas.colorbar(image, ax=ax, label="Debiased CKA", aspect=30, pad=0.02)


def checkpoint_pairs(canvas: Canvas, table: pd.DataFrame) -> None:
    rows = of(table, "stability").astype({"checkpoint": float})
    rows = pd.concat(
        [rows, rows.assign(checkpoint=rows["checkpoint_b"], checkpoint_b=rows["checkpoint"])]
    )
    layers = evenly(blocks(layers_of(table)), 4)
    numbers = sorted(rows["checkpoint"].unique())
    shown = rows[rows["layer"].isin(layers)]
    groups = list(shown.groupby(["pooling", "layer"], sort=False))
    lowest = min(np.floor(10 * shown["value"].min()) / 10, 0.9)
    axes = canvas.panels(len(groups), len(layers), (2.1, 2.0))
    unit = table["unit"].iloc[0].capitalize()
    for ax, ((pooling, layer), own) in zip(axes, groups, strict=True):
        image = _matrix(
            ax, own, "checkpoint", "checkpoint_b", [numbers, numbers], 5, vmin=lowest, vmax=1
        )
        ax.set(
            xlabel=unit, ylabel=unit, title=title(clipped(str(layer)), pooling_name(str(pooling)))
        )
    canvas.colorbar(image, ax=axes, label="CKA", aspect=30, pad=0.02)


def token_grid(canvas: Canvas, table: pd.DataFrame, activations: str) -> None:
    """Draw the first seed's token covariance, from the matrices that extraction stored."""
    rows = first_seed(table).dropna(subset="value")
    names, first = layers_of(rows), rows.iloc[0]
    layers = list(dict.fromkeys([names[0], *evenly(blocks(names), 3)]))
    numbers: list[Any] = rows["checkpoint"].dropna().unique().tolist() or [None]
    if len(numbers) > 4:  # as in the paper: the first epoch, a fifth, a half and the end
        trained = [number for number in numbers if number]
        numbers = [
            trained[max(round(share * len(trained)) - 1, i)]
            for i, share in enumerate((0, 0.2, 0.5, 1))
        ]
    axes = canvas.panels(
        len(layers) * len(numbers), len(numbers) if len(numbers) > 1 else 2, (2.4, 1.9)
    )
    for column, number in enumerate(numbers):
        name = Checkpoint(number, first["unit"]).name
        with open_activations(Path(activations, f"seed_{first['seed']}/{name}.h5")) as stored:
            for ax, layer in zip(axes[column :: len(numbers)], layers, strict=True):
                matrix = stored.moments[layer][f"{first['center']}/covariance"]
                # One outlier token would wash out the rest.
                limit = np.quantile(np.abs(matrix), 0.995)
                image = ax.imshow(
                    matrix, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest"
                )
                canvas.colorbar(
                    image, ax=ax, format="{x:.2g}", ticks=ticker.MaxNLocator(4, symmetric=True)
                )
                ax.set_title(
                    title(clipped(layer), "" if number is None else f"{first['unit']} {number:,}")
                )
                for axis in (ax.xaxis, ax.yaxis):
                    axis.set_major_locator(ticker.MaxNLocator(4, integer=True))
    canvas.figure.supxlabel("Token", fontsize="medium")
    canvas.figure.supylabel("Token", fontsize="medium")


def heads(canvas: Canvas, table: pd.DataFrame) -> None:
    last = at_last(first_seed(table))
    shown = {
        "head_entropy": "Entropy (0 to 1)",
        "head_distance": "Mean distance",
        "head_sink": "Weight on the top token",
    }
    for ax, (name, label) in zip(canvas.panels(3, size=(2.9, 3.0)), shown.items(), strict=True):
        rows = of(last, name)
        image = _matrix(ax, rows, "layer", "head", [layers_of(rows), sorted(rows["head"].unique())])
        canvas.colorbar(image, ax=ax, label=label)
        ax.set(xlabel="Head", ylabel="Block", title=moment(rows))


def rollout(canvas: Canvas, table: pd.DataFrame, images: str | None = None) -> None:
    rows = of(at_last(first_seed(table)), "rollout")
    examples = list(rows.groupby("example"))
    on_images = rows["row"].notna().all()
    axes = canvas.panels(
        len(examples), 3 if on_images else 1, (2.2, 2.1) if on_images else (6.8, 1.4)
    )
    for ax, (_, own) in zip(axes, examples, strict=True):
        ax.set_title(clipped(own["sample_id"].iloc[0], 28 if on_images else 60))
        if not on_images:
            ax.bar(own["column"], own["value"])
            ax.set(ylabel="Share", xlabel="Token position")
            ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
            continue
        shares, box = own.pivot(index="row", columns="column", values="value"), (0.0, 1.0, 0.0, 1.0)
        if images and Path(images).exists():
            pixels = np.load(images, mmap_mode="r")[int(own["example"].iloc[0])]
            ax.imshow(pixels.mean(axis=0), cmap="gray", extent=box)
        image = ax.imshow(shares, alpha=0.6, extent=box, interpolation="nearest", vmin=0)
        canvas.colorbar(image, ax=ax, label="Share", format="{x:.2g}", shrink=0.8)
        ax.set_axis_off()

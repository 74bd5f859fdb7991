"""The shape of the loss."""

import numpy as np
import pandas as pd

from layerscope.reporting.figures.canvas import Canvas, curve, moment, plain_log, time_axis
from layerscope.reporting.summaries import at_last, first_seed, of, over_seeds, why_undefined

LABELS = {
    "hessian_eigenvalue": "Largest Hessian eigenvalues",
    "hessian_trace": "Hessian trace",
    "gradient_alignment": "Cosine of two batches' gradients",
    "noise_scale": "Gradient noise scale",
}


def curvature(canvas: Canvas, table: pd.DataFrame) -> None:
    numbered = table.assign(checkpoint=table["checkpoint"].fillna(0), rank=table["rank"].fillna(0))
    for ax, (name, label) in zip(canvas.panels(4, 2), LABELS.items(), strict=True):
        rows = of(numbered, name)
        if rows["value"].isna().all():
            canvas.explain(ax, why_undefined(rows))
            continue
        for i, (rank, own) in enumerate(rows.groupby("rank")):
            line = over_seeds(own, "checkpoint")
            curve(ax, line.index, line, f"C{i}", f"eigenvalue {rank:g}" if rank else None)
        time_axis(ax, numbered)
        if rows["checkpoint"].nunique() == 1:
            ax.set_xticks([rows["checkpoint"].iloc[0]], [moment(table) or "the model"])
        ax.set_ylabel(label)
    canvas.legend(table)


def density(canvas: Canvas, table: pd.DataFrame) -> None:
    [ax], rows = canvas.panels(1, size=(4.0, 2.9)), of(table, "hessian_density")
    groups = [own for _, own in rows.groupby("checkpoint", dropna=False)]
    for own, colour in zip(groups, canvas.colours(len(groups)), strict=True):
        weights = own["weight"] / own["weight"].sum()
        ax.vlines(own["value"], 0, weights, color=colour, linewidth=0.6, alpha=0.6)
        ax.plot(own["value"], weights, "o", color=colour, label=moment(own) or None)
    ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(rows["value"].abs().max()) - 1))
    ax.set(yscale="log", xlabel="Eigenvalue", ylabel="Share of the spectrum")
    ax.xaxis.set_major_formatter("{x:g}")
    plain_log(ax.yaxis)
    canvas.legend(table)


def surface(canvas: Canvas, table: pd.DataFrame) -> None:
    first = first_seed(table)
    path, plane = of(first, "path_loss"), at_last(of(first, "slice_loss"))
    *along, across = canvas.panels(1 if path.empty else 2, size=(3.6, 2.9))
    for ax in along:
        for _, own in path.groupby("checkpoint"):
            places = own["checkpoint_b"] + own["x"] * (
                own["checkpoint"].astype(float) - own["checkpoint_b"]
            )
            ax.plot(places, own["value"], "o-", color="C0", markevery=[0, -1])
        time_axis(ax, path)
        ax.set(ylabel="Loss", title="Straight paths between checkpoints")
    losses = plane.pivot(index="y", columns="x", values="value")
    canvas.colorbar(
        across.contourf(losses.columns, losses.index, losses, levels=14), ax=across, label="Loss"
    )
    across.set(
        xlabel="First direction",
        ylabel="Second direction",
        title=f"Around {moment(plane) or 'the model'}",
    )

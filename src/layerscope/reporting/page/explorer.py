"""The data behind the report's interactive plots, cut down to what they show."""

from typing import Any

import numpy as np
import pandas as pd

from layerscope.layers import evenly
from layerscope.reporting.summaries import first_seed, layers_of, of

MOST_NUMBERS = 400_000
"""Per plot. A longer series is thinned evenly, so that the file stays small."""


def _thinned(table: pd.DataFrame, per_row: int) -> list[tuple[str, pd.DataFrame]]:
    groups = [rows for _, rows in table.groupby("checkpoint", dropna=False)]
    kept = evenly(groups, max(MOST_NUMBERS // (per_row * len(groups[0])), 2))
    return [
        (
            "the model"
            if pd.isna(g["checkpoint"].iloc[0])
            else f"{g['unit'].iloc[0]} {g['checkpoint'].iloc[0]}",
            g,
        )
        for g in kept
    ]


def _rounded(values: Any, digits: int) -> Any:
    values = np.asarray(values, float).round(digits)
    return np.where(np.isnan(values), np.array(None), values).tolist()


def heatmaps(name: str, table: pd.DataFrame) -> list[dict[str, Any]]:
    """The explorer's heatmaps of a metric of pairs, averaged over seeds."""
    layers, plots = layers_of(table), []
    for pooling, rows in of(table, name).groupby("pooling", sort=False):
        steps = _thinned(rows, 4)
        means = (
            own.groupby(["layer_a", "layer_b"])["value"]
            .mean()
            .unstack()
            .reindex(index=layers, columns=layers)
            for _, own in steps
        )
        frames = [_rounded(mean, 3) for mean in means]
        plots.append(
            {
                "kind": "heatmap",
                "name": f"{name}, {pooling}",
                "layers": layers,
                "steps": [s for s, _ in steps],
                "frames": frames,
            }
        )
    return plots


def projections(name: str, table: pd.DataFrame) -> list[dict[str, Any]]:
    """The explorer's scatter plots of the samples, from the first seed."""
    first, plots = first_seed(table), []
    if "sample_id" not in first:
        return []
    for (pooling, layer), rows in first[first["sample_id"] != ""].groupby(
        ["pooling", "layer"], sort=False
    ):
        steps = _thinned(rows, 12)
        plots.append(
            {
                "kind": "points",
                "name": f"{name}, {pooling}, {layer}",
                "ids": steps[0][1]["sample_id"].tolist(),
                "labels": steps[0][1]["label"].tolist(),
                "steps": [step for step, _ in steps],
                "frames": [_rounded(own[["value", "y"]].T, 2) for _, own in steps],
            }
        )
    return plots


def plots(name: str, table: pd.DataFrame) -> list[dict[str, Any]]:
    if "layer_a" in table:
        return heatmaps(name, table)
    return projections(name, table) if name in ("pca", "tsne") else []

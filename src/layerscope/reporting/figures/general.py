"""Figures of any statistic, such as a user's own metric, of single layers or of pairs."""

import pandas as pd

from layerscope.reporting.figures import curves, heatmaps
from layerscope.reporting.figures.canvas import Canvas


def by_layer(canvas: Canvas, table: pd.DataFrame, statistic: str, label: str) -> None:
    if "layer_a" in table:
        heatmaps.layer_pairs(canvas, table, statistic, label, from_0_to_1=False)
    else:
        curves.by_layer(canvas, table, [(statistic, label)])


def by_checkpoint(canvas: Canvas, table: pd.DataFrame, statistic: str, label: str) -> None:
    if "layer_a" in table:
        curves.mean_by_checkpoint(canvas, table, statistic, label)
    else:
        curves.by_checkpoint(canvas, table, [(statistic, label)])

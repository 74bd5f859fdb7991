"""Drawing any figure by the name of its function, in one style."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from layerscope.errors import InputError, Undefined, unknown
from layerscope.figures.canvas import Canvas
from layerscope.summaries import require_values

FALLBACK_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "PingFang SC",
    "Hiragino Sans",
    "Microsoft YaHei",
    "WenQuanYi Zen Hei",
    "Droid Sans Fallback",
    "Arial Unicode MS",
)


@cache
def _fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return ["DejaVu Sans", *(name for name in FALLBACK_FONTS if name in installed)]


def style(look: dict[str, Any]) -> Any:
    """A context in which to draw and save."""
    size = look["font_size"]
    try:
        settings = mpl.RcParams(
            sns.axes_style("ticks")
            | {
                "axes.prop_cycle": cycler(color=sns.color_palette(look["palette"])),
                "axes.spines.top": False,
                "axes.spines.right": False,
                "font.family": _fonts(),
                "font.size": size,
                "axes.titlesize": size,
                "figure.titlesize": size + 1,
                "xtick.labelsize": size - 1,
                "ytick.labelsize": size - 1,
                "legend.fontsize": size - 1,
                "legend.frameon": False,
                "lines.linewidth": 1.3,
                "lines.markersize": 3,
                "image.cmap": mpl.colormaps[look["cmap"]].name,
                "savefig.dpi": look["dpi"],
                "pdf.fonttype": 42,
                "svg.hashsalt": "layerscope",
                "text.parse_math": False,  # a label such as $5 is text
            }
            | look["rc"]
        )
    except (KeyError, ValueError) as error:
        raise InputError(f"figures: {error}") from None
    return mpl.rc_context(settings)


class StyledFigure(Figure):
    """Matplotlib reads colours, fonts and ticks only as it renders, so the look must come along."""

    look: dict[str, Any]

    def draw(self, renderer: Any) -> None:
        with style(self.look):
            super().draw(renderer)

    def savefig(self, *args: Any, **options: Any) -> None:
        with style(self.look):
            super().savefig(*args, **options)


def draw(
    function: str, table: pd.DataFrame, options: dict[str, Any], look: dict[str, Any], folder: Path
) -> Figure:
    module, name = function.split(".")
    if look["pooling"] in table["pooling"].to_numpy():
        table = table[table["pooling"] == look["pooling"]]
    with style(look):
        _require_font()
        figure = StyledFigure(layout="constrained")
        figure.look, canvas = look, Canvas(figure, look["cmap"], folder)
        plot = getattr(import_module(f"layerscope.figures.{module}"), name)
        try:
            plot(canvas, require_values(table), **options)
        except Undefined as reason:
            figure.clear()
            canvas.explain(canvas.panels(1)[0], str(reason))
        _adjust(figure, look)
    return figure


def _require_font() -> None:
    for family in mpl.rcParams["font.family"]:
        try:
            font_manager.findfont(
                font_manager.FontProperties(family=family), fallback_to_default=False
            )
        except ValueError:
            cause = unknown("font", family, font_manager.get_font_names())
            raise InputError(f"figures.rc: {cause} Install it, or write `serif`.") from None


def _adjust(figure: Figure, look: dict[str, Any]) -> None:
    if look["size"]:
        figure.set_size_inches(look["size"])
    if not look["titles"]:
        figure.suptitle("").set_in_layout(False)
    for ax in (ax for ax in figure.axes if ax.get_label() != "<colorbar>"):
        if not look["titles"]:
            ax.set_title("")
        if look["limits"] and ax.images:
            ax.images[-1].set_clim(look["limits"])
        elif look["limits"]:
            ax.set_ylim(look["limits"])

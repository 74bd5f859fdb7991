"""The one style of all figures. Seaborn is slow to import, so only its own names load it."""

from functools import cache
from typing import Any

import matplotlib as mpl
from matplotlib import font_manager
from matplotlib.colors import Colormap
from matplotlib.rcsetup import cycler

from layerscope.errors import InputError, unknown

COLOUR_BLIND = "#0173b2 #de8f05 #029e73 #d55e00 #cc78bc #ca9161 #fbafe4 #949494 #ece133 #56b4e9"
"""Seaborn's palette `colorblind`."""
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
PLAIN_TEXT: Any = {"text.parse_math": False}
"""A label such as $5 is text."""


def style(look: dict[str, Any]) -> Any:
    """A context in which to draw and save."""
    size = look["font_size"]
    inked = ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color")
    try:
        settings = mpl.RcParams(
            dict.fromkeys(inked, "0.15")
            | PLAIN_TEXT
            | {
                "figure.facecolor": "white",
                "axes.facecolor": "white",
                "axes.grid": False,
                "axes.prop_cycle": cycler(color=_palette(look["palette"])),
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
                "lines.solid_capstyle": "round",
                "image.cmap": colour_map(look["cmap"]).name,
                "savefig.dpi": look["dpi"],
                "pdf.fonttype": 42,
                "svg.hashsalt": "layerscope",
            }
            | look["rc"]
        )
    except (KeyError, ValueError) as error:
        raise InputError(f"figures: {error}") from None
    return mpl.rc_context(settings)


def colour_map(name: str) -> Colormap:
    if name not in mpl.colormaps:
        import seaborn  # noqa: F401  (it registers its own, such as `rocket`)
    return mpl.colormaps[name]


def _palette(palette: str | list[str]) -> Any:
    if palette == "colorblind":
        return COLOUR_BLIND.split()
    import seaborn

    return seaborn.color_palette(palette)


@cache
def _fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return ["DejaVu Sans", *(name for name in FALLBACK_FONTS if name in installed)]


def require_font() -> None:
    for family in mpl.rcParams["font.family"]:
        try:
            font_manager.findfont(
                font_manager.FontProperties(family=family), fallback_to_default=False
            )
        except ValueError:
            cause = unknown("font", family, font_manager.get_font_names())
            raise InputError(f"figures.rc: {cause} Install it, or write `serif`.") from None

"""The settings of a figure's appearance."""

from typing import Literal

from pydantic import Field, PositiveInt

from layerscope.settings.base import Arguments, Section


class Look(Section):
    size: tuple[float, float] | None = None
    """The width and height in inches (chosen to suit the figure)."""
    font_size: float = Field(9, gt=0)
    """The font size in points."""
    cmap: str = "viridis"
    """The colour map for depth and for heatmaps."""
    palette: str | list[str] = "colorblind"
    """A seaborn palette, or a list of colours, for everything else."""
    pooling: Literal["cls", "mean", "last", "span", "tokens"] | None = None
    """Show only this pooling, in the figures that have it (all)."""
    titles: bool = True
    """Whether panels have titles."""
    limits: tuple[float, float] | None = None
    """The range of a heatmap's colours, or else of the vertical axis (to suit the values)."""
    dpi: PositiveInt = 150
    """The resolution of PNG files, in dots per inch."""
    rc: Arguments = {}
    """Any other Matplotlib setting, such as `font.family: serif`."""

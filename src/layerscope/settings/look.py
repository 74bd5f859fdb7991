"""The settings of a figure's appearance."""

from pydantic import Field, PositiveInt, field_validator

from layerscope.settings.base import Arguments, Section, checked_pooling


class Look(Section):
    size: tuple[float, float] | None = None
    """The width and height in inches (chosen to suit the figure)."""
    font_size: float = Field(9, gt=0)
    """The font size in points."""
    cmap: str = "viridis"
    """The colour map for depth and for heatmaps."""
    palette: str | list[str] = "colorblind"
    """A seaborn palette, or a list of colours, for everything else."""
    pooling: str | None = None
    """Show only this pooling, in the figures that have it (all)."""
    titles: bool = True
    """Whether panels have titles."""
    limits: tuple[float, float] | None = None
    """The range of a heatmap's colours, or else of the vertical axis (to suit the values)."""
    dpi: PositiveInt = 150
    """The resolution of PNG files, in dots per inch."""
    rc: Arguments = {}
    """Any other Matplotlib setting, such as `font.family: serif`."""

    @field_validator("pooling")
    @classmethod
    def _known_pooling(cls, given: str | None) -> str | None:
        return given if given in (None, "tokens") else checked_pooling(given)

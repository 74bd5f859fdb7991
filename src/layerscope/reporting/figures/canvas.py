"""The parts that figures are made of: panels, axes of depth and time, curves with their bands."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from layerscope.reporting.figures.style import colour_map
from layerscope.reporting.summaries import over_seeds
from layerscope.storage.series import common_start
from layerscope.wording import number

SHORT = {"patch_embed": "patch", "pos_embed": "pos", "final_norm": "norm"}
POOLINGS = {
    "cls": "class token",
    "mean": "mean token",
    "last": "last token",
    "span": "marked tokens",
    "tokens": "all tokens",
    "none": "each token",
    "given": "",
}
CHANCE = "chance"
BACKGROUND = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}


def shortened(layers: Sequence[str]) -> list[str]:
    """Names for ticks. Paths such as `model.layers.3.mlp` keep only the parts that differ."""
    paths = [name.split(".") for name in layers if "." in name]
    start, end = (
        len(common_start(each)) if len(paths) > 1 else 0
        for each in ([path[:-1] for path in paths], [path[::-1] for path in paths])
    )

    def short(name: str) -> str:
        if "." in name:
            parts = name.split(".")[start:]
            return clipped(".".join(parts[: max(len(parts) - end, 1)]))
        number = name.removeprefix("block_")
        return str(int(number)) if number.isdecimal() else SHORT.get(name, clipped(name))

    return list(map(short, layers))


def clipped(text: str, width: int = 20) -> str:
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-width // 2 :]}"


def pooling_name(pooling: str) -> str:
    return POOLINGS.get(pooling, pooling.replace("position_", "position "))


def moment(table: pd.DataFrame) -> str:
    """The checkpoint that these rows belong to, as text for a title, such as `epoch 20`."""
    first = table.iloc[0]
    if table["checkpoint"].nunique(dropna=False) > 1:
        return "last checkpoint of each"
    return "" if pd.isna(first["checkpoint"]) else f"{first['unit']} {first['checkpoint']:,}"


def title(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def name_ticks(axis: Any, names: Sequence[str], most: int = 16, offset: float = 0) -> None:
    step = -(-len(names) // most)
    places = list(range(0, len(names), step))
    if places[-1] != len(names) - 1:
        places[-1] = len(names) - 1
    labels = [names[i] for i in places]
    axis.set_ticks([i + offset for i in places], labels)
    for label in axis.get_ticklabels():
        label.set_rotation(
            90 if axis.axis_name == "x" and (len(label.get_text()) > 2 or len(places) > 12) else 0
        )


def depth_axis(ax: Axes, layers: Sequence[str], label: str = "Layer") -> None:
    name_ticks(ax.xaxis, shortened(layers))
    ax.set(xlabel=label, xlim=(-0.5, len(layers) - 0.5))


def plain_log(axis: Any) -> None:
    """Label a log axis with plain numbers, because mathematical text is switched off."""
    low, high = sorted(axis.get_view_interval())
    if low > 0 and high / low < 200:
        axis.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if high / low > 6 else (1, 1.5, 2, 3, 4, 6, 8))
        )
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def time_axis(ax: Axes, table: pd.DataFrame) -> None:
    numbers = np.unique(table["checkpoint"].dropna().to_numpy(float))
    ax.set_xlabel(str(table["unit"].iloc[0]).capitalize() or "Checkpoint")
    if len(numbers) > 3 and np.median(numbers) - numbers[0] < 0.15 * np.ptp(numbers):
        ax.set_xscale(
            "symlog", linthresh=10 ** np.floor(np.log10(numbers[numbers > 0][0])), linscale=0.5
        )
        ax.set_xlim(left=0.9 * numbers[0])
    else:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def curve(
    ax: Axes,
    x: Any,
    rows: pd.DataFrame,
    colour: Any,
    label: str | None = None,
    alpha: float = 0.2,
    **style: Any,
) -> None:
    """Values with their band, and their chance level as a dotted line."""
    x = np.asarray(x, float)
    if len(x) == 1:  # a band or a dotted line through one point would have no width
        x, rows = x + np.array([-0.2, 0, 0.2]), rows.iloc[[0, 0, 0]]
        style |= {"markevery": [1], "marker": "o", "linestyle": ""}
    style.setdefault("marker", "o" if len(x) <= 40 else "")
    ax.plot(x, rows["value"], color=colour, label=label, **style)
    if (rows["high"] > rows["low"]).any():
        ax.fill_between(
            x, rows["low"], rows["high"], color=colour, alpha=alpha, linewidth=0, gid="band"
        )
    if rows["chance"].notna().any():
        ax.plot(x, rows["chance"], color=colour, linestyle=":", linewidth=1, gid=CHANCE)


def depth_curve(
    ax: Axes, layers: Sequence[str], rows: pd.DataFrame, *args: Any, **style: Any
) -> None:
    """The mean over seeds, at those of the axis's layers that these rows have."""
    line = over_seeds(rows, "layer")
    places = [i for i, name in enumerate(layers) if name in line.index]
    curve(ax, places, line.loc[[layers[i] for i in places]], *args, **style)


def log_if_wide(ax: Axes, rows: pd.DataFrame) -> None:
    """Use a log axis if the values span a wide range."""
    low, high = rows["value"].min(), rows["value"].max()
    if low > 0 and high > 50 * low:
        ax.set_yscale("log")
        ax.set_ylim(0.8 * low, 1.25 * high)
        plain_log(ax.yaxis)


def mark_far_chance(ax: Axes) -> None:
    """Fit the axis to the data and the chance levels near them. Others are noted at its edge."""
    lines = [(line.get_gid() == CHANCE, np.asarray(line.get_ydata(), float)) for line in ax.lines]
    bands = (
        np.asarray(path.vertices)[:, 1]
        for each in ax.collections
        if each.get_gid() == "band"
        for path in each.get_paths()
    )
    data = np.concatenate([[], *(y for is_chance, y in lines if not is_chance), *bands])
    chance = np.concatenate([[], *(y for is_chance, y in lines if is_chance)])
    data, chance = data[np.isfinite(data)], chance[np.isfinite(chance)]
    if not (len(data) and len(chance) and np.ptp(data)):
        return
    near = np.abs(chance - (data.min() + data.max()) / 2) < np.ptp(data)
    if ax.get_yscale() == "linear" and not near.all():
        shown = np.concatenate([data, chance[near]])
        below, above = (
            0.05 + 0.1 * far.any() for far in (chance < shown.min(), chance > shown.max())
        )
        ax.set_ylim(shown.min() - below * np.ptp(shown), shown.max() + above * np.ptp(shown))
    low, high = ax.get_ylim()
    for far, arrow, y, side in (
        (chance < low, "↓", 0.01, "bottom"),
        (chance > high, "↑", 0.99, "top"),
    ):
        if far.any():
            ends = dict.fromkeys(
                number(float(f"{x:.2g}")) for x in (chance[far].min(), chance[far].max())
            )
            options: dict[str, Any] = {
                "ha": "right",
                "va": side,
                "color": "0.3",
                "fontsize": "small",
            }
            ax.text(
                0.99,
                y,
                f"{arrow} chance {' to '.join(ends)}",
                transform=ax.transAxes,
                bbox=BACKGROUND,
                **options,
            )


@dataclass(frozen=True)
class Canvas:
    figure: Figure
    cmap: str
    given: Sequence[Axes] = ()
    """The user's own axes. Panels beyond them are drawn out of sight."""
    hidden: list[Axes] = field(default_factory=list)

    @property
    def axes(self) -> Sequence[Axes]:
        return self.given or [ax for ax in self.figure.axes if ax.get_label() != "<colorbar>"]

    def panels(
        self, count: int, columns: int = 3, size: tuple[float, float] = (3.4, 2.6)
    ) -> list[Axes]:
        if self.given:
            self.hidden[:] = [Figure().add_subplot() for _ in range(count - len(self.given))]
            return [*self.given[:count], *self.hidden]
        columns = min(columns, count)
        rows = -(-count // columns)
        self.figure.set_size_inches(size[0] * columns + 0.3, size[1] * rows + 0.3)
        axes = list(self.figure.subplots(rows, columns, squeeze=False).flat)
        for spare in axes[count:]:
            spare.remove()
        return axes[:count]

    def colorbar(self, image: Any, ax: Axes | Sequence[Axes], **options: Any) -> Any:
        axes = [ax] if isinstance(ax, Axes) else ax
        shown = [each for each in axes if each in self.axes] or axes[:1]
        # A scale of its own, since `image` may be in a panel that is out of sight.
        scale = (
            image
            if getattr(image, "axes", None) in shown
            else ScalarMappable(image.norm, image.cmap)
        )
        return shown[0].figure.colorbar(scale, ax=shown, **options)

    def heading(self, text: str) -> None:
        if not self.given:
            self.figure.suptitle(text)

    def footnote(self, text: str) -> None:
        if self.given:
            self.given[0].set_xlabel(f"{self.given[0].get_xlabel()}\n{text}")
        else:
            self.figure.supxlabel(text, fontsize="medium")

    def colours(self, count: int, cmap: str | None = None) -> list[Any]:
        """Evenly spaced along a colour map, without its two ends."""
        places = np.linspace(0, 1, count + 2)[1:-1]
        return list(map(tuple, colour_map(cmap or self.cmap)(places)))

    def key(self, handles: Any, names: Any, place: Any, **options: Any) -> None:
        """A legend outside the panels, or inside the first of the user's own axes."""
        if self.given:
            self.given[0].legend(handles, names, title=options.get("title"))
        else:
            self.figure.legend(handles, names, loc=place, **options)

    def depth_colours(
        self, layers: Sequence[str], axes: Sequence[Axes], label: str = "Layer"
    ) -> dict[str, Any]:
        """A colour for each layer, explained by a bar beside the panels."""
        colours = self.colours(len(layers))
        scale = ScalarMappable(
            BoundaryNorm(np.arange(len(layers) + 1), len(layers)), ListedColormap(colours)
        )
        bar = self.colorbar(scale, axes, label=label, aspect=30, pad=0.02)
        name_ticks(bar.ax.yaxis, shortened(layers), offset=0.5)
        bar.ax.minorticks_off()
        return dict(zip(layers, colours, strict=True))

    def legend(self, table: pd.DataFrame) -> None:
        """One legend below all panels, which also says what bands and dotted lines are."""
        entries: dict[str, Any] = {}
        for ax in self.axes:
            handles, labels = ax.get_legend_handles_labels()
            entries |= dict(zip(labels, handles, strict=True))
        kinds = {artist.get_gid() for ax in self.axes for artist in ax.get_children()}
        if "band" in kinds:
            seeds = table.groupby("pooling")["seed"].nunique().max()
            entries["95% interval" if seeds == 1 else f"spread of {seeds} seeds"] = Patch(
                color="0.8"
            )
        if CHANCE in kinds:
            entries[CHANCE] = Line2D([], [], color="0.3", linestyle=":", linewidth=1)
        if entries:
            columns = max(int(self.figure.get_figwidth() // 1.6), 2)
            self.key(entries.values(), entries.keys(), "outside lower center", ncols=columns)

    def explain(self, ax: Axes, reason: str) -> None:
        """In place of a panel that has no values, say why."""
        ax.text(
            0.5,
            0.5,
            textwrap.fill(f"Undefined: {reason}", 36),
            ha="center",
            va="center",
            color="0.3",
        )
        ax.set_axis_off()

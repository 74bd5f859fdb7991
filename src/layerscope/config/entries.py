"""What the catalog says of a metric and of a figure, and the usual kinds of figure."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from layerscope.config import settings as s


@dataclass(frozen=True)
class Figure:
    name: str
    draw: str
    """A function in `layerscope.figures`, as `module.function`."""
    caption: str
    options: dict[str, Any] = field(default_factory=dict)
    series: bool = False
    """Whether it takes several checkpoints to say anything."""
    uses: tuple[str, ...] = ()
    """Other metrics' tables that it shows, when the run has them."""


@dataclass(frozen=True)
class Metric:
    name: str
    figures: tuple[Figure, ...]
    settings: type[s.Settings] = s.Settings
    needs: tuple[str, ...] = ()
    """Traits that a run must have: see `Run.traits`."""
    reads: Literal["activations", "model", "training"] = "activations"
    checks: tuple[str, ...] = ()
    """What is verified on the real model and data before long work: labels, loss, attention."""

    @property
    def module(self) -> str:
        package = "observatories" if self.reads == "model" else "metrics"
        return f"layerscope.{package}.{self.name}"


def by_layer(name: str, **labels: str) -> Figure:
    """One panel for each statistic, against depth, at the last checkpoint."""
    caption = f"{'; '.join(labels.values())}: by layer, at the last checkpoint measured."
    return Figure(name, "curves.by_layer", caption, {"panels": list(labels.items())})


def by_checkpoint(name: str, **labels: str) -> Figure:
    """One panel for each statistic, through training, with a line for each layer."""
    caption = f"{'; '.join(labels.values())}: through training, for each layer."
    return Figure(name, "curves.by_checkpoint", caption, {"panels": list(labels.items())}, True)


def close_up(figure: Figure) -> Figure:
    """With a chance level far below the values in the title, and not on the axis."""
    return replace(figure, options=figure.options | {"close_up": True})


def profile(name: str, **labels: str) -> tuple[Figure, ...]:
    return by_layer(f"{name}_by_layer", **labels), by_checkpoint(f"{name}_by_epoch", **labels)


def similarity(name: str, label: str) -> tuple[Figure, ...]:
    """The three views of a statistic of pairs of layers."""
    options = {"statistic": name, "label": label}
    return (
        Figure(
            f"{name}_by_epoch",
            "curves.mean_by_checkpoint",
            f"Mean {label} over all pairs of blocks, through training.",
            options,
            True,
        ),
        Figure(
            f"{name}_adjacent",
            "curves.adjacent",
            f"{label} between each layer and the next, at the last checkpoint.",
            options,
        ),
        Figure(
            f"{name}_heatmap",
            "heatmaps.layer_pairs",
            f"{label} between all layers at the last checkpoint. Grey is undefined.",
            options,
        ),
    )

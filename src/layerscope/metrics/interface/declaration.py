"""How a metric is declared: its kind, its settings and its figures.

A metric's module has a `METRIC`, a `Settings` class if it has settings of its own, and a function
`measure(source, **settings)` that yields rows. The metric's kind says what the source is:

    layers    a `View`: the layers of one checkpoint under one pooling
    pairs     the same, but the rows are a `PairTable`, so two models can be compared too
    series    a `View` for each checkpoint, by its number
    tokens    the token covariances of one checkpoint, by layer
    model     a `MeasuredModel`
    training  the records that training kept

Snakemake's launcher may have no NumPy, so it evaluates `METRIC` and `Settings` without importing
their module. They may therefore use only names from this module, pydantic and `typing`.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from layerscope.settings.base import Section, Several

type Kind = Literal["layers", "pairs", "series", "tokens", "model", "training"]
Checkpoints = Literal["all", "last"] | Several[NonNegativeInt]


class MetricSettings(Section):
    checkpoints: Checkpoints = "all"
    """Which checkpoints to measure: `all`, `last`, or their numbers."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The settings by name, as keyword arguments for the function that computes the metric."""
        return self.model_dump(exclude={"checkpoints"})


class AtLastCheckpoint(MetricSettings):
    checkpoints: Checkpoints = "last"
    """Which checkpoints to measure: `all`, `last`, or their numbers."""


# Settings that several metrics share.


class SubspaceSettings(MetricSettings):
    variance: float = Field(0.99, gt=0, le=1)
    """Keep the leading principal components that explain this share of the variance."""
    max_components: PositiveInt | None = 50
    """Keep at most this many components. `null` means no limit."""


class KernelSettings(MetricSettings):
    max_samples: int = Field(2000, ge=4, le=10_000)
    """Use at most this many samples, drawn at random, because all pairs of them are in memory."""


class NeighbourSettings(MetricSettings):
    neighbours: int = Field(10, ge=2, le=200)
    """The number of nearest neighbours of each sample."""


class TwoNNSettings(MetricSettings):
    standardize: bool = False
    """Z-score the features first, as the code of the TGO-II paper does."""


class PermutationSettings(MetricSettings):
    permutations: int = Field(20, ge=1, le=10_000)
    """How many times the labels are shuffled to find the chance level."""


class ProbeSettings(PermutationSettings):
    penalty: float = Field(0.1, gt=0)
    """The ridge penalty per sample, on z-scored features."""


class ProjectionSettings(MetricSettings):
    layers: Several[str] | None = None
    """Which layers to project (the first, middle and last block)."""
    max_samples: int = Field(300, ge=3, le=10_000)
    """Project at most this many samples, drawn at random. Every checkpoint has the same ones."""


class ModelSettings(MetricSettings):
    samples: PositiveInt = 64
    """How many of the run's samples are passed through the model."""


@dataclass(frozen=True)
class Figure:
    name: str
    draw: str
    """A function in `layerscope.reporting.figures`, as `module.function`."""
    caption: str
    options: dict[str, Any] = field(default_factory=dict)
    series: bool = False
    """Whether it needs several checkpoints."""
    shows: tuple[str, ...] = ()
    """Its statistics. `layerscope.plot` draws the first figure whose statistics a table has."""
    uses: tuple[str, ...] = ()
    """Other metrics whose tables it also reads, if the run has them."""
    reads: Literal["activations", "images"] | None = None
    """The run's stored arrays that it also reads."""


@dataclass(frozen=True)
class Metric:
    module: str
    """The module that computes it. For a user's own metric, `module:function`."""
    kind: Kind
    figures: tuple[Figure, ...]
    settings: type[MetricSettings] = MetricSettings
    needs: tuple[str, ...] = ()
    """What a run's config must offer: see `Run.traits`."""
    checks: tuple[str, ...] = ()
    """What is verified on the real model and data before long work: labels, loss or attention."""
    also_tokens: bool = False
    """Whether its module also has a `measure_tokens`, which takes the token covariances."""
    within: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The range of each statistic that has one. Intervals end there."""

    @property
    def name(self) -> str:
        return self.module.replace(":", ".").rpartition(".")[2]


def stored_arrays(figure: Figure, run_folder: Path) -> dict[str, str]:
    """The option through which a figure is told where the arrays that it reads are."""
    places = {"activations": "activations", "images": "cache/probe.npy"}
    return {figure.reads: str(run_folder / places[figure.reads])} if figure.reads else {}


def by_layer(name: str, **labels: str) -> Figure:
    """A panel for each statistic against depth. Each keyword is a statistic and its axis label."""
    caption = f"{'; '.join(labels.values())}: by layer, at the last checkpoint measured."
    options = {"panels": list(labels.items())}
    return Figure(name, "curves.by_layer", caption, options, shows=tuple(labels))


def by_checkpoint(name: str, **labels: str) -> Figure:
    """A panel for each statistic through training, with a line for each layer."""
    caption = f"{'; '.join(labels.values())}: through training, for each layer."
    options = {"panels": list(labels.items())}
    return Figure(name, "curves.by_checkpoint", caption, options, True, tuple(labels))


def layer_figures(name: str, **labels: str) -> tuple[Figure, ...]:
    """The two standard figures of a per-layer metric: against depth, and through training."""
    return by_layer(f"{name}_by_layer", **labels), by_checkpoint(f"{name}_by_epoch", **labels)


def of_statistic(
    name: str, draw: str, caption: str, statistic: str, label: str, **more: Any
) -> Figure:
    """A figure of one statistic, with this label on its axis or colour bar."""
    options = {"statistic": statistic, "label": label}
    return Figure(name, draw, caption, options, shows=(statistic,), **more)


def pair_figures(name: str, label: str) -> tuple[Figure, ...]:
    """The three standard figures of a pair metric: all pairs, adjacent ones, and over training."""
    heatmap = f"{label} between all layers at the last checkpoint. Grey cells are undefined."
    adjacent = f"{label} between each layer and the next, at the last checkpoint."
    mean = f"Mean {label} over all pairs of blocks, through training."
    return (
        of_statistic(f"{name}_heatmap", "heatmaps.layer_pairs", heatmap, name, label),
        of_statistic(f"{name}_adjacent", "curves.adjacent", adjacent, name, label),
        of_statistic(
            f"{name}_by_epoch", "curves.mean_by_checkpoint", mean, name, label, series=True
        ),
    )


def general_figures(name: str) -> tuple[Figure, Figure]:
    """The figures of any statistic. The table shows whether it is of layers or of pairs."""
    last = f"{name} of each layer or pair of layers, at the last checkpoint."
    series = f"{name} through training."
    return (
        of_statistic(f"{name}_by_layer", "general.by_layer", last, name, name),
        of_statistic(f"{name}_by_epoch", "general.by_checkpoint", series, name, name, series=True),
    )


def comparison_figures(metric: Metric) -> tuple[Figure, Figure]:
    """The figures of a pair metric between two models: all pairs, and each layer with its like."""
    own = [each for each in metric.figures if each.draw == "heatmaps.layer_pairs"]
    labels = {each.options["statistic"]: each.options["label"] for each in own}
    name, label = next(iter(labels.items()), (metric.name, metric.name))
    every = f"{label} between the layers of two models, each at its last checkpoint."
    same = f"{label} of each layer with the same layer of the other model, or else its best match."
    heatmap = of_statistic(f"{name}_map", "heatmaps.layer_pairs", every, name, label)
    panels = {"panels": list(labels.items()) or [(name, label)]}
    return (
        replace(heatmap, options=heatmap.options | {"from_0_to_1": bool(own)}),
        Figure(f"{name}_same_layer", "curves.same_layer", same, panels, shows=(name,)),
    )


RUN_MAP = Figure(
    "best_match",
    "heatmaps.run_pairs",
    "For every two runs, the debiased CKA of their most similar blocks, and its chance level.",
    shows=("best_match",),
)

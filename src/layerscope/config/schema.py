"""The whole config: runs, comparisons between them, and the look of figures."""

import re
from itertools import combinations
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    create_model,
    field_validator,
    model_validator,
)

from layerscope.config.base import MAX_SAMPLES, Arguments, Section, Several, known_keys
from layerscope.config.catalog import COMPARISONS, FIGURES, METRICS
from layerscope.config.defaults import default_metrics
from layerscope.config.sections import Data, Model, Train
from layerscope.errors import unknown

RUN_NAME = r"\w[\w-]*(?:\.[\w-]+)*"
RESERVED = ("compare", "logs", "report.html")


class BaseRun(Section):
    model: Model | None = None
    """What to measure. See below."""
    data: Data | None = None
    """What to show it. See below."""
    train: Train | None = None
    """Train the model here. See below."""
    activations: str | list[str] | None = None
    """In place of `model` and `data`: ready activations, as a glob or a list in order."""
    labels: str | None = None
    """With `activations`: a file with each sample's label."""
    unit: Literal["epoch", "step"] | None = None
    """What the numbers of your checkpoints count (as their names say, else `step`)."""
    samples: int = Field(1000, ge=2, le=MAX_SAMPLES)
    """Size of the probe set. Tasks, concepts and ready activations use all they have."""
    probe_seed: NonNegativeInt = 0
    """Which samples are drawn."""
    pooling: Several[Literal["cls", "mean", "last", "span"]] | None = None
    """How a sample's tokens become one vector (all that suit the model)."""
    layers: Several[str] | None = None
    """Layers to keep: their names, block numbers, or any submodule's path (all)."""
    metrics: Several[str] | None = None
    """What to compute (the defaults for this kind of run)."""
    intervals: bool = True
    """Compute intervals and chance levels that cost extra work. Findings need them."""
    token_moments: bool = True
    """Accumulate token and feature covariances while extracting."""
    batch_size: PositiveInt | None = None
    """Samples per forward pass when measuring (chosen from the model and device)."""
    checkpoints_per_job: PositiveInt = 128
    """How many checkpoints one extraction job takes."""
    metrics_device: Literal["cpu", "cuda"] = "cpu"
    """Where metrics of stored activations are computed."""

    @field_validator("train", mode="before")
    @classmethod
    def _bare_train(cls, given: Any) -> Any:
        return given or {}

    @property
    def traits(self) -> set[str]:
        """What this run offers, in the words that the catalog uses for a metric's needs."""
        source = self.data.source if self.data else "activations"
        has = {
            source: True,
            "model": self.model,
            "samples": source not in ("task", "concepts"),
            "training": self.train,
            "series": self.train
            or self.activations
            or (self.model and (self.model.checkpoints or self.model.revisions)),
            "image tokens": self.token_moments
            and source in ("builtin", "images", "dataset", "activations"),
        }
        return {trait for trait, present in has.items() if present}

    @property
    def chosen_metrics(self) -> list[str]:
        return self.metrics or default_metrics(self.traits)

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.activations:
            if self.model or self.data or self.train:
                raise ValueError("`activations` stands in place of `model`, `data` and `train`")
        elif not (self.model and self.data):
            raise ValueError("a run needs `model` and `data`, or `activations`")
        elif self.labels:
            raise ValueError("`labels` goes with `activations`")
        elif self.train and not (self.model.timm and self.data.source in ("builtin", "images")):
            raise ValueError("`train` needs a `timm` model, and `builtin` or `images` data")
        elif self.train and self.model.checkpoints:
            raise ValueError("give `train` or `model.checkpoints`, not both")
        elif (
            self.train
            and "." in str(self.model.timm)
            and "pretrained" not in self.model.model_fields_set
        ):
            raise ValueError(
                f"{self.model.timm} names pretrained weights. Add `pretrained: true` to the model "
                "to fine-tune them, or `pretrained: false` to train from scratch"
            )
        for name in self.metrics or ():
            if name not in METRICS:
                raise unknown("metric", name, METRICS)
            if lacks := sorted(set(METRICS[name].needs) - self.traits):
                raise ValueError(f"the metric `{name}` does not apply here: it needs {lacks[0]}")
        return self


if TYPE_CHECKING:
    Run = BaseRun
else:
    _settings = {name: (metric.settings, metric.settings()) for name, metric in METRICS.items()}
    Run = create_model("Run", __base__=BaseRun, **_settings)


class Look(Section):
    size: tuple[float, float] | None = None
    """Width and height in inches (to suit the figure)."""
    font_size: float = Field(9, gt=0)
    """In points."""
    cmap: str = "viridis"
    """The colour map for depth and for heatmaps."""
    palette: str | list[str] = "colorblind"
    """A seaborn palette, or a list of colours, for everything else."""
    pooling: Literal["cls", "mean", "last", "span", "tokens"] | None = None
    """Show this pooling alone, in figures that have it (all)."""
    titles: bool = True
    """Titles above the panels."""
    limits: tuple[float, float] | None = None
    """The range of a heatmap's colours, or else of the vertical axis (to suit the values)."""
    dpi: PositiveInt = 150
    """Of PNG files."""
    rc: Arguments = {}
    """Any other Matplotlib setting, such as `font.family: serif`."""


class Figures(Look):
    formats: Several[Literal["png", "pdf", "svg"]] = ["png"]
    """What the default target draws. The report always needs PNG."""
    only: dict[str, Look] = {}
    """The settings above but `formats`, for one figure by name."""

    @field_validator("only")
    @classmethod
    def _known_figures(cls, only: dict[str, Look]) -> dict[str, Look]:
        for name in only.keys() - FIGURES.keys() - COMPARISONS.keys():
            raise unknown("figure", name, FIGURES)
        return only

    def look(self, figure: str) -> dict[str, Any]:
        shared = self.model_dump(include=set(Look.model_fields))
        own = self.only.get(figure, Look())
        return shared | own.model_dump(exclude_unset=True) | {"rc": self.rc | own.rc}


class Comparison(Section):
    runs: Several[str]
    """The runs to compare, each with every other. A run alone compares its seeds."""
    match: Literal["identity", "row"] = "identity"
    """How samples are paired. `row` pairs different inputs, such as translations, line by line."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        return known_keys(cls, given) if isinstance(given, dict) else {"runs": given}


class Study(Section):
    runs: dict[str, Run] = Field(min_length=1)
    """The runs, by name. A name becomes a folder."""
    compare: list[Comparison] = []
    """Groups of runs to compare, such as `[[a, b]]`. A group may have settings. See below."""
    figures: Figures = Figures()
    """The look of figures. See below."""

    @field_validator("runs", mode="before")
    @classmethod
    def _plain_names(cls, runs: Any) -> Any:
        for name in map(str, runs) if isinstance(runs, dict) else ():
            if not re.fullmatch(RUN_NAME, name) or name in RESERVED or "--" in name:
                raise ValueError(
                    f"{name!r} cannot name a run: use letters, digits and single `_`, `-` or `.`, "
                    f"and none of {', '.join(RESERVED)}"
                )
        return runs

    @field_validator("compare", mode="before")
    @classmethod
    def _one_group(cls, groups: Any) -> Any:
        flat = isinstance(groups, list) and not any(isinstance(g, list | dict) for g in groups)
        return [groups] if groups and (flat or not isinstance(groups, list)) else groups

    @property
    def pairs(self) -> dict[tuple[str, str], str]:
        """How the samples of each pair of runs are matched."""
        return {
            pair: group.match
            for group in self.compare
            for pair in combinations(group.runs * 2 if len(group.runs) == 1 else group.runs, 2)
        }

    @model_validator(mode="after")
    def _comparable(self) -> Self:
        for name in {name for group in self.compare for name in group.runs} - self.runs.keys():
            raise unknown("run in `compare`:", name, self.runs)
        for a, b in self.pairs:
            drawn = [self.runs[name] for name in (a, b) if self.runs[name].model]
            if len({(run.samples, run.probe_seed) for run in drawn}) > 1:
                raise ValueError(
                    f"to be compared, {a!r} and {b!r} need the same `samples` and `probe_seed`"
                )
            train = self.runs[a].train
            if a == b and not (train and len(train.seeds) > 1):
                raise ValueError(f"`compare` has {a!r} alone, which needs two or more seeds")
        return self

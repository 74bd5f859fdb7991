"""The whole config: runs, comparisons between them, and the appearance of figures."""

import re
from itertools import chain, combinations
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    create_model,
    field_validator,
    model_validator,
)

from layerscope.errors import unknown
from layerscope.metrics.interface.catalog import FIGURES, METRICS
from layerscope.metrics.interface.declaration import (
    RUN_MAP,
    Figure,
    Metric,
    MetricSettings,
    comparison_figures,
    general_figures,
)
from layerscope.pipeline.config.defaults import default_metrics
from layerscope.settings.base import (
    FUNCTION,
    MAX_SAMPLES,
    TOKEN_SAMPLES,
    PoolingName,
    Section,
    Several,
    known_keys,
    plain,
)
from layerscope.settings.look import Look
from layerscope.settings.sections import Data, Model, Train
from layerscope.wording import listed

RUN_NAME = r"\w[\w-]*(?:\.[\w-]+)*"
NEEDS = {
    "model": "a run with a model",
    "samples": "images, texts or activations, not a task or concepts",
    "training": "a run with `train`",
    "series": "several checkpoints",
    "image tokens": "images, and `token_moments: true`",
    "task": "a `task` as its data",
    "concepts": "`concepts` as its data",
}
RESERVED = ("compare", "logs", "report.html")


class OwnSettings(MetricSettings):
    """The keyword arguments of a user's own metric, which only its function can check."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        return plain(given or {})


def _own_metrics(names: Any) -> dict[str, str]:
    """Each `module:function` among these, by the function's name."""
    given = names if isinstance(names, list) else [names]
    return {found[1]: name for name in given if (found := re.fullmatch(FUNCTION, str(name)))}


class BaseRun(Section):
    model: Model | None = None
    """The model to measure. See below."""
    data: Data | None = None
    """The data to run it on. See below."""
    train: Train | None = None
    """Train the model here. See below."""
    activations: str | list[str] | None = None
    """Files of activations that you already have, as a glob or a list in order."""
    labels: str | None = None
    """With `activations`: a file with each sample's label."""
    unit: Literal["epoch", "step"] | None = None
    """Whether your checkpoints are numbered by epoch or step (as their names say, else `step`)."""
    samples: int = Field(1000, ge=2, le=MAX_SAMPLES)
    """How many samples to measure. Tasks, concepts and `activations` use all that they have."""
    probe_seed: NonNegativeInt = 0
    """The random seed with which those samples are drawn. It is not a setting of `probe`."""
    pooling: Several[PoolingName] | None = None
    """`cls`, `mean`, `last`, a position, or `none` for each token (those that suit the model)."""
    token_samples: int = Field(TOKEN_SAMPLES, ge=2, le=MAX_SAMPLES)
    """With `pooling: none`: the most tokens to keep. They are drawn with a fixed seed."""
    layers: Several[str] | None = None
    """Layers to keep: their names, block numbers, submodules' paths, or globs (all)."""
    metrics: Several[str] | None = None
    """Built-in metrics, your own as `module:function`, or `all` (the defaults for this run)."""
    own_settings: dict[str, OwnSettings] = {}
    intervals: bool = True
    """Compute the intervals and chance levels that cost extra time. The findings need them."""
    token_moments: bool = True
    """Store the covariances over tokens, which `token_covariance` and `spectrum` use."""
    batch_size: PositiveInt | None = None
    """Samples per forward pass when measuring (chosen from the model and device)."""
    checkpoints_per_job: PositiveInt = 128
    """How many checkpoints one extraction job takes."""
    metrics_device: Literal["cpu", "cuda"] = "cpu"
    """Where metrics of stored activations are computed."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """Like those of any metric, the settings of the user's own stand under its name."""
        if not isinstance(given, dict):
            return given or {}
        own = _own_metrics(given.get("metrics")).keys() - cls.model_fields.keys()
        rest = known_keys(cls, {key: value for key, value in given.items() if key not in own})
        return rest | {"own_settings": {name: given[name] for name in own & given.keys()}}

    @field_validator("train", mode="before")
    @classmethod
    def _bare_train(cls, given: Any) -> Any:
        return given or {}

    @property
    def model_name(self) -> str:
        if not self.model:
            return "saved activations"
        changes = [f"{key} {value}" for key, value in self.model.args.items()]
        return f"{self.model.name} with {listed(changes, 99)}" if changes else self.model.name

    @property
    def traits(self) -> set[str]:
        """What this run offers, in the words that a metric uses for its `needs`."""
        source = self.data.source if self.data else "activations"
        has = {
            source: True,
            "model": self.model,
            "samples": source not in ("task", "concepts"),
            "training": self.train,
            "series": self.train
            or self.activations
            or (
                self.model and (self.model.checkpoints or self.model.revisions or self.model.series)
            ),
            "image tokens": self.token_moments
            and source in ("builtin", "images", "dataset", "activations", "python"),
        }
        return {trait for trait, present in has.items() if present}

    @property
    def chosen_metrics(self) -> list[str]:
        """The metrics that this run computes, by the names of their tables."""
        applicable = [name for name, each in METRICS.items() if set(each.needs) <= self.traits]
        named = (applicable if name == "all" else [name] for name in self.metrics or ())
        return [name.rpartition(":")[2] for name in chain(*named)] or default_metrics(self.traits)

    def declared(self, name: str) -> Metric:
        """Only its job learns whether the user's own function takes one layer or two."""
        if name in METRICS:
            return METRICS[name]
        return Metric(
            _own_metrics(self.metrics)[name], "layers", general_figures(name), OwnSettings
        )

    def settings_of(self, name: str) -> MetricSettings:
        return (
            getattr(self, name) if name in METRICS else self.own_settings.get(name, OwnSettings())
        )

    @property
    def figures(self) -> dict[str, tuple[Metric, Figure]]:
        """Every figure that can be asked for, with its metric."""
        own = map(self.declared, _own_metrics(self.metrics))
        return FIGURES | {each.name: (metric, each) for metric in own for each in metric.figures}

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.activations:
            if self.model or self.data or self.train:
                raise ValueError(
                    "a run with `activations` cannot also have `model`, `data` or `train`"
                )
        elif not (self.model and self.data):
            raise ValueError("a run needs `model` and `data`, or `activations`")
        elif self.labels:
            raise ValueError("`labels` applies only to a run with `activations`")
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
        own = _own_metrics(self.metrics)
        for name in self.metrics or ():
            if found := re.fullmatch(FUNCTION, name):
                figures = {figure.name for figure in general_figures(found[1])}
                taken = {
                    *type(self).model_fields,
                    "findings",
                    "answers",
                    "best_match",
                    "all",
                    "decoded",
                }
                if found[1] in taken or figures & FIGURES.keys() or own[found[1]] != name:
                    raise ValueError(f"the name `{found[1]}` is taken. Rename the function {name}")
                continue
            if name == "all":
                continue
            if name not in METRICS:
                raise unknown("metric", name, METRICS)
            if lacks := sorted(set(METRICS[name].needs) - self.traits):
                raise ValueError(
                    f"the metric `{name}` does not apply here: it needs {NEEDS[lacks[0]]}"
                )
        return self


if TYPE_CHECKING:
    Run = BaseRun
else:
    _settings = {name: (metric.settings, metric.settings()) for name, metric in METRICS.items()}
    Run = create_model("Run", __base__=BaseRun, **_settings)


class Figures(Look):
    formats: Several[Literal["png", "pdf", "svg"]] = ["png"]
    """The file formats to draw. PNG is always drawn too, for the report."""
    only: dict[str, Look] = {}
    """Settings for single figures, by the figure's name. All but `formats` are allowed."""

    def look(self, figure: str) -> dict[str, Any]:
        shared = self.model_dump(include=set(Look.model_fields))
        own = self.only.get(figure, Look())
        return shared | own.model_dump(exclude_unset=True) | {"rc": self.rc | own.rc}


class Comparison(Section):
    runs: Several[str]
    """The runs to compare, each with every other. A run alone compares its seeds."""
    match: Literal["identity", "row"] = "identity"
    """How samples are paired. `row` pairs different inputs, such as translations, line by line."""
    metrics: Several[str] = ["cka", "svcca"]
    """Metrics of two layers, with the first run's settings. `cka` is always among them."""

    @property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(["cka", *(name.rpartition(":")[2] for name in self.metrics)]))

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
    """The appearance of figures. See below."""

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
    def pairs(self) -> list[tuple[str, str]]:
        groups = (group.runs * 2 if len(group.runs) == 1 else group.runs for group in self.compare)
        return list(dict.fromkeys(pair for runs in groups for pair in combinations(runs, 2)))

    @property
    def known_figures(self) -> dict[str, tuple[Metric, Figure]]:
        return {name: each for run in self.runs.values() for name, each in run.figures.items()}

    @model_validator(mode="after")
    def _names_real_figures(self) -> Self:
        metrics = (metric for metric, _ in self.known_figures.values())
        compared = {
            each.name for metric in metrics for each in (RUN_MAP, *comparison_figures(metric))
        }
        for name in self.figures.only.keys() - self.known_figures.keys() - compared:
            raise unknown("figure in `figures.only`:", name, self.known_figures)
        return self

    @model_validator(mode="after")
    def _comparable(self) -> Self:
        for name in {name for group in self.compare for name in group.runs} - self.runs.keys():
            raise unknown("run in `compare`:", name, self.runs)
        pair_metrics = [name for name, metric in METRICS.items() if metric.kind == "pairs"]
        for group in self.compare:
            if len(set(group.runs)) < len(group.runs) != 2:
                raise ValueError("a group in `compare` names a run twice")
            for name in set(group.metrics) - set(pair_metrics):
                if not re.fullmatch(FUNCTION, name):
                    raise unknown("metric of two layers in `compare`:", name, pair_metrics)
                if any(name not in (self.runs[run].metrics or ()) for run in group.runs):
                    raise ValueError(f"to compare by {name}, list it in each run's `metrics` too")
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

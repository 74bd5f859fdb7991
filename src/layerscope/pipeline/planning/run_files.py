"""One run's checkpoints, metrics and figures, and where its files are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from layerscope.errors import unknown
from layerscope.metrics.interface.declaration import stored_arrays
from layerscope.pipeline.config.schema import Run
from layerscope.pipeline.planning.drawing import Drawing
from layerscope.pipeline.planning.inputs import data_digest, may_have_labels, model_files
from layerscope.pipeline.planning.training import Training
from layerscope.pipeline.planning.user_code import user_code
from layerscope.storage import series
from layerscope.storage.files import digest
from layerscope.storage.series import Checkpoint

RESULTS = Path("results")


def _of_model(number: int, unit: str, name: str) -> Checkpoint:
    if (folder := Path(name).expanduser()).is_dir():
        return Checkpoint(number, unit, path=str(folder))
    return Checkpoint(number, unit, repository=name)


@dataclass(frozen=True)
class RunFiles:
    name: str
    run: Run
    maker: Callable[[str], str | None] = lambda _: None
    """The output of the job that writes a file, if a job of this study does."""
    checks: Callable[[str], list[str]] = lambda _: []
    """The outputs of the checks that a run must pass before any long work."""

    @property
    def folder(self) -> Path:
        return RESULTS / self.name

    @property
    def subject(self) -> str:
        """How its figures name it."""
        model = self.run.model
        return f"{self.name}: {model.name}{' (altered)' * bool(model.args)}" if model else self.name

    @property
    def seeds(self) -> list[int]:
        return self.run.train.seeds if self.run.train else [0]

    @cached_property
    def data_key(self) -> str | None:
        data = self.run.data
        if data and data.python:
            return digest(user_code(data.python, data.args))
        return data_digest(data) if data else None

    @cached_property
    def model_files(self) -> list[str]:
        return model_files(self.run.model) if self.run.model else []

    @cached_property
    def training(self) -> Training:
        assert self.run.model and self.run.train and self.data_key
        return Training(self.folder, self.run.model, self.run.train, self.data_key)

    @cached_property
    def user_series(self) -> tuple[list[Checkpoint], list[str]]:
        """The user's own checkpoints or activation files, in order.

        The second list names the files that match the user's pattern but got no step or epoch
        from their names, and so are not measured.
        """
        model = self.run.model
        if model and model.series:
            return [
                _of_model(i, self.run.unit or "step", x) for i, x in enumerate(model.series)
            ], []
        revisions = model and model.revisions
        patterns = model.checkpoints if model else self.run.activations
        if not (revisions or patterns):
            return [Checkpoint()], []
        names = revisions or series.expand(patterns or [])
        listed = bool(revisions) or (isinstance(patterns, list) and len(patterns) == len(names))
        numbers, unit = series.number(names, in_order=listed)
        unit = self.run.unit or unit or "step"

        def checkpoint(name: str) -> Checkpoint:
            where = numbers.get(name), unit if numbers else None
            return Checkpoint(*where, revision=name) if revisions else Checkpoint(*where, path=name)

        kept = list(numbers or names)
        return [checkpoint(name) for name in kept], [name for name in names if name not in kept]

    @cached_property
    def _series(self) -> dict[int, list[Checkpoint]]:
        if not self.run.train:
            return {0: self.user_series[0]}
        return {
            seed: [
                Checkpoint(n, "epoch", str(self.training.checkpoint(seed, n)), trained_here=True)
                for n in range(self.run.train.epochs + 1)
            ]
            for seed in self.seeds
        }

    def checkpoints(self, seed: int | None = None) -> list[Checkpoint]:
        """The checkpoints of this seed, or of the first seed if none is named."""
        return self._series[self.seeds[0] if seed is None else seed]

    def chosen(self, metric: str) -> list[int | None]:
        numbers = [checkpoint.number for checkpoint in self.checkpoints()]
        settings = self.run.settings_of(metric)
        if metric in self._optional and "checkpoints" not in settings.model_fields_set:
            return numbers[-1:]
        return series.choose(numbers, settings.checkpoints, metric)

    @property
    def description(self) -> list[str]:
        return [f"{self.folder}/run.json"] if self.run.model else []

    def trained(self, *seeds: int) -> list[str]:
        if not self.run.train:
            return []
        return [f"{self.training.folder}/seed_{seed}.json" for seed in seeds or self.seeds]

    @property
    def _parts(self) -> list[tuple[int, int]]:
        count = -(-len(self.checkpoints()) // self.run.checkpoints_per_job)
        return [(seed, part) for seed in self.seeds for part in range(count)]

    def _manifest(self, seed: int, part: int) -> str:
        return f"{self.folder}/activations/seed_{seed}/part_{part}.json"

    @property
    def extracted(self) -> list[str]:
        return [self._manifest(*each) for each in self._parts]

    @cached_property
    def activation_files(self) -> dict[int, list[str]]:
        """Each seed's HDF5 files, in order."""
        return {
            seed: [f"{self.folder}/activations/seed_{seed}/{each.name}.h5" for each in checkpoints]
            for seed, checkpoints in self._series.items()
        }

    @property
    def manifest_of(self) -> dict[str, str]:
        size = self.run.checkpoints_per_job
        return {
            file: self._manifest(seed, i // size)
            for seed, files in self.activation_files.items()
            for i, file in enumerate(files)
        }

    @property
    def reads_runs(self) -> set[str]:
        """The runs whose stored activations this one takes as its own."""
        return {Path(name).parents[2].name for name in self._made_elsewhere(self.checkpoints())}

    def _made_elsewhere(self, checkpoints: list[Checkpoint]) -> list[str]:
        makers = (self.maker(each.path) for each in checkpoints if each.path)
        return sorted(set(filter(None, makers)))

    @cached_property
    def _optional(self) -> list[str]:
        """By default, labelled data gets a probe. Only a job can be sure that it has labels."""
        by_default = not self.run.metrics and "samples" in self.run.traits
        return ["probe"] if by_default and may_have_labels(self.run, self.checkpoints()[-1]) else []

    @property
    def metrics(self) -> list[str]:
        named = ["training"] * bool(self.run.train) + self.run.chosen_metrics
        return list(dict.fromkeys(named + self._optional))

    def table(self, metric: str) -> str:
        return f"{self.folder}/metrics/{metric}.csv"

    @property
    def tables(self) -> list[str]:
        return [self.table(metric) for metric in self.metrics]

    @property
    def findings(self) -> str:
        return f"{self.folder}/findings.csv"

    @property
    def answers(self) -> list[str]:
        return [f"{self.folder}/answers.csv"]

    @property
    def figures(self) -> list[str]:
        return [
            figure.name
            for metric in self.metrics
            for figure in self.run.declared(metric).figures
            if len(self.chosen(metric)) > 1 or not figure.series
        ]

    def drawing(self, name: str) -> Drawing:
        """Any figure can be asked for, whether or not its metric is among the run's."""
        if name not in self.run.figures:
            raise unknown("figure", name, self.run.figures)
        metric, figure = self.run.figures[name]
        tables = [metric.name, *(other for other in figure.uses if other in self.metrics)]
        # A manifest stands for the files that its job keeps.
        kept = {"activations": self.extracted, "images": self.description, None: []}[figure.reads]
        options = stored_arrays(figure, self.folder)
        return Drawing(
            self.folder, figure, self.subject, list(map(self.table, tables)), options, kept
        )

    @cached_property
    def drawings(self) -> dict[str, Drawing]:
        return {name: self.drawing(name) for name in self.figures}

    def _spare(self, metric: str) -> list[str]:
        """The file of unmeasured samples, if a new head may have to be fitted on them."""
        needed = "loss" in self.run.declared(metric).checks and not self.run.train
        return [f"{self.folder}/cache/spare.json"] if needed else []

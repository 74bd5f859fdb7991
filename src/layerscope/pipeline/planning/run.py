"""One run's files, and what each of its jobs is given and depends on."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from layerscope.errors import unknown
from layerscope.metrics.interface.declaration import ProjectionSettings, stored_arrays
from layerscope.pipeline.config.schema import Run
from layerscope.pipeline.jobs import Job
from layerscope.pipeline.planning.code import fingerprint
from layerscope.pipeline.planning.drawing import Drawing
from layerscope.pipeline.planning.inputs import data_digest, may_have_labels, model_files
from layerscope.pipeline.planning.job import job
from layerscope.pipeline.planning.training import Training
from layerscope.pipeline.planning.user_code import user_code
from layerscope.storage import series
from layerscope.storage.files import digest
from layerscope.storage.hashes import files_of
from layerscope.storage.series import Checkpoint

RESULTS = Path("results")
ANSWERING = "probe", "semantic", "pruning", "spectrum", "stability"
"""The metrics whose tables answer a question."""


def training_code() -> str:
    return fingerprint("layerscope.training.loop")


def weight_files(checkpoints: list[Checkpoint]) -> list[str]:
    """The files of the checkpoints that the user brought. Those trained here are left out."""
    own = (each.path for each in checkpoints if each.path and not each.trained_here)
    return [file for path in own for file in files_of(path)]


def _of_model(number: int, unit: str, name: str) -> Checkpoint:
    if (folder := Path(name).expanduser()).is_dir():
        return Checkpoint(number, unit, path=str(folder))
    return Checkpoint(number, unit, repository=name)


@dataclass(frozen=True)
class RunPlan:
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

    # Files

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

    # Jobs

    @property
    def _own_code(self) -> list[str]:
        """The function that builds the model, if the user wrote one."""
        return [self.run.model.python] if self.run.model and self.run.model.python else []

    def _settings(self, *names: str) -> dict[str, Any]:
        settings = self.run.model_dump(include=set(names))
        # A job is told its own checkpoints, so that a growing series changes no other job.
        if settings.get("model"):
            settings["model"] |= {"checkpoints": None, "revisions": None, "series": None}
        return settings

    def _sample_set(self) -> tuple[dict[str, Any], list[str]]:
        """The settings of the sample set, and the model's files that it depends on."""
        first = [] if self.run.train else self.checkpoints()[:1]
        settings = self._settings("model", "data", "samples", "probe_seed")
        settings |= {"first": asdict(first[0]) if first else None, "data_key": self.data_key}
        return settings, self.model_files + weight_files(first)

    def _projected(self, metric: str) -> list[str]:
        settings = self.run.settings_of(metric)
        return settings.layers or [] if isinstance(settings, ProjectionSettings) else []

    def prepare_job(self) -> Job:
        assert self.run.model
        sample_set, sources = self._sample_set()
        fine_tuned = self.run.train and self.run.model.pretrained
        by_name = self.run.model.revisions or self.run.model.series
        arguments = self._settings("pooling", "layers", "token_moments", "token_samples") | {
            "sample_set": sample_set,
            "series": [asdict(each) for each in self.checkpoints() if by_name],
            "fine_tuning": str(self.training.folder) if fine_tuned else None,
        }
        checks = {
            "checks": {name: self.run.declared(name).checks for name in self.run.chosen_metrics},
            "files": len(self.checkpoints()) * len(self.seeds),
            "projected": [name for metric in self.metrics for name in self._projected(metric)],
        }
        return job(
            "prepare",
            self.description[0],
            *self._own_code,
            arguments=arguments,
            sources=sources,
            advisory=checks | {"model_files": sources},
            parts=[f"{self.folder}/cache/probe.json"],
        )

    def spare_job(self) -> Job:
        output, arguments = f"{self.folder}/cache/spare.json", {"sample_set": self._sample_set()[0]}
        return job("spare", output, *self._own_code, arguments=arguments, inputs=self.description)

    def decode_job(self) -> Job:
        return job(
            "decode",
            f"{self.folder}/cache/decoded/training.json",
            arguments=self._settings("model", "data"),
            watched=self.data_key,
            sources=self.model_files,
            after=self.description + self.checks(self.name),
        )

    def train_job(self, seed: int) -> Job:
        """Its output's path holds all that it depends on. Once the seed is finished it waits for
        nothing, so that a new sample set or an upgrade never touches it."""
        settings = self._settings("model", "train")
        settings["train"]["seeds"] = [seed]
        needed = [*self.description, self.decode_job().output]
        after = [] if self.training.is_finished(seed) else needed
        advisory = settings | {"training_code": training_code()}
        return Job("train", self.trained(seed)[0], code="", advisory=advisory, after=after)

    def extract_job(self, seed: int, part: int) -> Job:
        size = self.run.checkpoints_per_job
        checkpoints = self.checkpoints(seed)[part * size :][:size]
        arguments = self._settings("pooling", "layers")
        arguments["checkpoints"] = [asdict(each) for each in checkpoints]
        if self.run.model:
            arguments |= self._settings("model", "token_moments", "token_samples", "batch_size")
            arguments |= {"seed": seed, "model_files": self.model_files}
            others = self.model_files
        else:
            others = [str(Path(self.run.labels).expanduser())] if self.run.labels else []
            arguments["labels"] = others[0] if others else None
        return job(
            "extract" if self.run.model else "ingest",
            self._manifest(seed, part),
            *self._own_code,
            arguments=arguments,
            inputs=self.description + self.trained(seed) + self._made_elsewhere(checkpoints),
            sources=others + weight_files(checkpoints),
            after=self.checks(self.name),
            parts=self.activation_files[seed][part * size :][:size],
        )

    def metric_job(self, metric: str) -> Job:
        spec, table = self.run.declared(metric), self.table(metric)
        if spec.kind == "training":
            seeds = self.trained()
            return job("training_table", table, inputs=seeds, advisory={"seeds": seeds})
        chosen, cache = self.chosen(metric), f"{self.folder}/cache/{metric}"
        settings = self.run.settings_of(metric).arguments
        arguments: dict[str, Any] = {"metric": spec.module, "settings": settings, "cache": cache}
        if spec.kind != "model":
            files = list(self.activation_files.values())
            return job(
                "measure",
                table,
                spec.module,
                arguments=arguments
                | self._settings("intervals")
                | {"numbers": chosen, "optional": metric in self._optional},
                inputs=self.extracted,
                watched=(spec.kind, spec.also_tokens),
                advisory={"device": self.run.metrics_device, "seeds": files},
                parts=[cache],
            )
        steps = []
        used: list[Checkpoint] = []
        for seed, every in self._series.items():
            wanted = [each for each in every if each.number in chosen]
            # Each is compared with the one measured before it; the first, with its predecessor.
            earlier = [[None, *every][every.index(wanted[0])], *wanted]
            steps += [
                (seed, asdict(now), before and asdict(before))
                for now, before in zip(wanted, earlier, strict=False)
            ]
            used += filter(None, earlier)
        arguments |= self._settings("model", "batch_size", "layers")
        arguments |= {"model_files": self.model_files, "spare": bool(self._spare(metric))}
        return job(
            "measure_model",
            table,
            spec.module,
            *self._own_code,
            arguments=arguments | {"steps": steps},
            inputs=self.description + self.trained() + self._spare(metric),
            sources=self.model_files + weight_files(used),
            parts=[cache],
        )

    def findings_job(self) -> Job:
        from_scratch = self.run.train and self.run.model and not self.run.model.pretrained
        arguments = {"untrained": 0 if from_scratch else None}
        return job(
            "findings",
            self.findings,
            arguments=arguments,
            inputs=self.tables,
            advisory={"tables": self.tables},
        )

    def answers_job(self) -> Job:
        tables = [self.table(name) for name in ANSWERING if name in self.metrics]
        return job("answers", self.answers[0], arguments={"tables": tables}, inputs=tables)

    @cached_property
    def jobs(self) -> list[Job]:
        """Every job up to the findings, each after those that it waits for."""
        jobs = [self.prepare_job()] if self.run.model else []
        if any(map(self._spare, self.metrics)):
            jobs.append(self.spare_job())
        if self.run.train:
            if not all(map(self.training.is_finished, self.seeds)):
                jobs.append(self.decode_job())
            jobs += map(self.train_job, self.seeds)
        jobs += (self.extract_job(*each) for each in self._parts)
        return [*jobs, *map(self.metric_job, self.metrics), self.findings_job(), self.answers_job()]

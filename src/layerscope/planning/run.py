"""One run's files, and what each of its jobs is given and depends on."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from layerscope import series
from layerscope.config.catalog import FIGURES, METRICS
from layerscope.config.schema import Run
from layerscope.files import digest, stamp
from layerscope.jobs import Job
from layerscope.planning.code import fingerprint
from layerscope.planning.inputs import contents, data_digest, model_digest
from layerscope.series import Checkpoint

RESULTS = Path("results")


def stage(name: str, *modules: str) -> str:
    return fingerprint(f"layerscope.stages.{name}", *modules)


def training_code() -> str:
    return fingerprint("layerscope.training.loop")


@dataclass(frozen=True)
class RunPlan:
    name: str
    run: Run

    @property
    def folder(self) -> Path:
        return RESULTS / self.name

    @property
    def seeds(self) -> list[int]:
        return self.run.train.seeds if self.run.train else [0]

    @cached_property
    def data_key(self) -> str | None:
        return (
            data_digest(self.run.data, self.folder / "cache/digests.json")
            if self.run.data
            else None
        )

    @cached_property
    def model_key(self) -> str | None:
        return model_digest(self.run.model) if self.run.model else None

    @cached_property
    def probe_key(self) -> str:
        drawn = self.run.samples, self.run.probe_seed, bool(self.run.train)
        return digest(self.data_key, self.model_key, drawn, fingerprint("layerscope.stages.probe"))

    @cached_property
    def training_key(self) -> str:
        """Names the folder of checkpoints. The code is no part of it, so an upgrade keeps them."""
        assert self.run.model and self.run.train
        model = self.run.model.model_dump(
            exclude_defaults=True, include={"timm", "args", "pretrained", "mean", "std", "crop"}
        )
        recipe = self.run.train.model_dump(exclude_defaults=True, exclude={"seeds", "compile"})
        return digest(model, recipe, self.data_key)[:10]

    @property
    def training_folder(self) -> Path:
        return self.folder / "checkpoints" / self.training_key

    @cached_property
    def brought(self) -> tuple[list[Checkpoint], list[str]]:
        """The user's own checkpoints or activation files, and the matches that were left out."""
        model = self.run.model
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
            if revisions:
                return Checkpoint(*where, revision=name)
            return Checkpoint(*where, path=name, stamp=digest(name, stamp(Path(name))))

        kept = list(numbers or names)
        return [checkpoint(name) for name in kept], [name for name in names if name not in kept]

    def checkpoints(self, seed: int) -> list[Checkpoint]:
        if not self.run.train:
            return self.brought[0]
        folder = self.training_folder / f"seed_{seed}"
        return [
            Checkpoint(epoch, "epoch", str(folder / f"epoch_{epoch:03d}.safetensors"))
            for epoch in range(self.run.train.epochs + 1)
        ]

    def chosen(self, metric: str) -> list[int | None]:
        numbers = [checkpoint.number for checkpoint in self.checkpoints(0)]
        return series.choose(numbers, getattr(self.run, metric).checkpoints, metric)

    # Files

    @property
    def description(self) -> list[str]:
        return [str(self.folder / "run.json")] if self.run.model else []

    @property
    def recheck(self) -> Path:
        """The root of this run's jobs. Rewriting it has them all verify what they have kept."""
        return self.folder / "cache/recheck"

    def is_trained(self, seed: int) -> bool:
        return Path(str(self.checkpoints(seed)[-1].path)).exists()

    def training_inputs(self, seed: int) -> list[str]:
        """None once the seed is trained, so that a new probe set or an upgrade never touches it."""
        if self.is_trained(seed):
            return []
        parts = (f"{part}.{end}" for part in ("training", "validation") for end in ("json", "npy"))
        return [*self.description, *(f"{self.folder}/cache/decoded/{part}" for part in parts)]

    def trained(self, *seeds: int) -> list[str]:
        if not self.run.train:
            return []
        return [str(self.training_folder / f"seed_{seed}.json") for seed in seeds or self.seeds]

    @property
    def extracted(self) -> list[str]:
        parts = range(-(-len(self.checkpoints(0)) // self.run.checkpoints_per_job))
        return [
            f"{self.folder}/activations/seed_{s}/part_{p}.json" for s in self.seeds for p in parts
        ]

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(["training"] * bool(self.run.train) + self.run.chosen_metrics))

    def table(self, metric: str) -> str:
        return f"{self.folder}/metrics/{metric}.csv"

    @property
    def tables(self) -> list[str]:
        return [self.table(metric) for metric in self.metrics]

    @property
    def findings(self) -> str:
        return f"{self.folder}/findings.csv"

    @property
    def figures(self) -> list[str]:
        return [
            figure.name
            for metric in self.metrics
            for figure in METRICS[metric].figures
            if len(self.chosen(metric)) > 1 or not figure.series
        ]

    def figure_tables(self, figure: str) -> list[str]:
        metric, spec = FIGURES[figure]
        others = [name for name in spec.uses if name in self.metrics]
        return [self.table(name) for name in (metric.name, *others)]

    def spare(self, metric: str) -> list[str]:
        """Samples outside the probe set, for a head to be fitted on, if the model may need one."""
        needed = "loss" in METRICS[metric].checks and not self.run.train
        return [str(self.folder / "cache/spare.json")] if needed else []

    # Jobs

    def _settings(self, *names: str) -> dict[str, Any]:
        settings = self.run.model_dump(include=set(names))
        # A job is told its own checkpoints, so that a growing series changes no other job.
        if settings.get("model"):
            settings["model"] |= {"checkpoints": None, "revisions": None}
        return settings

    def stated_settings(self) -> dict[str, Any]:
        """For the report: what the user chose, and every setting of training and of the metrics."""
        stated = self.run.model_dump(exclude_defaults=True) | {"metrics": self.metrics}
        full = self._settings("samples", "train", *self.metrics)
        return stated | {name: value for name, value in full.items() if value}

    def probe_job(self) -> Job:
        first = None if self.run.train else asdict(self.checkpoints(0)[0])
        settings = self._settings("model", "data", "samples", "probe_seed")
        return Job({"probe": settings | {"first": first, "key": self.probe_key}})

    def prepare_job(self) -> Job:
        settings = self._settings("pooling", "layers", "token_moments") | self.probe_job().arguments
        checks = {name: METRICS[name].checks for name in self.metrics}
        projected = [
            name
            for metric in self.metrics
            for name in getattr(getattr(self.run, metric), "layers", None) or ()
        ]
        files = len(self.checkpoints(0)) * len(self.seeds)
        return Job(
            settings, stage("prepare"), {"checks": checks, "files": files, "projected": projected}
        )

    def decode_job(self) -> Job:
        return Job(
            {}, (self.model_key, self.data_key, stage("decode")), self._settings("model", "data")
        )

    def train_job(self, seed: int) -> Job:
        """Its output's path holds all that it depends on."""
        settings = self._settings("model", "train")
        settings["train"]["seeds"] = [seed]
        return Job({}, advisory=settings | {"code": training_code()})

    def scores_job(self) -> Job:
        return Job({}, (self.trained(), stage("scores")))

    def extract_job(self, seed: int, part: int) -> Job:
        size = self.run.checkpoints_per_job
        checkpoints = [asdict(each) for each in self.checkpoints(seed)[part * size :][:size]]
        job = self._settings("pooling", "layers") | {"checkpoints": checkpoints}
        if self.run.model:
            job |= self._settings("model", "token_moments", "batch_size") | {"seed": seed}
            return Job(job | {"key": digest(self.probe_key, stage("extract"))})
        labels = [Path(self.run.labels).expanduser()] if self.run.labels else []
        labelled = contents(labels, self.folder / "cache/digests.json")
        return Job(job | {"labels": self.run.labels, "key": digest(labelled, stage("ingest"))})

    def metric_job(self, metric: str) -> Job:
        spec, chosen = METRICS[metric], self.chosen(metric)
        settings = getattr(self.run, metric).model_dump(exclude={"checkpoints"})
        job = {"module": spec.module, "settings": settings}
        if spec.reads == "activations":
            job |= self._settings("intervals") | {"numbers": chosen, "checks": spec.checks}
            job["code"] = stage("measure", spec.module)
            return Job(job, self.extracted, {"device": self.run.metrics_device})
        steps = []
        for seed in self.seeds:
            every = [asdict(each) for each in self.checkpoints(seed)]
            wanted = [each for each in every if each["number"] in chosen]
            # Each is compared with the one measured before it; the first, with its predecessor.
            earlier = [[None, *every][every.index(wanted[0])], *wanted]
            steps += [(seed, now, before) for now, before in zip(wanted, earlier, strict=False)]
        job |= self._settings("model", "batch_size") | {"steps": steps}
        return Job(job | {"key": digest(self.probe_key, stage("observe", spec.module))})

    def judge_job(self) -> Job:
        return Job({}, (self.tables, stage("judge")))

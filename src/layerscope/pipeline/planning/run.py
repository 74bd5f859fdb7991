"""What each of a run's jobs is given and depends on."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from layerscope.metrics.interface.declaration import ProjectionSettings
from layerscope.pipeline.jobs import Job
from layerscope.pipeline.planning.code import fingerprint
from layerscope.pipeline.planning.job import job
from layerscope.pipeline.planning.run_files import RunFiles
from layerscope.storage.hashes import files_of
from layerscope.storage.series import Checkpoint

ANSWERING = "probe", "semantic", "pruning", "spectrum", "stability"
"""The metrics whose tables answer a question."""


def training_code() -> str:
    return fingerprint("layerscope.training.loop")


def weight_files(checkpoints: list[Checkpoint]) -> list[str]:
    """The files of the checkpoints that the user brought. Those trained here are left out."""
    own = (each.path for each in checkpoints if each.path and not each.trained_here)
    return [file for path in own for file in files_of(path)]


class RunPlan(RunFiles):
    @property
    def _own_code(self) -> list[str]:
        """The function that builds the model, if the user wrote one."""
        return [self.run.model.python] if self.run.model and self.run.model.python else []

    @property
    def _has_own_data(self) -> bool:
        return bool(self.run.data and self.run.data.python)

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
            runs_users_code=self._has_own_data,
        )

    def spare_job(self) -> Job:
        output, arguments = f"{self.folder}/cache/spare.json", {"sample_set": self._sample_set()[0]}
        return job(
            "spare",
            output,
            *self._own_code,
            arguments=arguments,
            inputs=self.description,
            runs_users_code=self._has_own_data,
        )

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

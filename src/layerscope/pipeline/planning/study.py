"""The whole study: its targets, and the jobs that span runs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import combinations
from pathlib import Path

from layerscope.errors import InputError, unknown
from layerscope.pipeline.config.schema import Study
from layerscope.pipeline.jobs import Job
from layerscope.pipeline.planning.comparison import ComparisonPlan
from layerscope.pipeline.planning.drawing import Drawing
from layerscope.pipeline.planning.report import PAGE, report_job
from layerscope.pipeline.planning.run import RunPlan
from layerscope.storage.hashes import unreadable


@dataclass(frozen=True)
class StudyPlan:
    study: Study

    @cached_property
    def runs(self) -> dict[str, RunPlan]:
        return {
            name: RunPlan(name, run, self._maker, self._checks)
            for name, run in self.study.runs.items()
        }

    def _maker(self, file: str) -> str | None:
        """The output of the job that writes this file, if one run reads another's activations."""
        return self._makers.get(os.path.realpath(file)) if file.endswith(".h5") else None

    @cached_property
    def _makers(self) -> dict[str, str]:
        every = (item for plan in self.runs.values() for item in plan.manifest_of.items())
        return {os.path.realpath(file): manifest for file, manifest in every}

    @cached_property
    def comparisons(self) -> dict[str, ComparisonPlan]:
        """By folder. A pair that is in several groups has the metrics of them all."""
        found: dict[tuple[str, ...], ComparisonPlan] = {}
        for group in self.study.compare:
            whole = tuple(group.runs * 2 if len(group.runs) == 1 else group.runs)
            for names in (whole, *combinations(whole, 2)):
                metrics, is_group = group.tables, names == whole
                if earlier := found.get(names):
                    metrics, is_group = [*earlier.metrics, *metrics], is_group or earlier.is_group
                runs, by_row = tuple(self.runs[name] for name in names), group.match == "row"
                found[names] = ComparisonPlan(runs, by_row, (*dict.fromkeys(metrics),), is_group)
        return {plan.name: plan for plan in found.values()}

    def _checks(self, run: str) -> list[str]:
        own = (c for c in self.comparisons.values() if run in (each.name for each in c.runs))
        return [file for comparison in own for file in comparison.check]

    def __getitem__(self, run: str) -> RunPlan:
        if run not in self.runs:
            raise unknown("run", run, self.runs)
        return self.runs[run]

    def check_inputs(self) -> None:
        """Report any missing file or bad checkpoint name now, before a job starts."""
        for plan in self.runs.values():
            try:
                for source in {source for each in plan.jobs for source in each.sources}:
                    try:
                        Path(source).stat()
                    except OSError as error:
                        raise unreadable(Path(source), error) from None
            except InputError as error:
                raise InputError(f"runs.{plan.name}: {error}") from None

    @property
    def parts(self) -> list[RunPlan | ComparisonPlan]:
        return [*self.runs.values(), *self.comparisons.values()]

    def images(self, *formats: str) -> list[str]:
        drawings = (each for part in self.parts for each in part.drawings.values())
        return [drawing.image(suffix) for drawing in drawings for suffix in formats]

    def targets(self) -> list[str]:
        """Snakemake remakes a missing file only if it is named."""
        files = [str(PAGE), *self.images(*self.study.figures.formats)]
        for plan in self.runs.values():
            files += [*plan.description, *plan.trained(), *plan.extracted, plan.findings]
        return files + [file for part in self.parts for file in (*part.tables, *part.answers)]

    def table_jobs(self) -> Iterator[Job]:
        """Every job up to the tables and findings, each after those that it waits for."""
        yield from (plan.prepare_job() for plan in self.runs.values() if plan.run.model)
        yield from (each.check_job() for each in self.comparisons.values() if each.check)
        needs = {plan.name: plan.reads_runs for plan in self.runs.values()}
        try:
            for name in list(TopologicalSorter(needs).static_order()):
                yield from self.runs[name].jobs
        except CycleError as error:
            raise InputError(
                f"the run {error.args[1][0]} reads activations that are made from its own output. "
                "Keep your activations outside its folder."
            ) from None
        yield from (job for each in self.comparisons.values() for job in each.jobs)

    def figure_job(self, drawing: Drawing, suffix: str) -> Job:
        return drawing.job(suffix, self.study.figures.look(drawing.figure.name))

    def report_job(self) -> Job:
        return report_job(self.parts)

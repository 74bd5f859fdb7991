"""The whole study: its targets, and the jobs that span runs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from layerscope.errors import InputError, unknown
from layerscope.metrics.interface.catalog import COMPARISONS
from layerscope.metrics.interface.declaration import Figure, stored_arrays
from layerscope.pipeline.config.schema import Study
from layerscope.pipeline.jobs import Job
from layerscope.pipeline.planning.code import PACKAGE
from layerscope.pipeline.planning.run import RESULTS, RunPlan, job
from layerscope.storage.hashes import unreadable


@dataclass(frozen=True)
class StudyPlan:
    study: Study

    @cached_property
    def runs(self) -> dict[str, RunPlan]:
        return {name: RunPlan(name, run, self._maker) for name, run in self.study.runs.items()}

    def _maker(self, file: str) -> str | None:
        """The output of the job that writes this file, if one run reads another's activations."""
        return self._makers.get(os.path.realpath(file)) if file.endswith(".h5") else None

    @cached_property
    def _makers(self) -> dict[str, str]:
        every = (item for plan in self.runs.values() for item in plan.manifest_of.items())
        return {os.path.realpath(file): manifest for file, manifest in every}

    @cached_property
    def pairs(self) -> dict[str, tuple[RunPlan, RunPlan]]:
        return {f"{a}--{b}": (self.runs[a], self.runs[b]) for a, b in self.study.pairs}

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

    def images(self, *formats: str) -> list[str]:
        named = [(plan.folder, figure) for plan in self.runs.values() for figure in plan.figures]
        named += [
            (RESULTS / "compare" / pair, figure) for pair in self.pairs for figure in COMPARISONS
        ]
        return [
            f"{folder}/figures/{figure}.{suffix}" for folder, figure in named for suffix in formats
        ]

    def targets(self) -> list[str]:
        files = [str(RESULTS / "report.html"), *self.images(*self.study.figures.formats)]
        for plan in self.runs.values():
            # Snakemake remakes a missing file only if it is named.
            files += [
                *plan.description,
                *plan.trained(),
                *plan.extracted,
                *plan.tables,
                plan.findings,
            ]
        return files

    def table_jobs(self) -> Iterator[Job]:
        """Every job up to the tables and findings, each after those that it waits for."""
        needs = {plan.name: plan.reads_runs for plan in self.runs.values()}
        try:
            for name in list(TopologicalSorter(needs).static_order()):
                yield from self.runs[name].jobs
        except CycleError as error:
            raise InputError(
                f"the run {error.args[1][0]} reads activations that are made from its own output. "
                "Keep your activations outside its folder."
            ) from None
        for pair in self.pairs:
            yield from (
                self.compare_job(pair, each.options["statistic"]) for each in COMPARISONS.values()
            )

    def figure_job(self, run: str, figure: str, suffix: str) -> Job:
        image = f"{self[run].folder}/figures/{figure}.{suffix}"
        plan = self[run]
        if figure not in plan.run.figures:
            raise unknown("figure", figure, plan.run.figures)
        spec = plan.run.figures[figure][1]
        # A manifest stands for the files that its job keeps.
        kept = {"activations": plan.extracted, "images": plan.description, None: []}[spec.reads]
        stored = stored_arrays(spec, plan.folder)
        return self._drawing(spec, image, stored, plan.figure_tables(figure), kept)

    def comparison_figure_job(self, pair: str, figure: str, suffix: str) -> Job:
        folder, spec = RESULTS / "compare" / pair, COMPARISONS[figure]
        sides = [f"Layer of {plan.name}" for plan in self.pairs[pair]]
        table = f"{folder}/metrics/{spec.options['statistic']}.csv"
        return self._drawing(
            spec, f"{folder}/figures/{figure}.{suffix}", {"sides": sides}, [table], []
        )

    def _drawing(
        self,
        figure: Figure,
        image: str,
        options: dict[str, Any],
        tables: list[str],
        kept: list[str],
    ) -> Job:
        module = f"layerscope.reporting.figures.{figure.draw.split('.')[0]}"
        look = self.study.figures.look(figure.name)
        arguments = {"function": figure.draw, "options": figure.options | options, "look": look}
        return job(
            "draw", image, module, arguments=arguments | {"tables": tables}, inputs=tables + kept
        )

    def compare_job(self, pair: str, metric: str) -> Job:
        first, second = self.pairs[pair]
        own = first.metric_job(metric).arguments
        one_trains = bool(first.run.train) != bool(second.run.train)
        arguments = {name: own[name] for name in ("metric", "settings", "intervals")} | {
            "by_row": self.study.pairs[first.name, second.name] == "row",
            "held_out_only": one_trains and first.data_key == second.data_key,
            "first": [files[-1] for files in first.activation_files.values()],
            "second": [files[-1] for files in second.activation_files.values()],
        }
        table = RESULTS / "compare" / pair / f"metrics/{metric}.csv"
        inputs = first.extracted + second.extracted
        return job("compare", table, own["metric"], arguments=arguments, inputs=inputs)

    def report_job(self) -> Job:
        figures = {
            name: figure for name, (_, figure) in self.study.known_figures.items()
        } | COMPARISONS
        images = [(path, figures[Path(path).stem].caption) for path in self.images("png")]
        runs = [
            (
                name,
                {
                    "settings": plan.stated_settings(),
                    "tables": plan.tables,
                    "manifests": plan.extracted,
                    "description": plan.description,
                    "last": plan.activation_files[plan.seeds[-1]][-1],
                },
            )
            for name, plan in self.runs.items()
        ]
        comparisons = [str(RESULTS / "compare" / pair / "metrics/cka.csv") for pair in self.pairs]
        inputs = self.images("png") + comparisons
        for plan in self.runs.values():
            inputs += [plan.findings, *plan.tables, *plan.extracted, *plan.description]
        return job(
            "report",
            RESULTS / "report.html",
            arguments={"runs": runs, "images": images, "comparisons": comparisons},
            inputs=inputs,
            watched=[
                page.read_text("utf-8") for page in sorted(PACKAGE.glob("reporting/page/page.*"))
            ],
        )

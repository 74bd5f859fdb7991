"""The whole study: its targets, and the jobs that span runs."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from layerscope.config.catalog import COMPARISONS, FIGURES
from layerscope.config.entries import Figure
from layerscope.config.schema import Study
from layerscope.errors import InputError, unknown
from layerscope.jobs import Job
from layerscope.planning.code import PACKAGE
from layerscope.planning.run import RESULTS, RunPlan, stage


@dataclass(frozen=True)
class StudyPlan:
    study: Study

    @cached_property
    def runs(self) -> dict[str, RunPlan]:
        return {name: RunPlan(name, run) for name, run in self.study.runs.items()}

    @cached_property
    def pairs(self) -> dict[str, tuple[RunPlan, RunPlan]]:
        return {f"{a}--{b}": (self.runs[a], self.runs[b]) for a, b in self.study.pairs}

    def __getitem__(self, run: str) -> RunPlan:
        if run not in self.runs:
            raise unknown("run", run, self.runs)
        return self.runs[run]

    def check_inputs(self) -> None:
        """Meet every missing file and bad checkpoint name now, before any job starts."""
        for plan in self.runs.values():
            try:
                plan.extract_job(plan.seeds[0], 0)
                for metric in plan.metrics:
                    plan.chosen(metric)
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

    def figure_job(self, run: str, figure: str) -> Job:
        return self._drawing(FIGURES[figure][1], {}, self[run].figure_tables(figure))

    def comparison_figure_job(self, pair: str, figure: str) -> Job:
        sides = [f"Layer of {plan.name}" for plan in self.pairs[pair]]
        return self._drawing(COMPARISONS[figure], {"sides": sides}, [])

    def _drawing(self, figure: Figure, options: dict[str, Any], tables: list[str]) -> Job:
        code = stage("draw", f"layerscope.figures.{figure.draw.split('.')[0]}")
        look = self.study.figures.look(figure.name)
        return Job(
            {"function": figure.draw, "options": figure.options | options, "look": look},
            (code, tables),
        )

    def compare_job(self, pair: str, metric: str) -> Job:
        first, second = self.pairs[pair]
        job = first.metric_job(metric).arguments
        watched = stage("compare", job["module"]), first.extracted, second.extracted
        shared = {name: job[name] for name in ("module", "settings", "intervals")}
        one_trains = bool(first.run.train) != bool(second.run.train)
        return Job(
            shared | {"held_out_only": one_trains and first.data_key == second.data_key}, watched
        )

    def report_inputs(self) -> list[str]:
        files = ([plan.findings, *plan.tables, *plan.extracted] for plan in self.runs.values())
        return self.images("png") + [file for own in files for file in own]

    def report_job(self) -> Job:
        figures = {name: figure for name, (_, figure) in FIGURES.items()} | COMPARISONS
        images = [(path, figures[Path(path).stem].caption) for path in self.images("png")]
        runs = [
            (
                name,
                {
                    "settings": plan.stated_settings(),
                    "tables": plan.tables,
                    "manifests": plan.extracted,
                },
            )
            for name, plan in self.runs.items()
        ]
        pages = [page.read_text("utf-8") for page in sorted(PACKAGE.glob("report/page.*"))]
        return Job({"runs": runs, "images": images}, (stage("report"), pages))

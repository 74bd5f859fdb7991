"""The files and jobs of runs that are compared: of each pair, and of a group as a whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

from layerscope.metrics.interface.declaration import (
    RUN_MAP,
    Figure,
    comparison_figures,
    of_statistic,
)
from layerscope.pipeline.jobs import Job
from layerscope.pipeline.planning.drawing import Drawing
from layerscope.pipeline.planning.job import job
from layerscope.pipeline.planning.run import RunPlan
from layerscope.pipeline.planning.run_files import RESULTS

ONE_LINE_PER_RUN = (
    "curves.by_layer",
    "curves.adjacent",
    "curves.mean_by_checkpoint",
    "in_context.controlled",
)


@dataclass(frozen=True)
class ComparisonPlan:
    runs: tuple[RunPlan, ...]
    """Two runs, a run twice to compare its seeds, or a group of three or more."""
    by_row: bool
    metrics: tuple[str, ...]
    is_group: bool
    """Whether the config names these runs together, and not only within a larger group."""

    @property
    def name(self) -> str:
        return "--".join(run.name for run in self.runs)

    @property
    def folder(self) -> Path:
        return RESULTS / "compare" / self.name

    @property
    def subject(self) -> str:
        return "\n".join(dict.fromkeys(run.subject for run in self.runs))

    @property
    def is_pair(self) -> bool:
        return len(self.runs) == 2

    def table(self, metric: str) -> str:
        return f"{self.folder}/metrics/{metric}.csv"

    @property
    def tables(self) -> list[str]:
        return list(map(self.table, self.metrics if self.is_pair else ["best_match"]))

    @property
    def answers(self) -> list[str]:
        return [f"{self.folder}/answers.csv"] if self.is_pair else []

    @property
    def check(self) -> list[str]:
        """Made before any long work. Stored activations show their samples only once read."""
        has_models = all(run.run.model for run in self.runs)
        needed = self.is_pair and has_models and self.runs[0].name != self.runs[1].name
        return [f"{self.folder}/pairing.json"] if needed else []

    def _sides(self, first: RunPlan, second: RunPlan) -> dict[str, Any]:
        one_trains = bool(first.run.train) != bool(second.run.train)
        return {
            "names": [first.name, second.name],
            "by_row": self.by_row,
            "held_out_only": one_trains and first.data_key == second.data_key,
            "first": [files[-1] for files in first.activation_files.values()],
            "second": [files[-1] for files in second.activation_files.values()],
        }

    def check_job(self) -> Job:
        descriptions = [file for run in self.runs for file in run.description]
        sides: dict[str, Any] = self._sides(*self.runs) | {"first": [], "second": []}
        return job(
            "check_pairing",
            self.check[0],
            arguments={"sides": sides, "descriptions": descriptions},
            inputs=descriptions,
        )

    def table_job(self, metric: str) -> Job:
        inputs = list(dict.fromkeys(file for run in self.runs for file in run.extracted))
        pairs = [self._sides(*pair) for pair in combinations(self.runs, 2)]
        if not self.is_pair:
            return job("best_match", self.tables[0], arguments={"pairs": pairs}, inputs=inputs)
        first = self.runs[0].run
        module = first.declared(metric).module
        arguments = {
            "metric": module,
            "settings": first.settings_of(metric).arguments,
            "intervals": first.intervals,
            "sides": pairs[0],
        }
        return job("compare", self.table(metric), module, arguments=arguments, inputs=inputs)

    def answers_job(self) -> Job:
        tables = [self.table("cka")]
        return job("answers", self.answers[0], inputs=tables, advisory={"tables": tables})

    @property
    def jobs(self) -> list[Job]:
        """Those that follow extraction."""
        jobs = [self.table_job(Path(table).stem) for table in self.tables]
        return [*jobs, self.answers_job()] if self.is_pair else jobs

    @cached_property
    def drawings(self) -> dict[str, Drawing]:
        sides = {"sides": [f"Layer of {run.name}" for run in self.runs]}
        found = [
            Drawing(self.folder, figure, self.subject, [self.table(metric)], sides)
            for metric in self.metrics * self.is_pair
            for figure in comparison_figures(self.runs[0].run.declared(metric))
        ]
        found = found or [Drawing(self.folder, RUN_MAP, self.subject, self.tables)]
        if self.is_group and self.runs[0].name != self.runs[1].name:
            found += self._overlays()
        return {each.figure.name: each for each in found}

    def _overlays(self) -> Iterator[Drawing]:
        """Each curve that all the runs have, with a line for each run."""
        names = [run.name for run in self.runs]
        one_unit = len({run.checkpoints()[-1].unit for run in self.runs}) == 1
        for name, own in self.runs[0].drawings.items():
            figure = _with_a_line_per_run(own.figure)
            shared = all(name in run.drawings for run in self.runs)
            if figure and shared and (one_unit or not figure.series):
                tables = [run.drawings[name].tables[0] for run in self.runs]
                yield Drawing(self.folder, figure, self.subject, tables, overlaid=names)


def _with_a_line_per_run(figure: Figure) -> Figure | None:
    if figure.draw == "curves.by_checkpoint":
        statistic, label = figure.options["panels"][0]
        caption = f"{label} through training: each run's mean over its blocks."
        draw = "curves.mean_by_checkpoint"
        return of_statistic(figure.name, draw, caption, statistic, label, series=True)
    is_curve = figure.draw in ONE_LINE_PER_RUN
    return replace(figure, caption=f"{figure.caption} Each run has a line.") if is_curve else None

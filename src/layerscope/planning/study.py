"""The whole study: its targets, and the jobs that span runs."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from layerscope.config.catalog import COMPARISONS, FIGURES, METRICS
from layerscope.config.schema import Study
from layerscope.errors import InputError, unknown
from layerscope.files import digest
from layerscope.planning.run import RESULTS, Job, RunPlan, stage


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
            # Naming the manifests has Snakemake remake any that `forget_stale` removed.
            files += [
                *plan.description,
                *plan.trained(),
                *plan.extracted,
                *plan.tables,
                plan.findings,
            ]
        return files

    def figure_job(self, figure: str, pair: str | None = None) -> Job:
        spec = COMPARISONS[figure] if pair else FIGURES[figure][1]
        options = spec.options | (
            {"sides": [f"Layer of {p.name}" for p in self.pairs[pair]]} if pair else {}
        )
        code = stage("draw", f"layerscope.figures.{spec.draw.split('.')[0]}")
        return {
            "function": spec.draw,
            "options": options,
            "look": self.study.figures.look(figure),
            "code": code,
        }

    def compare_job(self, pair: str, metric: str) -> Job:
        first = self.pairs[pair][0].metric_job(metric)
        return {name: first[name] for name in ("module", "settings", "intervals")} | {
            "code": stage("compare", METRICS[metric].module)
        }

    def report_inputs(self) -> list[str]:
        runs = self.runs.values()
        return self.images("png") + [
            f for plan in runs for f in (plan.findings, *plan.tables, *plan.extracted)
        ]

    def report_job(self) -> Job:
        captions = {name: figure.caption for name, (_, figure) in FIGURES.items()}
        captions |= {name: figure.caption for name, figure in COMPARISONS.items()}
        images = [(path, captions[Path(path).stem]) for path in self.images("png")]
        runs = {
            name: {
                "settings": plan.stated_settings(),
                "tables": plan.tables,
                "manifests": plan.extracted,
            }
            for name, plan in self.runs.items()
        }
        pages = sorted((Path(__file__).parents[1] / "report").glob("page.*"))
        return {
            "runs": list(runs.items()),
            "images": images,
            "code": stage("report") + digest([p.read_text("utf-8") for p in pages]),
        }

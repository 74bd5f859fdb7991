"""What the report is told of each run and comparison, and the job that writes it."""

from collections.abc import Callable, Sequence
from typing import Any

from layerscope.pipeline.jobs import Job
from layerscope.pipeline.planning.code import PACKAGE
from layerscope.pipeline.planning.comparison import ComparisonPlan
from layerscope.pipeline.planning.job import job
from layerscope.pipeline.planning.run import RunPlan
from layerscope.pipeline.planning.run_files import RESULTS
from layerscope.settings.sections import SOURCES, Data
from layerscope.wording import counted, listed

PAGE = RESULTS / "report.html"


def report_job(
    plans: Sequence[RunPlan | ComparisonPlan],
    is_current: Callable[[str], bool] = lambda _: True,
    failures: Sequence[str] = (),
) -> Job:
    """After `failures`, the report shows only the files that are current."""
    parts, inputs = [], list[str]()
    for plan in plans:
        drawings = list(plan.drawings.values())
        files = {"tables": plan.tables, "answers": plan.answers}
        if isinstance(plan, RunPlan):
            files |= {"findings": [plan.findings], "manifests": plan.extracted}
            files |= {"description": plan.description}
        needed = [*(file for each in files.values() for file in each)]
        needed += (each.image("png") for each in drawings)
        part: dict[str, Any] = {"name": plan.name, "is_complete": all(map(is_current, needed))}
        part |= {kind: list(filter(is_current, each)) for kind, each in files.items()}
        part["figures"] = [
            (each.image("png"), each.figure.caption, each.tables)
            for each in drawings
            if is_current(each.image("png"))
        ]
        if isinstance(plan, RunPlan):
            is_extracted = all(map(is_current, plan.extracted))
            last = plan.activation_files[plan.seeds[-1]][-1] if is_extracted else None
            part["run"] = _about(plan) | {"last": last}
        else:
            part["compared"] = [(run.name, run.run.model_name) for run in plan.runs]
        parts.append(part)
        inputs += filter(is_current, needed)
    folder = PACKAGE / "reporting/page"
    pages = sorted(path for path in folder.iterdir() if path.suffix in (".html", ".css", ".js"))
    return job(
        "report",
        PAGE,
        arguments={"parts": parts, "failures": failures},
        inputs=inputs,
        watched=[path.read_text("utf-8") for path in pages],
    )


def _about(plan: RunPlan) -> dict[str, Any]:
    run, checkpoints = plan.run, plan.checkpoints()
    first, last = checkpoints[0], checkpoints[-1]
    series = counted(len(checkpoints), "checkpoint")
    if len(checkpoints) > 1:
        series += f" ({first.unit}s {first.number:,} to {last.number:,})"
    if len(plan.seeds) > 1:
        series += f" of each of {len(plan.seeds)} seeds"
    files = [run.activations] if isinstance(run.activations, str) else run.activations or []
    data = _in_words(run.data) if run.data else listed(files)
    return {"model": run.model_name, "data": data, "series": series, "stated": _settings(plan)}


def _in_words(data: Data) -> str:
    given = getattr(data, data.source)
    name = listed(given) if isinstance(given, list) else given
    forms = {
        "builtin": "the data set {}",
        "dataset": "the data set {}",
        "python": "the function {}",
    }
    forms |= {"task": "the task {}", "concepts": "the concepts {}"}
    return forms.get(data.source, f"the {data.source} in {{}}").format(name)


def _settings(plan: RunPlan) -> dict[str, Any]:
    """What the user chose, and every setting of the data, of training and of the metrics."""
    run = plan.run
    settings = run.model_dump(exclude_defaults=True, exclude={"own_settings"})
    settings["metrics"] = plan.metrics
    if run.data:
        names = {run.data.source, *SOURCES[run.data.source]}
        if run.data.task not in (None, "modular"):
            names -= {"modulus", "residues", "labels", "range"}
        settings["data"] = run.data.model_dump(include=names, exclude_none=True, mode="json")
        settings |= run.model_dump(include={"probe_seed"} if "samples" in run.traits else set())
    if run.train and run.data:
        settings["train"] = run.train.model_dump() | {"flip": run.train.flip and run.data.mirrors}
    for name in (each for each in plan.metrics if each != "training"):
        chosen = plan.chosen(name)
        checkpoints = "all" if len(chosen) == len(plan.checkpoints()) else chosen
        settings[name] = run.settings_of(name).model_dump() | {"checkpoints": checkpoints}
    return settings

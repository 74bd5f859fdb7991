"""Gather answers, findings, figures, tables and settings into one HTML file."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader
from plotly.offline import get_plotlyjs

from layerscope.errors import NO_LABELS
from layerscope.reporting.page.method import Method, of_comparison
from layerscope.reporting.page.section import Section, embedded, grouped_findings, worded_answers
from layerscope.reporting.page.tables import compressed, packed
from layerscope.reporting.summaries import gaps
from layerscope.storage.activations import open_activations
from layerscope.storage.files import atomic, read_json
from layerscope.storage.tables import read_table
from layerscope.wording import counted, listed


@dataclass(frozen=True)
class Run:
    model: str
    data: str
    series: str
    stated: dict[str, Any]
    last: Path | None
    """Its last checkpoint's activations, unless their extraction failed."""


@dataclass(frozen=True)
class Part:
    """The current files of a run or of a comparison."""

    name: str
    is_complete: bool
    tables: list[str]
    answers: list[str]
    figures: list[tuple[str, str, list[str]]]
    findings: list[str] = field(default_factory=list)
    manifests: list[Path] = field(default_factory=list)
    description: list[Path] = field(default_factory=list)
    run: Run | None = None
    compared: list[tuple[str, str]] = field(default_factory=list)
    """The name and model of each run."""


def report(page: Path, parts: list[Part], failures: list[str]) -> None:
    paths = (path for part in parts for path in (*part.tables, *part.answers, *part.findings))
    read = {path: read_table(Path(path)) for path in paths}
    # A probe that the user did not ask for, on data that turned out to have no labels.
    tables = {path: rows for path, rows in read.items() if not _is_empty(rows)}
    sections = [_section(part, tables) for part in parts]
    templates = Environment(
        loader=PackageLoader("layerscope", "reporting/page"), autoescape=True, trim_blocks=True
    )
    templates.filters["relative"] = lambda path: os.path.relpath(path, page.parent)
    html = templates.get_template("page.html").render(
        parts=sections,
        failures=failures,
        tables=packed(tables),
        runs=[(each.title, each.tables, each.sides) for each in sections if each.tables],
        plotly=compressed(get_plotlyjs()),
    )
    with atomic(page) as scratch:
        scratch.write_text(html, encoding="utf-8")


def _is_empty(table: pd.DataFrame) -> bool:
    return table.empty or ("note" in table and bool((table["note"] == NO_LABELS).all()))


def _section(part: Part, tables: dict[str, pd.DataFrame]) -> Section:
    own, answers, findings = (
        [path for path in paths if path in tables]
        for paths in (part.tables, part.answers, part.findings)
    )
    notes = [note for path in part.manifests for note in read_json(path)["notes"]]
    notes += (note for path in own for note in gaps(Path(path).stem, tables[path]))
    method = _method(part.run, part.description) if part.run else None
    if part.run:
        samples = f"{method.samples:,} samples from " if method else ""
        layers = f", {counted(len(method.layers), 'layer')}" if method else ""
        title, paragraph = part.name, method.paragraph if method else ""
        line = (
            f"Model: {part.run.model}{layers}, {part.run.series}. Data: {samples}{part.run.data}."
        )
    else:
        sides = dict(part.compared)
        title = " vs ".join(sides) if len(sides) > 1 else f"seeds of {next(iter(sides))}"
        named = listed([f"{name} ({model})" for name, model in sides.items()], 99)
        line = (
            f"A comparison of {'the seeds of ' * (len(sides) == 1)}{named}, at the last checkpoint."
        )
        metrics = [Path(path).stem.replace("best_match", "cka") for path in own]
        paragraph = of_comparison(named, metrics) if own else ""
        pairings = (note for path in own[:1] for note in tables[path]["pairing"].unique() if note)
        notes += (f"In this comparison {note}." for note in pairings)
    return Section(
        part.name,
        title,
        line,
        part.is_complete,
        own,
        answers + findings + own,
        {
            Path(image).stem: embedded(image, caption, [each for each in shown if each in tables])
            for image, caption, shown in part.figures
            if shown[0] in tables
        },
        worded_answers(tables[answers[0]]) if answers else [],
        grouped_findings(tables[findings[0]]) if findings else {},
        method,
        paragraph,
        [name for name, _ in part.compared],
        notes,
    )


def _method(run: Run, description: list[Path]) -> Method | None:
    if not run.last:
        return None
    commits = read_json(description[0])["commits"] if description else {}
    with open_activations(run.last) as last:
        pooled = last.activations.pooled
        found = last.identity.count, list(next(iter(pooled.values()))), list(pooled)
        return Method(run.stated, run.model, run.data, run.series, *found, last.provenance, commits)

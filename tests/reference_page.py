"""Writes docs/reference.md from the schema and the catalog."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from layerscope.config.catalog import COMPARISONS, METRICS
from layerscope.config.defaults import default_metrics
from layerscope.config.schema import BaseRun, Comparison, Figures, Study
from layerscope.config.sections import Data, Model, Train
from layerscope.config.settings import Settings

PAGE = Path(__file__).parents[1] / "docs/reference.md"
KINDS = {
    "Images": {"images", "image tokens"},
    "With `train`": {"images", "image tokens", "training"},
    "Texts, datasets and activations": set(),
    "A task": {"task"},
    "Concepts": {"concepts"},
}


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices(inner)]


def table(*rows):
    return "".join(
        f"| {' | '.join(row)} |\n" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])
    )


def cells(name, field):
    plain = isinstance(field.default, str | int | float | tuple) or (
        isinstance(field.default, list) and field.default
    )
    options = choices(field.annotation) if name != "checkpoints" else []
    meaning = field.description + (
        f" Choices: {', '.join(f'`{o}`' for o in options)}." if options else ""
    )
    return f"`{name}`", f"`{json.dumps(field.default)}`" if plain else "", meaning


def page():
    parts = [
        "# Reference\n\nEvery key of a [config](config.md). This page is generated from the "
        "schema. A default that depends\non the run stands in brackets.\n"
    ]
    for title, section in (
        ("Top level", Study),
        ("A run", BaseRun),
        ("model", Model),
        ("data", Data),
        ("train", Train),
        ("compare", Comparison),
        ("figures", Figures),
    ):
        parts.append(
            f"## {title}\n\n"
            + table(
                ("Key", "Default", "Meaning"),
                *(cells(*item) for item in section.model_fields.items()),
            )
        )
    settings = [
        (f"`{name}`", *cells(key, field))
        for name, metric in METRICS.items()
        for key, field in metric.settings.model_fields.items()
        if key != "checkpoints" or field.default != "all"
    ]
    shared = Settings.model_fields["checkpoints"].description
    parts.append(
        "## Settings of metrics\n\nThey stand in a run, under the metric's name. Every metric "
        f"takes `checkpoints`.\n{shared}\n\n"
        + table(("Metric", "Key", "Default", "Meaning"), *settings)
    )
    parts.append(
        "## Default metrics\n\n"
        + table(
            ("Run", "Metrics"),
            *(
                (kind, ", ".join(f"`{m}`" for m in default_metrics(traits)))
                for kind, traits in KINDS.items()
            ),
        )
    )
    figures = [
        (f"`{name}`", f"`{figure.name}`", figure.caption)
        for name, metric in METRICS.items()
        for figure in metric.figures
    ]
    figures += [
        ("`compare`", f"`{figure.name}`", figure.caption) for figure in COMPARISONS.values()
    ]
    parts.append("## Metrics and figures\n\n" + table(("Metric", "Figure", "Shows"), *figures))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())

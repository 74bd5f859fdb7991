"""Writes docs/reference.md and docs/metrics.md from the schema and the metrics' modules."""

import json
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

import layerscope as ls
from layerscope.metrics.interface.catalog import METRICS
from layerscope.pipeline.config.defaults import default_metrics
from layerscope.pipeline.config.schema import BaseRun, Comparison, Figures, Study
from layerscope.settings.sections import Data, Model, Train

DOCS = Path(__file__).parents[1] / "docs"
METRICS_INTRODUCTION = """# Metrics

Name a metric under `metrics` in a [config](config.md), or pass it to
[`layerscope.measure`](how-to/python.md). You can also [write your own](how-to/own-metric.md).
[Intervals and chance levels](intervals.md) explains the numbers beside each value. This page is
generated from the metrics' modules.

- In a config, a metric's settings go under its name, as in `svcca: {variance: 0.9}`. Every metric
  also takes `checkpoints`, which is `all`, `last`, or a list of their numbers.
- A layer that is the same for every sample, such as the class token at `pos_embed`, has no value
  and is drawn grey. The code of the TGO-II paper scores it 0 and includes it in its means.
- A mean over layers covers only the blocks. Through training, it covers only those blocks that
  have a value at every checkpoint.
- CKA, SVCCA, dimensions and ranks agree to 1e-6 with a plain float64 computation, whatever the
  scale or offset of the input.
- `token_dynamics`, `attention`, `redundancy` and `optimization` run the model again, on the first
  `samples` of the run's samples, with texts cut to 512 tokens.
"""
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


def reference_page():
    parts = [
        "# Reference\n\nEvery key of a [config](config.md). This page is generated from the "
        "schema. A default that depends\non the run is given in brackets. The settings of each "
        "metric are listed [with that metric](metrics.md).\n"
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
                *(
                    cells(*item)
                    for item in section.model_fields.items()
                    if item[0] != "own_settings"
                ),
            )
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
    return "\n".join(parts)


def metrics_page():
    parts = [METRICS_INTRODUCTION]
    questions = ls.list_metrics()["question"]
    parts.append(
        table(("Metric", "Question"), *((f"[`{n}`](#{n})", q) for n, q in questions.items()))
    )
    for name in (*questions.index, "training"):
        module = import_module(METRICS[name].module)
        fields = module.METRIC.settings.model_fields
        settings = [cells(*item) for item in fields.items() if item[0] != "checkpoints"]
        parts.append(f"## {name}\n\n{module.__doc__.strip()}\n")
        if fields["checkpoints"].default == "last":
            parts.append("By default it is computed at the last checkpoint only.\n")
        if settings:
            parts.append(table(("Setting", "Default", "Meaning"), *settings))
        if figures := [(f"`{each.name}`", each.caption) for each in module.METRIC.figures]:
            parts.append(table(("Figure", "Shows"), *figures))
    return "\n".join(parts)


PAGES = {DOCS / "reference.md": reference_page, DOCS / "metrics.md": metrics_page}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page())

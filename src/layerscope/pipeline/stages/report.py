"""Gather findings, figures and settings into one HTML file."""

import base64
import io
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader
from PIL import Image
from plotly.offline import get_plotlyjs

from layerscope.reporting.page import explorer
from layerscope.reporting.summaries import gaps
from layerscope.storage.activations import open_activations
from layerscope.storage.files import atomic, read_json
from layerscope.storage.tables import read_table


def report(
    page: Path,
    runs: list[tuple[str, dict[str, Any]]],
    images: list[tuple[Path, str]],
    comparisons: list[Path],
) -> None:
    pairings = {table.parents[1].name: read_table(table)["pairing"][0] for table in comparisons}
    figures: dict[str, dict[str, Any]] = {}
    for path, caption in images:
        own = figures.setdefault(path.parents[1].name, {})
        own[path.stem] = {"caption": caption} | _embedded(path)
    described, plots = {}, {}
    for name, run in runs:
        tables = {Path(path).stem: read_table(Path(path)) for path in run["tables"]}
        described[name] = _described(page.parent / name, run)
        described[name]["notes"] += [note for each in tables.items() for note in gaps(*each)]
        plots[name] = [plot for each in tables.items() for plot in explorer.plots(*each)]
    templates = Environment(loader=PackageLoader("layerscope", "reporting/page"), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters["number"] = lambda value: "" if value != value else f"{value:.3g}"
    shown = [(name, found) for name, found in plots.items() if found]
    html = templates.get_template("page.html").render(
        runs=described,
        figures=figures,
        pairings=pairings,
        plots=shown,
        plotly=get_plotlyjs() if shown else "",
    )
    with atomic(page) as scratch:
        scratch.write_text(html, encoding="utf-8")


def _embedded(path: Path) -> dict[str, Any]:
    with Image.open(path) as image, io.BytesIO() as buffer:
        image.thumbnail((1400, 1400))
        image.convert("RGB").save(buffer, "webp", quality=80, method=2)
        return {
            "data": base64.b64encode(buffer.getvalue()).decode(),
            "width": image.width,
            "height": image.height,
        }


def _described(folder: Path, run: dict[str, Any]) -> dict[str, Any]:
    with open_activations(Path(run["last"])) as last:
        samples, versions = last.identity.count, last.provenance["versions"]
    settings = run["settings"]
    for description in run["description"]:
        if commits := read_json(Path(description))["commits"]:
            settings = settings | {"commits": commits}
    return {
        "findings": read_table(folder / "findings.csv").to_dict("records"),
        "settings": yaml.safe_dump(settings, default_flow_style=None, allow_unicode=True),
        "notes": [note for each in run["manifests"] for note in read_json(Path(each))["notes"]],
        "samples": samples,
        "versions": versions,
    }

"""One run or comparison, as the report shows it."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from layerscope.reporting.findings import general
from layerscope.reporting.page.method import Method
from layerscope.wording import counted, with_interval

QUESTIONS = {
    # question: (in words, what its value is, the figures that show it)
    "best_layer": ("Which layer is best for a probe?", "accuracy", ["probe", "semantic_by_layer"]),
    "prune": ("Which {} can be pruned most cheaply?", "rise in loss", ["pruning"]),
    "collapse": ("Did a layer collapse?", "now at", ["collapse", "effective_rank_by_epoch"]),
    "most_changed": (
        "Which layer changed most?",
        "debiased CKA, where 1 is unchanged:",
        ["movement", "cka_same_layer"],
    ),
}
OVERVIEWS = "cka_same_layer", "movement", "cka_heatmap", "separability_pairwise", "concept_map"
"""The first of these that a run has opens its section."""
type Rows = list[dict[str, Any]]


@dataclass
class Section:
    name: str
    title: str
    line: str
    """What it is, in a sentence."""
    is_complete: bool
    tables: list[str]
    files: list[str]
    """Its tables, answers and findings."""
    figures: dict[str, dict[str, Any]]
    answers: Rows
    findings: dict[str, Rows]
    method: Method | None = None
    paragraph: str = ""
    """For a paper's section on methods."""
    sides: list[str] = field(default_factory=list)
    """The runs that it compares."""
    notes: list[str] = field(default_factory=list)

    @property
    def anchor(self) -> str:
        return f"of/{self.name}"

    @property
    def overview(self) -> str | None:
        return next((name for name in (*OVERVIEWS, *self.figures) if name in self.figures), None)


def embedded(path: str, caption: str, tables: list[str]) -> dict[str, Any]:
    with Image.open(path) as image:
        width, height = image.size
        inches = round(width / image.info.get("dpi", [100])[0], 2)
    data = base64.b64encode(Path(path).read_bytes()).decode()
    sizes = {"width": width, "height": height, "inches": inches}
    return {"path": path, "caption": caption, "tables": tables, "data": data} | sizes


def worded_answers(table: pd.DataFrame) -> Rows:
    def worded(row: dict[str, Any]) -> dict[str, Any]:
        length = row["question"].removeprefix("prune_")
        title, quantity, figures = QUESTIONS["prune" if length.isdecimal() else row["question"]]
        brief = []
        if pd.notna(row["value"]):
            brief.append(f"{quantity} {with_interval(row['value'], row['low'], row['high'])}")
        if row["ties"] and row["answer"] != "all tied":
            brief.append(f"tied with {counted(len(row['ties'].split('; ')), 'other')}")
        title = title.format("block" if length == "1" else f"{length} blocks")
        return row | {"title": title, "brief": "; ".join(brief), "figures": figures}

    return [worded(row) for row in table.to_dict("records")]


def grouped_findings(table: pd.DataFrame) -> dict[str, Rows]:
    groups: dict[str, Rows] = {}
    for row in table.to_dict("records"):
        title = "Claims of the in-context study"
        if row["source"] == general.SOURCE:
            title = "General findings"
        elif row["source"].startswith("TGO-II"):
            title = "Claims of the TGO-II paper"
        figures = [row["figure"], *row["other_figures"].split()]
        groups.setdefault(title, []).append(row | {"figures": figures})
    return groups

"""A study's answers and main findings, in a few lines."""

import csv
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rich.text import Text

MOST_ANSWERS = 6


def _rows(path: Path) -> list[dict[str, str]]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def summary(folder: Path) -> Iterator[Text]:
    answers, findings = (_rows(folder / f"{name}.csv") for name in ("answers", "findings"))
    if not (answers or findings):
        return
    yield Text(folder.name, "bold")
    # Of many lengths to prune, the shortest are shown.
    shown = sorted(answers, key=lambda row: row["question"].startswith("prune"))[:MOST_ANSWERS]
    for row in (each for each in answers if each in shown):
        yield Text.assemble("  ", (f"{row['question']}: ", "cyan"), row["detail"])
    for source in dict.fromkeys(row["source"].rstrip(" .0123456789") for row in findings):
        own = [row for row in findings if row["source"].startswith(source)]
        tally = ", ".join(
            f"{n} {verdict}" for verdict, n in Counter(r["verdict"] for r in own).items()
        )
        held = [row["statement"] for row in own if row["verdict"] == "supported"][:2]
        title = "General claims" if source == "Layerscope" else f"Claims of {source}"
        text = f"{tally}. Supported: {' '.join(held)}" if held else f"{tally}."
        yield Text.assemble("  ", (f"{title}: ", "cyan"), text)

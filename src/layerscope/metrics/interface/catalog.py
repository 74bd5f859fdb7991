"""Every built-in metric and figure, found by reading the modules of `layerscope.metrics`."""

import ast
from pathlib import Path
from typing import Any

from layerscope.metrics.interface import declaration
from layerscope.metrics.interface.declaration import Metric

FOLDER = Path(__file__).parents[1]
LAUNCHER_HAS = (declaration.__name__, "layerscope.settings.base", "pydantic", "typing")


def is_declaration(statement: ast.AST) -> bool:
    if isinstance(statement, ast.Assign):
        return any(getattr(target, "id", "") == "METRIC" for target in statement.targets)
    return isinstance(statement, ast.ClassDef) and statement.name == "Settings"


def _declared_in(file: Path) -> Metric:
    """Run the module's declarations, and none of its other code, which would import NumPy."""
    tree = ast.parse(file.read_bytes())
    tree.body = [
        statement
        for statement in tree.body
        if is_declaration(statement)
        or (isinstance(statement, ast.ImportFrom) and statement.module in LAUNCHER_HAS)
    ]
    parts = file.relative_to(FOLDER).with_suffix("").parts
    names: dict[str, Any] = {"__name__": ".".join(("layerscope.metrics", *parts))}
    exec(compile(tree, file, "exec"), names)
    return names["METRIC"]


_FILES = sorted(FOLDER.glob("[!_.]*.py")) + sorted(FOLDER.glob("model/[!_.]*.py"))
METRICS = {file.stem: _declared_in(file) for file in _FILES}
FIGURES = {
    figure.name: (metric, figure) for metric in METRICS.values() for figure in metric.figures
}

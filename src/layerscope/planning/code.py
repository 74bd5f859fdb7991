"""Fingerprints of the code that a job really runs."""

import ast
from functools import cache
from pathlib import Path
from typing import Any

from layerscope.files import digest

PACKAGE = Path(__file__).parents[1]
# Settings reach a job as values, and wording of errors changes no result.
IGNORED = ("layerscope.config", "layerscope.errors")


def source_of(module: str) -> Path | None:
    path = PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py")
    return path if module.startswith("layerscope.") and path.is_file() else None


@cache
def _tree(module: str) -> ast.Module:
    path = source_of(module)
    if path is None:
        raise ModuleNotFoundError(module)
    return ast.parse(path.read_bytes())


@cache
def imports(module: str) -> frozenset[str]:
    """Every name that a module imports, at any depth of its syntax tree."""
    names = set()
    for node in ast.walk(_tree(module)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return frozenset(names)


def _shape(node: Any) -> Any:
    """The tree without docstrings, and without the empty fields that Python versions differ in."""
    if isinstance(node, ast.AST):
        fields = ((name, _shape(value)) for name, value in ast.iter_fields(node))
        return type(node).__name__, [(name, value) for name, value in fields if value]
    if isinstance(node, list):
        return [_shape(item) for item in node if not _is_prose(item)]
    return None if node is None else repr(node)


def _is_prose(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def _module_digest(module: str) -> str:
    return digest(_shape(_tree(module)))


@cache
def fingerprint(*modules: str) -> str:
    """Of these modules and all that they import from this package."""
    reached, pending = set(), list(modules)
    while pending:
        module = pending.pop()
        if module not in reached:
            reached.add(module)
            pending += [n for n in imports(module) if source_of(n) and not n.startswith(IGNORED)]
    return digest({module: _module_digest(module) for module in reached})

"""Fingerprints of the code that a job really runs."""

import ast
from functools import cache
from pathlib import Path
from typing import NamedTuple

from layerscope.metrics.interface.catalog import is_declaration
from layerscope.storage.files import digest

PACKAGE = Path(__file__).parents[2]
# Settings reach a job as values, and wording of errors changes no result.
IGNORED = ("layerscope.settings", "layerscope.metrics.interface.declaration", "layerscope.errors")


@cache
def source_of(module: str) -> Path | None:
    if not module.startswith("layerscope."):
        return None
    path = PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py")
    return path if path.is_file() else None


class Module(NamedTuple):
    digest: str
    """A hash of the syntax tree, without docstrings or the empty fields that vary by Python."""
    imports: frozenset[str]
    """Every name that it imports, at any depth."""


@cache
def read_module(module: str) -> Module:
    path = source_of(module)
    if path is None:
        raise ModuleNotFoundError(module)
    tree = ast.parse(path.read_bytes())
    # A metric's settings and figures reach its jobs as values.
    tree.body = [statement for statement in tree.body if not is_declaration(statement)]
    return read_tree(tree)


def read_tree(tree: ast.AST, package: str = "") -> Module:
    """A hash of a module's code, and its imports. Relative ones start from `package`."""
    tokens: list[str] = []
    imports: set[str] = set()

    def visit(node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            imports.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            if node.module in IGNORED:
                return
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, [start, node.module]))
            imports.update([module, *(f"{module}.{alias.name}" for alias in node.names)])
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            return
        tokens.append(type(node).__name__)
        for name in node._fields:
            value = getattr(node, name)
            if value is not None and value != [] and name != "ctx":
                tokens.append(name)
                for item in value if isinstance(value, list) else (value,):
                    visit(item) if isinstance(item, ast.AST) else tokens.append(repr(item))
        tokens.append(")")

    visit(tree)
    return Module(digest(" ".join(tokens)), frozenset(imports))


@cache
def fingerprint(*modules: str) -> str:
    """A hash of the code of these modules and of all that they import from this package."""
    reached, pending = set(), list(modules)
    while pending:
        module = pending.pop()
        if module not in reached:
            reached.add(module)
            imports = read_module(module).imports
            pending += [
                name for name in imports if source_of(name) and not name.startswith(IGNORED)
            ]
    return digest({module: read_module(module).digest for module in reached})

"""A fingerprint of a user's function. It is read and not imported, so planning runs none of it."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from layerscope.data.user_code import is_the_users
from layerscope.errors import InputError, unknown
from layerscope.pipeline.planning.code import read_tree
from layerscope.pipeline.planning.inputs import files_named, names_a_file, texts_in
from layerscope.storage.files import digest
from layerscope.storage.hashes import file_hashes


def user_code(reference: str, data_arguments: dict[str, Any] | None = None) -> str:
    """A hash of `module:function`, the user's modules that it imports, and the files they name.

    Other functions in its module count only if it uses them, so each metric there reruns alone.
    A function that reads data has `data_arguments`, and the folders and globs that it names count.
    """
    module, _, name = reference.partition(":")
    file = _source_of(module)
    if file is None:
        raise InputError(f"{reference}: no module `{module}` is in {Path.cwd()} or installed.")
    if file.suffix != ".py":
        return file_hashes([file])[0]
    trees = {module: _without_unused(_parsed(file), name, file)}
    digests, pending, named = {}, [(module, file)], set(texts_in(data_arguments))
    while pending:
        module, file = pending.pop()
        package = module if file.name == "__init__.py" else module.rpartition(".")[0]
        digests[module], imports = read_tree(trees[module], package)
        named.update(_texts_of(trees[module]))
        for other in sorted(imports - trees.keys()):
            if (source := _source_of(other)) and is_the_users(source):
                trees[other] = _parsed(source)
                pending.append((other, source))
    files = {Path(text).expanduser() for text in named if names_a_file(text)}
    if data_arguments is not None:
        files.update(file for text in named for file in files_named(text) if file.suffix != ".py")
    return digest(digests, list(map(str, sorted(files))), file_hashes(sorted(files)))


def _texts_of(node: ast.AST) -> Iterator[str]:
    """The strings in some code. An f-string has `{}` in place of each value."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(str(x.value) if isinstance(x, ast.Constant) else "{}" for x in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    else:
        for child in ast.iter_child_nodes(node):
            yield from _texts_of(child)


def _source_of(module: str) -> Path | None:
    """In the working directory first, and then among the installed packages."""
    top, *inner = module.split(".")
    spec = PathFinder.find_spec(top, [str(Path.cwd())])
    with suppress(ValueError):
        spec = spec or find_spec(top)
    for name in inner:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(name, list(folders)) if folders else None
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def _parsed(file: Path) -> ast.Module:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}: {error.msg}.") from None
    # What runs only as a script, such as a training loop, changes nothing on import.
    tests = (
        (node, ast.unparse(node.test) if isinstance(node, ast.If) else "") for node in tree.body
    )
    return ast.Module([node for node, test in tests if test != "__name__ == '__main__'"], [])


def _without_unused(tree: ast.Module, name: str, file: Path) -> ast.Module:
    """Leave out the plain functions that neither `name` nor the module's other code refers to."""
    defined = {
        getattr(node, "asname", None) or getattr(node, "name", None) or getattr(node, "id", "")
        for node in ast.walk(tree)
    }
    if not {name, "*", "__getattr__"} & defined:
        functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        raise InputError(f"{file}: {unknown('function', name, functions)}")
    used = {name}
    while True:
        kept = [
            node
            for node in tree.body
            if not isinstance(node, ast.FunctionDef) or node.decorator_list or node.name in used
        ]
        found = {n.id for node in kept for n in ast.walk(node) if isinstance(n, ast.Name)}
        if found <= used:
            return ast.Module(kept, [])
        used |= found

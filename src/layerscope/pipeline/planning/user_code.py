"""A fingerprint of a user's function. It is read and not imported, so planning runs none of it."""

import ast
import sysconfig
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from layerscope.errors import InputError, unknown
from layerscope.pipeline.planning.code import read_tree
from layerscope.pipeline.planning.inputs import names_a_file
from layerscope.storage.files import digest
from layerscope.storage.hashes import file_hashes


def user_code(reference: str) -> str:
    """A hash of `module:function`, the user's modules that it imports, and the files they name.

    Other functions in its module count only if it uses them, so each metric there reruns alone.
    """
    module, _, name = reference.partition(":")
    file = _source_of(module)
    if file is None:
        raise InputError(f"{reference}: no module `{module}` is in {Path.cwd()} or installed.")
    if file.suffix != ".py":
        return file_hashes([file])[0]
    trees = {module: _without_unused(_parsed(file), name, file)}
    digests, pending, named = {}, [(module, file)], set()
    while pending:
        module, file = pending.pop()
        package = module if file.name == "__init__.py" else module.rpartition(".")[0]
        digests[module], imports = read_tree(trees[module], package)
        texts = (node.value for node in ast.walk(trees[module]) if isinstance(node, ast.Constant))
        named |= {text for text in texts if isinstance(text, str) and names_a_file(text)}
        for other in sorted(imports - trees.keys()):
            if (source := _source_of(other)) and _is_the_users(source):
                trees[other] = _parsed(source)
                pending.append((other, source))
    return digest(digests, file_hashes(Path(text).expanduser() for text in sorted(named)))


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


def _is_the_users(file: Path) -> bool:
    others = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2]
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return file.suffix == ".py" and not installed and not any(map(file.is_relative_to, others))


def _parsed(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}: {error.msg}.") from None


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

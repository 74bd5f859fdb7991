"""Running the Python functions that a config names as `module:function`."""

import sys
import traceback
from annotationlib import Format
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from inspect import Signature, signature
from pathlib import Path
from sysconfig import get_path
from typing import Any

from layerscope.errors import InputError


def signature_of(function: Callable[..., Any]) -> Signature:
    """Its annotations may name types that are imported only for a type checker."""
    return signature(function, annotation_format=Format.FORWARDREF)


def imported(reference: str, arguments: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """The user's function, from the working directory first, with these keyword arguments."""
    module, _, name = reference.partition(":")
    if sys.path[0] != str(Path.cwd()):
        sys.path.insert(0, str(Path.cwd()))
    sys.dont_write_bytecode = True  # Python would miss a quick edit that keeps the file's size
    function = getattr(import_module(module), name)
    if arguments is None:
        return function
    try:
        signature_of(function).bind(**arguments)
    except TypeError as error:
        raise InputError(f"{reference} cannot be called with its `args`: {error}.") from None
    return partial(function, **arguments)


def is_the_users(file: Path) -> bool:
    """Whether a source file is neither Python's, nor ours, nor that of an installed package."""
    others = Path(get_path("stdlib")), Path(__file__).parents[1]
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return file.suffix == ".py" and not installed and not any(map(file.is_relative_to, others))


def users_line(error: BaseException) -> str | None:
    """The last line of the user's own code that ran before this error, with its place."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_the_users(file := Path(frame.filename)):
            place = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
            return f"{place}, line {frame.lineno}: {frame.line}"
    return None

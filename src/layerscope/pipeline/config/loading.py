"""Reading config files, with one message for each mistake."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from layerscope.errors import InputError
from layerscope.pipeline.config.schema import Study
from layerscope.settings.base import SpeltBool, SpeltFloat, SpeltInt, checked
from layerscope.storage.files import read_text


class _Loader(yaml.SafeLoader):
    """YAML as people mean it: `1e-3` is a number, `no` and `007` are text, a key stands once.

    A name such as `1.10` or `true` stays as it was typed, wherever the schema wants a text.
    """

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = [key.value for key, _ in node.value]
        for i, (key, _) in enumerate(node.value):
            if key.value in keys[:i]:
                raise yaml.MarkedYAMLError(
                    None, None, f"`{key.value}` is given twice", key.start_mark
                )
            if not re.fullmatch(r"<<|0|[1-9]\d*", str(key.value)):  # or 1.1 and 1.10 were one key
                key.tag = "tag:yaml.org,2002:str"
        return node


def _spelt(kind: Any) -> Any:
    def construct(loader: _Loader, node: yaml.ScalarNode) -> Any:
        value = kind(node.value.replace("_", ""))
        value.spelling = node.value
        return value

    return construct


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None)
for _tag, _kind in {"int": SpeltInt, "float": SpeltFloat, "bool": SpeltBool}.items():
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _spelt(_kind))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(read_text(path), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected settings such as `runs:`. Try `layerscope init`.")
    return content


def merge(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in update.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged


def load_study(default: Path, files: Iterable[Path], overrides: dict[str, Any]) -> Study:
    """Merge the files in order, then the overrides. Files that name runs replace the default."""
    config: dict[str, Any] = {}
    for file in files:
        config = merge(config, read_yaml(Path(file)))
    if "runs" not in config:
        config = merge(read_yaml(default), config)
    return check(merge(config, overrides))


def check(config: dict[str, Any]) -> Study:
    return checked(Study, config)

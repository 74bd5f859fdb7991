"""The base of every config section, and the limits that they share."""

import re
import reprlib
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from layerscope.errors import InputError, unknown
from layerscope.layers import EACH_TOKEN, POSITION, pooling_named

MAX_SAMPLES = 200_000
MAX_SIDE = 2048
MAX_TOKENS = 131_072
TOKEN_SAMPLES = 10_000
"""How many tokens are drawn by default, if each is a sample."""


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


class Spelt:
    """A value from a config file that remembers its spelling, in case it is meant as text."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class SpeltInt(Spelt, int):
    pass


class SpeltFloat(Spelt, float):
    pass


class SpeltBool(str):
    """Pydantic reads `true` as a boolean where it wants one."""


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, SpeltBool):
        return value.lower() == "true"
    return value.real if isinstance(value, SpeltInt | SpeltFloat) else value


# `pooling: cls` means `pooling: [cls]`.
type Several[T] = Annotated[
    list[T], BeforeValidator(_listed), Field(min_length=1), AfterValidator(_distinct)
]
FUNCTION = r"\w+(?:\.\w+)*:(\w+)"


def _function(reference: str) -> str:
    if not re.fullmatch(FUNCTION, reference):
        raise ValueError(f"name a function as `module:function`, without `.py`, not {reference!r}")
    return reference


def checked_pooling(given: Any) -> str:
    name, valid = pooling_named(given), ("cls", "mean", "last", "span", EACH_TOKEN)
    if given is None:  # YAML's null
        raise ValueError("write `none`, which makes each token a sample, or leave `pooling` out")
    if name not in valid and not re.fullmatch(POSITION, name):
        raise unknown("value", name, valid)
    return name


Function = Annotated[str, AfterValidator(_function)]
PoolingName = Annotated[str, BeforeValidator(checked_pooling)]
# Settings for another library, where nothing says that a number is meant as text.
Arguments = Annotated[dict[str, Any], AfterValidator(plain)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        return {} if given is None else known_keys(cls, given)  # a bare `train:` has the defaults


def known_keys(section: type[BaseModel], given: Any) -> Any:
    for key in given if isinstance(given, dict) else ():
        if key not in section.model_fields:
            raise unknown("key", key, section.model_fields)
    return given


def checked[S: BaseModel](section: type[S], given: Any, where: str = "config") -> S:
    """The section, or one error that has a line for each mistake."""
    try:
        return section.model_validate(given)
    except ValidationError as error:
        problems = dict.fromkeys(_describe(each, where) for each in error.errors())
        raise InputError("\n".join(problems)) from None


def _describe(error: Any, whole: str) -> str:
    # Pydantic puts the branches of a union, such as `list[str]`, into the location.
    where = ".".join(str(part) for part in error["loc"] if "[" not in str(part)) or whole
    if error["type"] == "value_error":
        return f"{where}: {error['ctx']['error']}"
    if error["type"] == "literal_error":
        valid = re.findall(r"'(\w+)'", error["ctx"]["expected"])
        return f"{where}: {unknown('value', error['input'], valid)}"
    message = re.sub(" or instance of .*", "", error["msg"])
    return f"{where}: {message}, not {reprlib.repr(error['input'])}"

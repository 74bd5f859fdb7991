"""The base of every config section, and the limits that they share."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from layerscope.errors import unknown

MAX_SAMPLES = 200_000
MAX_TOKENS = 131_072

T = TypeVar("T")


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


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, SpeltBool):
        return value.lower() == "true"
    return value.real if isinstance(value, SpeltInt | SpeltFloat) else value


# `pooling: cls` means `pooling: [cls]`.
Several = Annotated[
    list[T], BeforeValidator(_listed), Field(min_length=1), AfterValidator(_distinct)
]
# Settings for another library, where nothing says that a number is meant as text.
Arguments = Annotated[dict[str, Any], AfterValidator(_plain)]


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

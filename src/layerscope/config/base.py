"""The base of every config section, and the limits that they share."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from layerscope.errors import unknown

MAX_SAMPLES = 200_000
MAX_TOKENS = 131_072

T = TypeVar("T")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: Any) -> Any:
    return [value for i, value in enumerate(values) if value not in values[:i]]


# `pooling: cls` means `pooling: [cls]`.
Several = Annotated[
    list[T], BeforeValidator(_distinct), BeforeValidator(_listed), Field(min_length=1)
]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if given is None:  # a bare `train:` asks for the defaults
            return {}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
        return given

"""The base class of a recipe's sections, and the types of their keys.

A section is frozen and refuses unknown keys. The number types refuse booleans, since YAML reads some words as booleans
and pydantic would take those for 0 and 1.
"""

from types import NoneType
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


class Section(BaseModel):
    """A key's docstring is its entry in the recipe reference and in the JSON Schema."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_empty(cls, keys: Any) -> Any:
        """An override merges into a map or a section, so null is the way to clear one or to turn it off."""
        if not isinstance(keys, dict):
            return keys
        cleared_by_null = {
            name
            for name, field in cls.model_fields.items()
            if (field.default in ({}, ()) or isinstance(field.default, Section))
            and NoneType not in get_args(field.annotation)
        }
        return {name: value for name, value in keys.items() if value is not None or name not in cleared_by_null}


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_NUMBER = BeforeValidator(_refuse_booleans)

Integer = Annotated[int, _NUMBER]
Count = Annotated[int, Field(ge=1), _NUMBER]
Seed = Annotated[int, Field(ge=0, lt=2**63), _NUMBER]
Number = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_listed, json_schema_input_type=str | list[str])]
"""One string or a list of them."""

"""The base of every part of a recipe: frozen, closed to unknown keys, and wary of what YAML does to words."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    """A key's docstring is its entry in the recipe reference and in the JSON Schema."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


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

"""The `objective` section, whose keys depend on its `name`. Each objective declares its own, in `llmft/objectives/`."""

import json
import operator
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny, create_model
from pydantic.fields import FieldInfo

from llmft.objectives import OBJECTIVES
from llmft.objectives.base import Objective, RowKind
from llmft.objectives.plugged import Plugged
from llmft.types.section import Section

BY_NAME: dict[str, type[Objective]] = {kind.model_fields["name"].default: kind for kind in OBJECTIVES}
DEFAULT = next(iter(BY_NAME))


def first_name_for(rows: RowKind) -> str:
    """An objective to suggest for such rows."""
    return next(name for name, kind in BY_NAME.items() if kind.rows == rows)


def names_a_plugin(name: object) -> bool:
    return isinstance(name, str) and all(name.partition(":"))


def _owners(key: str) -> list[str]:
    return [name for name, kind in BY_NAME.items() if key in kind.model_fields]


def _default_of(field: FieldInfo) -> str:
    return "Required." if field.is_required() else f"Default: {json.dumps(field.default).strip(chr(34))}."


def _all_keys() -> type[Section]:
    """One section with every objective's keys, for the reference page, the JSON Schema and spelling suggestions."""
    fields: dict[str, Any] = {}
    for key in dict.fromkeys(key for kind in OBJECTIVES for key in kind.model_fields):
        by_owner = {name: BY_NAME[name].model_fields[key] for name in _owners(key)}
        if key == "name":
            description = " ".join(f"`{name}`: {field.description}" for name, field in by_owner.items())
            description += " Or `module:Class`, a [plug-in](plugins.md)."
            fields[key] = (Literal[tuple(BY_NAME)], Field(DEFAULT, description=description))
        else:
            description = " ".join(
                f"`{name}`: {field.description} {_default_of(field)}" for name, field in by_owner.items()
            )
            types = [field.rebuild_annotation() for field in by_owner.values()]
            fields[key] = (reduce(operator.or_, types), Field(None, description=description))
    return create_model("AllObjectiveKeys", __base__=Section, **fields)


ALL_KEYS = _all_keys()


def _as_the_named_objective(keys: Any) -> Any:
    if isinstance(keys, Objective):
        return keys
    if isinstance(keys, dict) and names_a_plugin(keys.get("name")):
        return Plugged.model_validate(keys)
    ALL_KEYS.model_validate(keys)  # which says what is wrong with a name or an unknown key
    name = keys.get("name", DEFAULT)
    if stray := sorted(keys.keys() - BY_NAME[name].model_fields.keys()):
        owners = " or ".join(_owners(stray[0]))
        raise ValueError(f"objective.{stray[0]} has no effect on {name}; remove it, or set objective.name: {owners}")
    return BY_NAME[name].model_validate(keys)


NamedObjective = Annotated[
    SerializeAsAny[Objective], BeforeValidator(_as_the_named_objective, json_schema_input_type=ALL_KEYS)
]

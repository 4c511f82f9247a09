"""Writes recipes/schema.json, and the tables of docs/reference/recipe.md, from the classes in llmft/config.

Run it after changing a key or its docstring.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from llmft.config.data import DatasetKeys, MixSource
from llmft.config.dialect import ALWAYS_TRUE, ENGINE_KEYS, REFUSED_KEYS
from llmft.config.durations import Duration
from llmft.config.parallel import DTYPE_SYNONYMS
from llmft.config.recipe import Recipe
from llmft.config.validation_errors import section_type

ROOT = Path(__file__).resolve().parents[1]
MARK = "<!-- scripts/write_recipe_reference.py writes all that follows. -->"

Schema = dict[str, Any]

_ANY_CASE = {"precision", "sharding_strategy", "mixed_precision", "task_type", "peft_type", "target_responses"}
_SYNONYMS = {"precision": ["bf16", "fp16"], "param_dtype": [*DTYPE_SYNONYMS], "reduce_dtype": [*DTYPE_SYNONYMS]}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_INTERPOLATION = {"$ref": "#/definitions/interpolation"}
_AS_TEXT = {
    "integer": r"^\s*[-+]?\d[\d_]*(\.0*|e\+?\d+)?\s*$",
    "number": r"^\s*[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$",
    "boolean": "^([Yy](es|ES)?|[Nn][Oo]?|[Oo](n|N|ff|FF)|[Tt](rue|RUE)?|[Ff](alse|ALSE)?|[01])$",
}


def strict_schema() -> Schema:
    """What pydantic validates, with each section written out in its place."""
    schema = Recipe.model_json_schema()

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            node = {**schema["$defs"][node["$ref"].rpartition("/")[2]], **node}
        dropped = ("$ref", "$defs", "title", "default")
        return {_BOUNDS.get(key, key): inline(value) for key, value in node.items() if key not in dropped}

    return inline(schema)


def editor_schema() -> Schema:
    """What `load_recipe` accepts, before interpolations are resolved and other spellings are rewritten."""
    strict = strict_schema()
    keys = strict["properties"]
    lora = next(option for option in keys["model"]["properties"]["lora"]["anyOf"] if "properties" in option)
    keys["model"]["properties"]["peft_config"] = {
        "anyOf": [lora["properties"]["args"], {"type": "null"}],
        "description": "A synonym of `model.lora.args`.",
    }
    loaders = keys["eval_loader"]
    keys["eval_loader"] = {"description": loaders.pop("description"), "anyOf": [loaders["items"], loaders]}
    keys["variables"] = {"description": "Any values, for other keys to interpolate."}
    accepted = _widen(strict, "")
    closed = _closed(accepted, "")
    _allow_plugins(accepted["properties"], closed["properties"])
    own_keys = "|".join(Recipe.model_fields)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "llmft recipe",
        **accepted,
        "if": {"$ref": "#/definitions/uses_no_helper"},
        "then": closed,
        "definitions": {
            "interpolation": {"type": "string", "pattern": r"\$\{|^\?\?\?$"},
            "uses_no_helper": {
                "$comment": "An unknown key is allowed if another interpolates it. Keys are checked if none can be.",
                "not": {"type": "string", "pattern": rf"\$\{{(?!variables\.|oc\.env:|({own_keys})\}})"},
                "additionalProperties": {"$ref": "#/definitions/uses_no_helper"},
                "items": {"$ref": "#/definitions/uses_no_helper"},
            },
        },
    }


def _allow_plugins(accepted: Schema, closed: Schema) -> None:
    """A plug-in's keys are its own."""
    named = {"type": "string", "pattern": ".:."}
    objective = {"type": "object", "properties": {"name": named}, "required": ["name"]}
    accepted["objective"]["anyOf"].append(objective)
    closed["objective"] = {"anyOf": [closed["objective"], objective]}
    closed["callbacks"]["patternProperties"] = {named["pattern"]: {}}


def _options(node: Schema) -> Iterator[Schema]:
    if "anyOf" in node:
        for option in node["anyOf"]:
            yield from _options(option)
    else:
        yield {key: value for key, value in node.items() if key != "description"}


def _widen(option: Schema, path: str) -> Schema:
    """One of a value's types, with all that lies inside it widened."""
    wide = dict(option)
    if "properties" in option:
        own = {name: _value(node, f"{path}.{name}".lstrip(".")) for name, node in option["properties"].items()}
        wide["properties"] = own | _dialect_keys(path)
        del wide["additionalProperties"]
    elif isinstance(option.get("additionalProperties"), dict):
        wide["additionalProperties"] = _value(option["additionalProperties"], path)
    if "prefixItems" in option:
        wide["items"] = [_value(item, path) for item in wide.pop("prefixItems")]
    elif "items" in option:
        wide["items"] = _value(option["items"], path)
    return wide


def _value(node: Schema, path: str) -> Schema:
    section, _, name = path.rpartition(".")
    described = {"description": node["description"]} if "description" in node else {}
    options = [_widen(option, path) for option in _options(node)]
    if options == [{}]:
        return described
    words = [word for option in options for word in option.get("enum", [option.get("const")]) if isinstance(word, str)]
    if name in _SYNONYMS:
        options.append({"enum": _SYNONYMS[name]})
    if name in _ANY_CASE:
        spellings = [re.sub("[a-zA-Z]", _either_case, word) for word in words + _SYNONYMS.get(name, [])]
        options.append({"type": "string", "pattern": f"^({'|'.join(spellings)})$"})
    kinds = {option.get("type") for option in options}
    if "string" not in kinds or words:  # quoted numbers are read as numbers, and YAML versions differ on `yes`
        options += [{"type": "string", "pattern": pattern} for kind, pattern in _AS_TEXT.items() if kind in kinds]
    if "boolean" in kinds:
        options.append({"enum": [0, 1]})
    if section == "callbacks":
        options.append({"type": "boolean"})
    if "null" not in kinds and path in Recipe.model_fields and not Recipe.model_fields[path].is_required():
        options.append({"type": "null"})
    return {**described, "anyOf": [*options, _INTERPOLATION]}


def _either_case(letter: re.Match[str]) -> str:
    return f"[{letter[0].upper()}{letter[0].lower()}]"


def _for_section(table: dict[str, Any], path: str) -> Any:
    path = path.replace("model.peft_config", "model.lora.args")
    return table.get(re.sub("^(train|eval)_loader", "train_loader|eval_loader", path))


def _dialect_keys(path: str) -> Schema:
    unused = {"description": "Tunes another engine. It has no effect here."}
    keys: Schema = dict.fromkeys((_for_section(ENGINE_KEYS, path) or "").split(), unused)
    if path == "fsdp_config":
        keys["use_orig_params"] = {"description": "FSDP always runs on the original parameters."}
    empty = [None, False, 0, "", [], *([] if path in ("loggers", "callbacks") else [{}])]
    for name, reason in (_for_section(REFUSED_KEYS, path) or {}).items():
        keys[name] = {"description": f"Must be empty: {reason}.", "anyOf": [{"enum": empty}, _INTERPOLATION]}
    for name, reason in (_for_section(ALWAYS_TRUE, path) or {}).items():
        keys[name] = {"description": f"Must be true: {reason}.", "not": {"const": False}}
    return keys


def _closed(node: Schema, path: str) -> Schema:
    """Only the names: it refuses unknown keys at any depth."""
    closed: Schema = {}
    for option in _options(node):
        if "properties" in option:
            closed["properties"] = {key: _closed(value, key) for key, value in option["properties"].items()}
            closed["additionalProperties"] = False
        if isinstance(option.get("items"), dict) and (items := _closed(option["items"], path)):
            closed["items"] = items
    return closed


def reference_tables() -> str:
    engine = [f"| {_section_name(path)} | {_codes(names.split())} |" for path, names in ENGINE_KEYS.items()]
    refused = []
    for path, reasons in REFUSED_KEYS.items():
        for reason in dict.fromkeys(reasons.values()):
            names = _codes([name for name in reasons if reasons[name] == reason])
            refused.append(f"| {_section_name(path)} | {names} | {reason} |")
    for path, reasons in ALWAYS_TRUE.items():
        refused += [f"| {_section_name(path)} | `{name}: false` | {reason} |" for name, reason in reasons.items()]
    return "\n".join(
        [
            *_section_tables(Recipe, strict_schema(), ""),
            "## Keys with no effect\n",
            "These tune llm-foundry's or PEFT's engine. They are accepted, and listed in one notice.\n",
            "| Section | Keys |\n|---|---|",
            *engine,
            "\n## Refused keys\n",
            "These ask for something that llmft lacks, and are errors if they are set.\n",
            "| Section | Keys | Why |\n|---|---|---|",
            *refused,
            "",
        ]
    )


def _section_tables(section: type[BaseModel], schema: Schema, path: str) -> Iterator[str]:
    yield f"## {_section_name(path).capitalize() if not path else _section_name(path)}\n"
    inherited = DatasetKeys.model_fields if section is MixSource else {}
    if inherited:
        yield "A source takes every key of `train_loader.dataset` but `mix` and `packing_ratio`, and also these.\n"
    yield "| Key | Values | Default | Meaning |\n|---|---|---|---|"
    inner = []
    for name, field in section.model_fields.items():
        if name in inherited:
            continue
        node, key = schema["properties"][name], f"{path}.{name}".lstrip(".")
        child = section_type(field.annotation)
        link = f"[section](#{key.replace('eval_loader', 'train_loader').replace('.', '')})"
        values = _describe(node, link if child and child.model_fields else "`{}`")
        if "Duration" in str(field.annotation):
            values = "[time](#times)"
        default = "required" if field.is_required() else _default(field.default)
        yield f"| `{name}` | {values} | {default} | {' '.join((field.description or '').split())} |"
        if child and child.model_fields and key != "eval_loader":
            found = next(o.get("items", o) for o in _options(node) if "properties" in o.get("items", o))
            inner.append((child, found, key))
    yield ""
    for child, found, key in inner:
        yield from _section_tables(child, found, key)


def _describe(node: Schema, section: str) -> str:
    words = []
    for option in _options(node):
        kind = option.get("type")
        if "enum" in option or "const" in option:
            words += [f"`{word}`" for word in option.get("enum", [option.get("const")])]
        elif "properties" in option:
            words.append(section)
        elif "prefixItems" in option:
            words.append(f"two {option['prefixItems'][0]['type']}s")
        elif kind == "array":
            words.append(f"list of {_describe(option['items'], section)}")
        elif kind in ("integer", "number"):
            signs = {"minimum": "≥", "exclusiveMinimum": ">", "exclusiveMaximum": "<"}
            bounds = [f"{sign} {option[key]:g}" for key, sign in signs.items() if option.get(key, 2**63) < 2**63]
            words.append(f"{kind} {' and '.join(bounds)}".strip())
        elif kind != "null":
            words.append({"string": "text", "object": "map", "boolean": "boolean"}[kind])
    return ", ".join(dict.fromkeys(words))


def _default(value: Any) -> str:
    if value is None or isinstance(value, BaseModel) or value in ((), {}):
        return ""
    return f"`{value if isinstance(value, str | Duration) else json.dumps(value)}`"


def _section_name(path: str) -> str:
    return f"`{path.replace('train_loader|eval_loader', '*_loader')}`" if path else "top level"


def _codes(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _as_json(node: Any, indent: str = "") -> str:
    """Short values stay on one line, so that the file can be read and its changes reviewed."""
    text, inside = json.dumps(node), indent + "  "
    if len(text) <= 160 or not isinstance(node, dict | list):
        return text
    if isinstance(node, list):
        return "[\n" + ",\n".join(inside + _as_json(item, inside) for item in node) + f"\n{indent}]"
    lines = (f"{inside}{json.dumps(key)}: {_as_json(value, inside)}" for key, value in node.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def generated_files() -> dict[Path, str]:
    page = ROOT / "docs" / "reference" / "recipe.md"
    head = page.read_text(encoding="utf-8").partition(MARK)[0]
    return {
        ROOT / "recipes" / "schema.json": _as_json(editor_schema()) + "\n",
        page: f"{head}{MARK}\n\n{reference_tables()}",
    }


if __name__ == "__main__":
    for file, content in generated_files().items():
        file.write_text(content, encoding="utf-8")
        print(f"wrote {file.relative_to(ROOT)}")

"""Turns pydantic's errors into one short message that gives the key's full path and the fix."""

import re
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from llmft.config.dialect import ENGINE_KEYS
from llmft.config.objective import ALL_KEYS
from llmft.config.recipe import Recipe
from llmft.errors import did_you_mean
from llmft.objectives.base import Objective

_MOST_PROBLEMS = 5
_NAMES_ELSEWHERE = {
    r"(num_|n_)?(train_)?epochs": "max_duration, as in 3ep",
    r"(max|num|train)_steps|steps": "max_duration, as in 100ba",
    r"learning_rate": "optimizer.lr",
    r"(per_device_train_|micro_|train_)?batch_size|gradient_accumulation_steps": "global_train_batch_size",
    r"max_(seq_)?length|sequence_len|cutoff_len": "max_seq_len",
    r"output_dir": "save_folder",
    r"warmup_(steps|ratio)": "scheduler.t_warmup, as in 10ba or 0.1dur",
}
"""What other trainers call the settings that users look for first."""


def section_type(annotation: Any) -> type[BaseModel] | None:
    """Returns the section's class inside an annotation such as `tuple[Loader, ...]` or `Fsdp | None`."""
    if annotation is Objective:
        return ALL_KEYS
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_type, typing.get_args(annotation))), None)


def key_paths(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if inner := section_type(field.annotation):
            yield from key_paths(inner, f"{prefix}{name}.")


def path_of(error: ErrorDetails, keys: dict[str, Any]) -> tuple[str | int, ...]:
    """Returns the error's location, without the names that pydantic adds for the members of a union."""
    path: list[str | int] = []
    node: Any = keys
    for part in error["loc"]:
        if (isinstance(node, dict) and part in node) or (isinstance(node, list) and part in range(len(node))):
            path.append(part)
            node = node[part]  # type: ignore[index]
    is_absent = error["type"] == "missing" and isinstance(node, dict)
    return (*path, error["loc"][-1]) if is_absent else tuple(path)


def explain(errors: list[ErrorDetails], keys: dict[str, Any]) -> str:
    """Returns a message with one line for each faulty key. `keys` are those that failed to validate."""
    by_path: dict[str, list[ErrorDetails]] = {}
    for error in sorted(errors, key=lambda error: error["type"] != "extra_forbidden"):
        by_path.setdefault(".".join(map(str, path_of(error, keys))), []).append(error)
    lines: list[str] = []
    for path, found in by_path.items():
        # A union reports its other members at the parent; a misspelt key also shows up as a missing one.
        is_echo = any(other.startswith(f"{path}.") for other in by_path)
        is_misspelt = found[0]["type"] == "missing" and any(f"'{path}'?" in line for line in lines)
        if not is_echo and not is_misspelt:
            lines.append(f"{path}: {_problem(path, found)}".removeprefix(": "))
    hidden = len(lines) - _MOST_PROBLEMS
    return "\n".join([*lines[:_MOST_PROBLEMS], f"... and {hidden} more."] if hidden > 0 else lines)


def _problem(path: str, errors: list[ErrorDetails]) -> str:
    kinds = {error["type"] for error in errors}
    value = errors[0]["input"]
    if "extra_forbidden" in kinds:
        return f"unknown key.{_suggest_key(path)}"
    if "missing" in kinds:
        return "too few values." if isinstance(value, list) else "this key is required."
    if custom := next((error for error in errors if error["type"] == "value_error"), None):
        return f"{custom['ctx']['error']}."
    if "string_type" in kinds and isinstance(value, bool | int | float):
        return f"expected text, but YAML read this as {str(value).lower()}. Put it in quotes."
    wanted = dict.fromkeys(_wanted(error) for error in errors)
    choices = re.findall(r"'([^']+)'", " ".join(wanted))
    return f"expected {' or '.join(wanted)}, got {value!r:.80}.{did_you_mean(str(value), choices)}"


def _wanted(error: ErrorDetails) -> str:
    if error["type"] in ("model_type", "dict_type"):
        return "a section of keys"
    if error["type"] == "tuple_type":
        return "a list"
    return re.sub(r"^\w+ should (be|have) (a valid (?=\w))?|, (unable to|got a).*", "", error["msg"])


def _suggest_key(path: str) -> str:
    parent, _, name = path.rpartition(".")
    generic_parent = re.sub(r"\.\d+", "", parent).replace("model.peft_config", "model.lora.args")
    known = [*key_paths(), "variables", "model.peft_config", "fsdp_config.use_orig_params"]
    known += [f"{section}.{key}".lstrip(".") for section, names in ENGINE_KEYS.items() for key in names.split()]
    loader = "eval_loader" if parent.startswith("eval_loader") else "train_loader"
    known = [key.replace("train_loader|eval_loader", loader) for key in known]
    siblings = [key.rpartition(".")[2] for key in known if key.rpartition(".")[0] == generic_parent]
    if elsewhere := [key for key in known if key.rpartition(".")[2] == name]:
        return f" Did you mean '{max(elsewhere, key=lambda key: key.startswith(generic_parent))}'?"
    if ours := next((key for pattern, key in _NAMES_ELSEWHERE.items() if re.fullmatch(pattern, name)), None):
        return f" In llmft that is {ours}."
    if suggestion := did_you_mean(name, siblings):
        return suggestion.replace("'", f"'{parent}." if parent else "'", 1)
    if not parent:
        return " Keep helper values under 'variables'."
    return f" The keys here are: {', '.join(siblings)}." if siblings else ""

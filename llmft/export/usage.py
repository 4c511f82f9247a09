"""An export's `llmft.json`: the list of its files, and how training formatted its data, for `generate` and `eval`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llmft.checkpoint.reader import Checkpoint
from llmft.config.data import written_sections
from llmft.config.environment import Unresolved, leaves, resolve_the_rest
from llmft.config.model import HUB_ID
from llmft.data.prompt_format import USAGE_FILE, PromptFormat
from llmft.io import console
from llmft.io.repository import is_hub_id
from llmft.model.loading.base import Base
from llmft.objectives.reward import SCORE

NAME = USAGE_FILE
_FORMAT_KEYS = (
    *("columns", "chat", "sample_by", "max_seq_len", "overlong"),
    *("target_responses", "target_prompts", "ignore_images"),
)


def format_keys(recipe_keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the data set keys that say how to read a similar file. For a mixture, those that its sources share."""
    dataset, *mix = written_sections(recipe_keys)
    first, *others = [dataset | source for source in mix] or [dataset]
    shared = {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
    return {key: value for key, value in (dataset | shared).items() if key in _FORMAT_KEYS}


def prompt_keys(prompt_format: PromptFormat, recipe_keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the data set keys that give its records the same prompt as in training."""
    keys = {key: value for key in ("system", "chat_template_kwargs") if (value := getattr(prompt_format, key))}
    if prompt_format.kind != "chat":
        return keys | {"chat": False}
    if prompt_format.row_kind.is_judged:  # a lone text would otherwise stay plain
        return keys | {"chat": True}
    # Unless the recipe insisted, a prompt that is templated already stays as it is, as it would have in training.
    return keys | {"chat": True if format_keys(recipe_keys).get("chat") is True else None}


def origin_of(base: Base) -> str | None:
    """Returns the Hub model that the base is, or that it was trained from by any number of runs, if that is known."""
    if not base.pretrained:
        return None
    if is_hub_id(base.name):
        return base.name
    origin = read_usage(Path(base.repository.location)).get("origin")
    return origin if isinstance(origin, str) and HUB_ID.fullmatch(origin) else None


def write_usage(checkpoint: Checkpoint, origin: str | None, folder: Path) -> None:
    """Writes `llmft.json`. It may be pushed, so it names no local path. Its text is literal, and never interpolated."""
    identity = checkpoint.identity
    base = checkpoint.identity.base
    written = resolve_the_rest(checkpoint.recipe)
    prompt_format = identity.prompt_format
    dataset = _public(format_keys(written), "dataset.") | prompt_keys(PromptFormat.from_json(prompt_format), written)
    objective = objective_for(base.labels) if base.labels else {"name": identity.objective}
    keys = {"objective": objective, "train_loader": {"dataset": dataset}}
    keys |= _public({"max_seq_len": written.get("max_seq_len")}, "")
    model: dict[str, Any] = {"config_overrides": base.config_overrides} if base.config_overrides else {}
    if processor_kwargs := identity.settings.get("model.processor_kwargs"):
        model["processor_kwargs"] = processor_kwargs
    if is_hub_id(base.name) and base.pretrained:
        model |= {"pretrained_model_name_or_path": base.name, "revision": base.revision}
    if model:
        keys["model"] = model
    usage = {"prompt_format": prompt_format, "vocab_size": identity.vocab_size, "recipe": keys}
    save_usage(folder, usage | ({"origin": origin} if origin else {}))


def objective_for(labels: Sequence[str]) -> dict[str, Any]:
    """Returns the recipe's `objective` that trains a head with these outputs."""
    return {"name": "reward"} if len(labels) == 1 else {"name": "classify", "labels": list(labels)}


def labels_in(usage: dict[str, Any]) -> tuple[str, ...]:
    objective = usage.get("recipe", {}).get("objective", {})
    return SCORE if objective.get("name") == "reward" else tuple(objective.get("labels", ()))


def record_files(folder: Path, names: list[str]) -> None:
    save_usage(folder, read_usage(folder) | {"files": names})


def save_usage(folder: Path, usage: dict[str, Any]) -> None:
    (folder / NAME).write_text(json.dumps(usage, indent=2) + "\n")


def read_usage(folder: Path) -> dict[str, Any]:
    """Returns the content of the folder's `llmft.json`, which is empty for a folder that llmft did not export."""
    return parse_usage((folder / NAME).read_bytes()) if (folder / NAME).is_file() else {}


def parse_usage(data: bytes) -> dict[str, Any]:
    try:
        usage = json.loads(data)
    except ValueError:
        return {}
    return usage if isinstance(usage, dict) and {"prompt_format", "recipe"} <= usage.keys() else {}


def _public(section: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Leaves out the keys that are unset or that come from the environment, since those may be secrets."""
    kept = {}
    for key, value in section.items():
        if value is None:
            continue
        if any(isinstance(leaf, Unresolved) for _, leaf in leaves(value)):
            console.notice(
                f"{prefix}{key} comes from the environment, so {NAME} leaves it out; give it to `llmft eval`"
            )
        else:
            kept[key] = value
    return kept

"""`llmft.json` in an export: its files, and how training formatted its data, for `generate` and `eval`."""

import json
import os
from pathlib import Path
from typing import Any

from llmft import console
from llmft.checkpoint.opening import Checkpoint
from llmft.config.environment import Unresolved, leaves, resolve_the_rest

NAME = "llmft.json"
FORMAT_KEYS = {"columns", "chat", "system", "max_seq_len", "overlong", "target_responses", "target_prompts"}


def public_prompt_format(checkpoint: Checkpoint) -> dict[str, Any]:
    """Without a system message that came from the environment, which the first release's checkpoints hold."""
    prompt_format = checkpoint.identity.prompt_format
    system = dict(leaves(resolve_the_rest(checkpoint.recipe))).get("train_loader.dataset.system")
    if prompt_format.get("system") and isinstance(system, Unresolved):
        return prompt_format | {"system": None, "system_expression": system}
    return prompt_format


def write_usage(checkpoint: Checkpoint, folder: Path) -> None:
    """It may be pushed with the weights, so it names no local path. Its text is literal, and is not interpolated."""
    identity, base, written = checkpoint.identity, checkpoint.identity.base, resolve_the_rest(checkpoint.recipe)
    loader = written.get("train_loader")
    dataset = loader.get("dataset") if isinstance(loader, dict) else None
    dataset = _public(dataset if isinstance(dataset, dict) else {}, FORMAT_KEYS - {"system"}, "dataset.")
    prompt_format = public_prompt_format(checkpoint)
    if system := prompt_format.get("system"):
        dataset["system"] = system
    keys = {"objective": {"name": identity.objective}, "train_loader": {"dataset": dataset}}
    keys |= _public(written, {"max_seq_len"}, "")
    model: dict[str, Any] = {"config_overrides": base.config_overrides} if base.config_overrides else {}
    if not os.path.isabs(base.name) and base.pretrained:
        model |= {"pretrained_model_name_or_path": base.name, "revision": base.revision}
    if model:
        keys["model"] = model
    save_usage(folder, {"prompt_format": prompt_format, "vocab_size": identity.vocab_size, "recipe": keys})


def record_files(folder: Path, names: list[str]) -> None:
    save_usage(folder, read_usage(folder) | {"files": names})


def save_usage(folder: Path, usage: dict[str, Any]) -> None:
    (folder / NAME).write_text(json.dumps(usage, indent=2) + "\n")


def read_usage(folder: Path) -> dict[str, Any]:
    """Empty for a folder that llmft did not export."""
    return parse_usage((folder / NAME).read_bytes()) if (folder / NAME).is_file() else {}


def parse_usage(data: bytes) -> dict[str, Any]:
    try:
        usage = json.loads(data)
    except ValueError:
        return {}
    return usage if isinstance(usage, dict) and {"prompt_format", "recipe"} <= usage.keys() else {}


def _public(section: dict[str, Any], wanted: set[str], prefix: str) -> dict[str, Any]:
    kept = {}
    for key, value in section.items():
        if key not in wanted or value is None:
            continue
        if any(isinstance(leaf, Unresolved) for _, leaf in leaves(value)):
            console.notice(
                f"{prefix}{key} comes from the environment, so {NAME} leaves it out; give it to `llmft eval`"
            )
        else:
            kept[key] = value
    return kept

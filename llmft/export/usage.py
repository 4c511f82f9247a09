"""`llmft.json` in an export: how training formatted its data, for `llmft generate` and `llmft eval` to follow."""

import json
import os
from pathlib import Path
from typing import Any

from llmft import console
from llmft.checkpoint.opening import Checkpoint
from llmft.export.source import WITHHELD, public_recipe

NAME = "llmft.json"
FORMAT_KEYS = {"columns", "chat", "system", "max_seq_len", "overlong", "target_responses", "target_prompts"}


def write_usage(checkpoint: Checkpoint, folder: Path, is_pushed: bool) -> None:
    """Writes `llmft.json`. It may be pushed with the weights, so it names no local path."""
    identity, base = checkpoint.identity, checkpoint.identity.base
    keys: dict[str, Any] = {"objective": {"name": identity.objective}}
    prompt_format, recipe = identity.prompt_format, public_recipe(checkpoint)
    system = prompt_format.get("system")
    if system and is_pushed and not (recipe and recipe.train_loader.dataset.system == system):
        console.notice("dataset.system may come from the environment, so the pushed export leaves it out")
        prompt_format = prompt_format | {"system": None}
    if recipe:
        dataset = recipe.train_loader.dataset.model_dump(mode="json", include=FORMAT_KEYS, exclude_unset=True)
        if system:
            dataset["system"] = prompt_format.get("system")
        dataset = {key: value for key, value in dataset.items() if key == "system" or WITHHELD not in str(value)}
        keys |= {"max_seq_len": recipe.max_seq_len, "train_loader": {"dataset": dataset}}
    model: dict[str, Any] = {"config_overrides": base.config_overrides} if base.config_overrides else {}
    if not os.path.isabs(base.name) and base.pretrained:
        model |= {"pretrained_model_name_or_path": base.name, "revision": base.revision}
    if model:
        keys["model"] = model
    usage = {"prompt_format": prompt_format, "vocab_size": identity.vocab_size, "recipe": keys}
    (folder / NAME).write_text(json.dumps(usage, indent=2) + "\n")


def read_usage(folder: Path) -> dict[str, Any]:
    """Empty for a folder that llmft did not export."""
    return json.loads((folder / NAME).read_text()) if (folder / NAME).is_file() else {}

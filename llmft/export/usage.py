"""`llmft.json` in an export: how training formatted its data, so that `llmft generate` and `llmft eval` can do the same."""

import json
import os
from pathlib import Path
from typing import Any

from llmft.checkpoint.reading import Checkpoint
from llmft.config.loading import recipe_from_keys
from llmft.errors import RecipeError

NAME = "llmft.json"
FORMAT_KEYS = {"columns", "chat", "system", "max_seq_len", "overlong", "target_responses", "target_prompts"}


def write_usage(checkpoint: Checkpoint, folder: Path) -> None:
    """It is pushed with the weights, so it names no local path."""
    identity, base = checkpoint.identity, checkpoint.identity.base
    keys: dict[str, Any] = {"objective": {"name": identity.objective}}
    try:
        recipe = recipe_from_keys(json.loads(json.dumps(checkpoint.recipe).replace("${oc.env:", "${unresolved:")))
        dataset = recipe.train_loader.dataset.model_dump(mode="json", include=FORMAT_KEYS, exclude_unset=True)
        keys |= {"max_seq_len": recipe.max_seq_len, "train_loader": {"dataset": dataset}}
    except RecipeError:  # it reads the environment, whose values may be secrets
        pass
    if not os.path.isabs(base.name) and base.pretrained:
        keys["model"] = {"pretrained_model_name_or_path": base.name, "revision": base.revision}
    usage = {"prompt_format": identity.prompt_format, "vocab_size": identity.vocab_size, "recipe": keys}
    (folder / NAME).write_text(json.dumps(usage, indent=2) + "\n")


def read_usage(folder: Path) -> dict[str, Any]:
    """Empty for a folder that llmft did not export."""
    return json.loads((folder / NAME).read_text()) if (folder / NAME).is_file() else {}

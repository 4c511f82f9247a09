"""Checks that the local paths of a recipe exist, so that a typo is reported at once."""

import glob
import os
import re
from pathlib import Path

from llmft.config.recipe import Recipe
from llmft.errors import RecipeError, did_you_mean


def check_paths(recipe: Recipe) -> None:
    check_model_paths(recipe)
    loaders = [("train_loader", recipe.train_loader), *(("eval_loader", loader) for loader in recipe.eval_loader)]
    for key, loader in loaders:
        for path in loader.dataset.path or ():
            _require(f"{key}.dataset.path", path)
    if recipe.load_path and not recipe.autoresume:  # a resumed run no longer needs where it started from
        _require("load_path", recipe.load_path)


def check_model_paths(recipe: Recipe) -> None:
    for key, name in (
        ("model.pretrained_model_name_or_path", recipe.model.pretrained_model_name_or_path),
        ("model.pretrained_lora_id_or_path", recipe.model.pretrained_lora_id_or_path),
        ("tokenizer.name", recipe.tokenizer.name),
    ):
        if name and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):  # anything else could be a Hub id
            _require(key, name)
    if recipe.tokenizer.chat_template:
        _require("tokenizer.chat_template", recipe.tokenizer.chat_template)


def _require(key: str, path: str) -> None:
    local = os.path.expanduser(path)
    if "://" in path or os.path.exists(local) or next(glob.iglob(local, recursive=True), None):
        return
    parent = Path(local).parent
    suggestion = did_you_mean(Path(local).name, os.listdir(parent)) if parent.is_dir() else ""
    start = "" if os.path.isabs(local) else f" Relative paths start at {Path.cwd()}."
    raise RecipeError(f"{key}: '{path}' does not exist.{suggestion}{start}")

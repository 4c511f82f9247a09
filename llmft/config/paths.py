"""Checks that the local paths of a recipe exist, so that a typo is reported at once."""

import glob
import os
import re
from pathlib import Path

from llmft.config.model import Model, Tokenizer
from llmft.config.recipe import Recipe
from llmft.errors import RecipeError, did_you_mean


def check_paths(recipe: Recipe) -> None:
    for name, adapter_recipe in recipe.adapter_recipes.items():
        try:
            check_paths(adapter_recipe)
        except RecipeError as error:
            raise RecipeError(f"adapter {name}: {error}") from None
    check_input_paths(recipe)
    if recipe.load_path and not recipe.autoresume:  # a resumed run no longer needs where it started from
        _require("load_path", recipe.load_path)


def check_input_paths(recipe: Recipe) -> None:
    """Checks the paths of the model, the tokenizer, the teacher and the data."""
    check_model_paths(recipe.model)
    check_tokenizer_paths(recipe.tokenizer)
    if teaching := recipe.objective.teaching:
        _require_unless_hub_id("objective.teacher", teaching.teacher)
    loaders = [("train_loader", recipe.train_loader), *(("eval_loader", loader) for loader in recipe.eval_loader)]
    for key, loader in loaders:
        for index, source in enumerate(loader.dataset.sources):
            source_key = f"{key}.dataset.mix.{index}" if loader.dataset.mix else f"{key}.dataset"
            for path in source.path or ():
                _require(f"{source_key}.path", path)


def check_model_paths(model: Model) -> None:
    _require_unless_hub_id("model.pretrained_model_name_or_path", model.pretrained_model_name_or_path)
    _require_unless_hub_id("model.pretrained_lora_id_or_path", model.pretrained_lora_id_or_path)


def check_tokenizer_paths(tokenizer: Tokenizer) -> None:
    _require_unless_hub_id("tokenizer.name", tokenizer.name)
    if tokenizer.chat_template:
        _require("tokenizer.chat_template", tokenizer.chat_template)


def _require_unless_hub_id(key: str, name: str | None) -> None:
    if name and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        _require(key, name)


def _require(key: str, path: str) -> None:
    local = os.path.expanduser(path)
    if "://" in path or os.path.exists(local) or next(glob.iglob(local, recursive=True), None):
        return
    parent = Path(local).parent
    suggestion = did_you_mean(Path(local).name, os.listdir(parent)) if parent.is_dir() else ""
    start = "" if os.path.isabs(local) else f" Relative paths start at {Path.cwd()}."
    raise RecipeError(f"{key}: '{path}' does not exist.{suggestion}{start}")

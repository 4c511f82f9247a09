"""Fine-tune Hugging Face causal language models from a YAML recipe.

`__all__`, `llmft.plugins`, `llmft.metrics` and `llmft.rewards` are the whole public API. Every other module is
internal.
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llmft.config import loader as _loader
from llmft.config.recipe import Recipe as _Recipe
from llmft.errors import (
    CheckpointError,
    DataError,
    ExportError,
    Interrupted,
    LayoutError,
    LlmftError,
    ModelError,
    RecipeError,
    StorageError,
    TrainingError,
)
from llmft.io.user_code import using_objects as _using_objects
from llmft.launch import objects as _objects

__all__ = [
    "CheckpointError",
    "DataError",
    "ExportError",
    "Interrupted",
    "LayoutError",
    "LlmftError",
    "ModelError",
    "RecipeError",
    "StorageError",
    "TrainingError",
    "evaluate",
    "export_hf",
    "generate",
    "load_recipe",
    "train",
]


# In a notebook, importing transformers makes tqdm ask for ipywidgets, which llmft's progress bars do not need.
warnings.filterwarnings("ignore", "IProgress not found")

_Source = _Recipe | Mapping[str, Any] | str | os.PathLike[str]


def load_recipe(path: Mapping[str, Any] | str | os.PathLike[str], overrides: _objects.Overrides = ()) -> _Recipe:
    """Read a YAML recipe, or take its keys as a dict, and apply overrides. Raises `RecipeError`.

    The overrides are `key=value` texts, or a dict by dotted key. A dict may hold rows, functions and classes.
    """
    objects = _objects.Objects()
    changes = objects.as_overrides(overrides)
    if isinstance(path, Mapping):
        recipe = _loader.recipe_from_keys(objects.as_text(path), changes)
    else:
        recipe = _loader.load_recipe(path, changes)
    recipe.in_memory.update(objects.in_memory)
    recipe.vouch_for_its_code()
    return recipe


def _located(source: _Source) -> tuple[dict[str, Any], _objects.InMemory]:
    """Returns the options that say where a trained model is, and the objects of its recipe."""
    if isinstance(source, str | os.PathLike):
        return {"source": os.fspath(source)}, _objects.kept_for(os.fspath(source))
    recipe = source if isinstance(source, _Recipe) else load_recipe(source)
    return {"source": recipe.save_folder, "recipe_keys": recipe.as_given}, recipe.in_memory


def train(recipe: _Source, *, nproc: int | None = None) -> str:
    """Do what `llmft train` does, with a recipe's path, its keys, or the result of `load_recipe`.

    Returns the last checkpoint, or with early stopping the best.
    """
    from llmft.launch.commands import run_training

    loaded = recipe if isinstance(recipe, _Recipe) else load_recipe(recipe)
    _objects.keep_for_run(loaded.save_folder, {})  # if it fails, the folder may hold this run or an earlier one
    with _using_objects(loaded.in_memory):
        checkpoint = run_training(loaded, nproc)
    _objects.keep_for_run(loaded.save_folder, loaded.in_memory)
    return checkpoint


def evaluate(
    source: _Source,
    overrides: _objects.Overrides = (),
    *,
    best: bool = False,
    server: str | None = None,
    server_model: str | None = None,
    max_new_tokens: int = 512,
    precision: str | None = None,
    nproc: int | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Do what `llmft eval` does, and return what its `--json` prints."""
    from llmft.cli.inference import show_evaluation
    from llmft.inference.options import EvalOptions

    where, known = _located(source)
    objects = _objects.Objects(known)
    options = EvalOptions(
        **where,
        overrides=objects.as_overrides(overrides),
        best=best,
        server=server,
        server_model=server_model,
        max_new_tokens=max_new_tokens,
        precision=precision,
        trust_remote_code=trust_remote_code,
    )
    with _using_objects(objects.in_memory):
        return show_evaluation(options, nproc)


def generate(
    source: _Source,
    prompts: Sequence[str | list[dict[str, Any]]],
    *,
    best: bool = False,
    system: str | None = None,
    tools: Sequence[dict[str, Any]] = (),
    max_new_tokens: int = 512,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    precision: str | None = None,
    nproc: int | None = None,
    trust_remote_code: bool = False,
) -> list[Any]:
    """Answer each prompt, which is a text or a list of messages, as `llmft generate --input` does.

    A classifier gives classes, and a reward model scores.
    """
    from llmft.cli.inference import answers_to
    from llmft.inference.options import Options

    where, _ = _located(source)
    options = Options(
        **where,
        best=best,
        max_new_tokens=max_new_tokens,
        precision=precision,
        trust_remote_code=trust_remote_code,
    )
    return answers_to(
        prompts, options, system=system, tools=tools, temperature=temperature, top_p=top_p, seed=seed, nproc=nproc
    )


def export_hf(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    adapter: bool = False,
    best: bool = False,
    dtype: str | None = None,
    push: str | None = None,
    public: bool = False,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path | str:
    """Do what `llmft export-hf` does. Returns the folder: a `Path`, or a string for `s3://`."""
    from llmft.export import exporter

    return exporter.export_hf(
        source,
        out,
        adapter=adapter,
        best=best,
        dtype=dtype,
        push=push,
        public=public,
        overwrite=overwrite,
        trust_remote_code=trust_remote_code,
    )

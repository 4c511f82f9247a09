"""Fine-tune Hugging Face causal language models from a YAML recipe.

`__all__`, `llmft.plugins` and `llmft.rewards` are the whole public API; every other module is internal.
"""

import os
from pathlib import Path

from llmft.config.loader import load_recipe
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
    "export_hf",
    "load_recipe",
    "train",
]


def train(recipe: _Recipe | str | os.PathLike[str], *, nproc: int | None = None) -> str:
    """Do what `llmft train` does, with a recipe's path or the result of `load_recipe`.

    Returns the last checkpoint, or with early stopping the best.
    """
    from llmft.launch.commands import run_training

    return run_training(recipe if isinstance(recipe, _Recipe) else load_recipe(recipe), nproc)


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

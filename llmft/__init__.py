"""Fine-tune Hugging Face causal language models from a YAML recipe.

`__all__`, `llmft.plugins` and `llmft.rewards` are the whole public API; every other module is internal.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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
    "evaluate",
    "export_hf",
    "generate",
    "load_recipe",
    "train",
]


def train(recipe: _Recipe | str | os.PathLike[str] | dict[str, Any], *, nproc: int | None = None) -> str:
    """Do what `llmft train` does, with a recipe's path, its keys, or the result of `load_recipe`.

    Returns the last checkpoint, or with early stopping the best.
    """
    from llmft.launch.commands import run_training

    return run_training(recipe if isinstance(recipe, _Recipe) else load_recipe(recipe), nproc)


def evaluate(
    source: str | os.PathLike[str],
    overrides: Sequence[str] = (),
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

    options = EvalOptions(
        source=os.fspath(source),
        overrides=list(overrides),
        best=best,
        server=server,
        server_model=server_model,
        max_new_tokens=max_new_tokens,
        precision=precision,
        trust_remote_code=trust_remote_code,
    )
    return show_evaluation(options, nproc)


def generate(
    source: str | os.PathLike[str],
    prompts: Sequence[str | list[dict[str, Any]]],
    *,
    best: bool = False,
    system: str | None = None,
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

    options = Options(
        source=os.fspath(source),
        best=best,
        max_new_tokens=max_new_tokens,
        precision=precision,
        trust_remote_code=trust_remote_code,
    )
    return answers_to(prompts, options, system=system, temperature=temperature, top_p=top_p, seed=seed, nproc=nproc)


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

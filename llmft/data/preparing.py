"""From a recipe's loaders to tokenised examples."""

import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from llmft.config.data import Dataset, Loader
from llmft.config.recipe import Recipe
from llmft.data.cache import cache_folder, cache_key, fill_once
from llmft.data.chat.templates import prints_date
from llmft.data.readers.sources import Preprocessed, Source, find_files, import_function
from llmft.data.store import ExampleSet
from llmft.data.store_builder import StoreBuilder
from llmft.data.tally import Counts
from llmft.data.tokenizer import HfTokenizer, tokenizer_digest
from llmft.errors import DataError, RecipeError
from llmft.objectives.base import Objective, RowKind

_NOT_ABOUT_TOKENS = {"shuffle", "shuffle_seed", "packing_ratio", "eval_fraction", "eos_token_id", "bos_token_id"}


@dataclass(frozen=True)
class Data:
    train: ExampleSet
    evals: dict[str, ExampleSet]
    """By label, which is `eval` where the recipe gives none."""
    stop_token_ids: list[int]
    """The tokens that end answers in the training data."""
    prompt_format: dict[str, Any]
    """For `encode_prompt`."""
    notices: list[str]


def prepare_data(recipe: Recipe, tokenizer: HfTokenizer, day: date | None = None) -> Data:
    """Safe to call on every rank at once: one tokenises, and the others wait and map its result.

    `day` is for a template that prints the date. A run keeps its first day, so that it resumes on the same tokens.
    """
    day = (day or date.today()) if prints_date(tokenizer) else None
    identity = tokenizer_digest(tokenizer)
    train, description = _prepare(recipe, recipe.train_loader, "train_loader", tokenizer, identity, day)
    notices = [f"train data: {notice}" for notice in description["notices"]]
    is_plain = description["prompt_format"]["kind"] == "plain"
    if is_plain and tokenizer.chat_template and "chat" not in recipe.train_loader.dataset.model_fields_set:
        notices.append(
            "train data: each response directly follows its prompt, without the tokenizer's chat template. For a chat "
            "model, set train_loader.dataset.chat: true; to keep it so, set it to false"
        )
    evals = {}
    for label, key, loader in _eval_loaders(recipe):
        evals[label], about = _prepare(recipe, loader, key, tokenizer, identity, day)
        notices += [f"{label} data: {notice}" for notice in about["notices"]]
        if (kind := about["prompt_format"]["kind"]) != (trained := description["prompt_format"]["kind"]):
            notices.append(f"{label} data: its rows are formatted as {kind}, but the training rows as {trained}")
        elif description["prompt_format"]["system"] and not loader.dataset.system:
            notices.append(f"{label} data: train_loader.dataset.system does not apply here; set {key}.dataset.system")
    if fraction := recipe.train_loader.dataset.eval_fraction:
        train, evals["eval"] = _hold_out(train, fraction, recipe.seed)
    for label, examples in evals.items():
        if seen := int(np.isin(examples.digests, train.digests).sum()):
            notices.append(f"{label} data: {seen:,} of its {len(examples):,} examples are also in the training data")
    prompt_format = description["prompt_format"] | ({"date": str(day)} if day else {})
    return Data(train, evals, description["stop_token_ids"], prompt_format, notices)


def prepare_eval_sets(recipe: Recipe, tokenizer: HfTokenizer) -> dict[str, ExampleSet]:
    """As in `prepare_data`, but the training data is read only if the eval set is held out of it."""
    if not recipe.eval_loader:
        return prepare_data(recipe, tokenizer).evals
    day, identity = date.today() if prints_date(tokenizer) else None, tokenizer_digest(tokenizer)
    return {
        label: _prepare(recipe, loader, key, tokenizer, identity, day)[0]
        for label, key, loader in _eval_loaders(recipe)
    }


def _eval_loaders(recipe: Recipe) -> list[tuple[str, str, Loader]]:
    """Each one's label, its key in the recipe, and itself."""
    is_list = len(recipe.eval_loader) > 1
    return [
        (loader.label or "eval", f"eval_loader.{index}" if is_list else "eval_loader", loader)
        for index, loader in enumerate(recipe.eval_loader)
    ]


def _prepare(
    recipe: Recipe, loader: Loader, loader_key: str, tokenizer: HfTokenizer, identity: str, day: date | None
) -> tuple[ExampleSet, dict[str, Any]]:
    dataset, key = loader.dataset, f"{loader_key}.dataset"
    objective, max_seq_len = recipe.objective, recipe.seq_len_of(loader)
    _check_settings(dataset, key, tokenizer, recipe.objective)
    # What a preprocessing_fn prints must not end up among the lines of `--json`.
    with cache_folder() as cache, tempfile.TemporaryDirectory(dir=cache) as downloads, redirect_stdout(sys.stderr):
        source = _open_source(recipe, dataset, key, Path(downloads))
        content = source.digest()

        def write(folder: Path) -> None:
            StoreBuilder(source, tokenizer, dataset, key, max_seq_len, objective, day).write(folder)
            if source.digest() != content:
                raise DataError(
                    f"{key}: the rows of {source.name} changed while they were read. Start again once the files are "
                    "complete; a preprocessing_fn must give the same result each time."
                )

        settings = dataset.model_dump(exclude=_NOT_ABOUT_TOKENS)
        entry = cache / cache_key([content, identity, settings, key, max_seq_len, objective.name, day])
        description = fill_once(entry, write)
        return ExampleSet.open(entry, Counts(**description["counts"])), description


def _open_source(recipe: Recipe, dataset: Dataset, key: str, downloads: Path) -> Source:
    source: Source
    if dataset.path:
        source = find_files(dataset.path, f"{key}.path", downloads)
    else:
        from llmft.data.readers.hf_sources import hf_source  # importing `datasets` takes a second

        split = "train" if key.startswith("train") else "test"
        source = hf_source(dataset, split, key, recipe.model.use_auth_token, downloads)
    if isinstance(dataset.preprocessing_fn, str):
        return Preprocessed(source, import_function(dataset.preprocessing_fn, f"{key}.preprocessing_fn"), recipe.seed)
    return source


def _check_settings(dataset: Dataset, key: str, tokenizer: HfTokenizer, objective: Objective) -> None:
    for name in ("eos_token_id", "bos_token_id"):
        if getattr(dataset, name) not in (None, getattr(tokenizer, name)):
            raise RecipeError(
                f"{key}.{name} is {getattr(dataset, name)}, but the tokenizer's is {getattr(tokenizer, name)}. Remove "
                f"the key, or set tokenizer.kwargs.{name.removesuffix('_id')}."
            )
    if objective.rows == RowKind.PAIR and dataset.target_prompts != "none":
        raise RecipeError(
            f"{key}.target_prompts has no meaning for {objective.name}, which compares answers only. Remove it."
        )


def _hold_out(examples: ExampleSet, fraction: float, seed: int) -> tuple[ExampleSet, ExampleSet]:
    count = max(round(fraction * len(examples)), 1)
    if count >= len(examples):
        raise DataError(
            f"train_loader.dataset.eval_fraction: holding out {count} of {len(examples)} examples leaves none to train "
            "on. Lower it, or add rows."
        )
    # The raw stream is stable across NumPy's versions. The jump keeps it apart from the one that orders epoch 0.
    order = np.argsort(np.random.PCG64(seed).jumped().random_raw(len(examples)), kind="stable")
    return examples.select(np.sort(order[count:])), examples.select(np.sort(order[:count]))

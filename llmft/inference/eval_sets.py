"""Finds the examples for `llmft eval`. They are read as the run read its data, and exclude the rows it trained on."""

import copy
import json
import re
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pydantic import ValidationError

from llmft.builder.resume import remark_on_release
from llmft.checkpoint.reader import Checkpoint
from llmft.config.data import FORMAT_KEYS, WHERE_KEYS, written_sections
from llmft.config.loader import recipe_from_keys
from llmft.config.objective import BY_NAME, first_name_for
from llmft.config.recipe import Recipe
from llmft.config.settings import with_settings
from llmft.config.yaml_parsing import literal
from llmft.data.preparation import Data, prepare_data, prepare_eval_sets
from llmft.data.readers.file_search import require_no_input
from llmft.data.store.example_set import ExampleSet
from llmft.distributed.agreement import on_first_of_node
from llmft.distributed.topology import Topology
from llmft.errors import DataError, RecipeError
from llmft.export.usage import prompt_keys
from llmft.inference.model_source import ModelSource
from llmft.inference.options import EvalOptions
from llmft.io import console
from llmft.io.user_code import TRUST_FLAG
from llmft.objectives.base import RowKind
from llmft.objectives.plugged import Plugged

NAME_ONE = "Name one, as in: llmft eval SOURCE eval_loader.dataset.path=test.jsonl"
_FIX = "or name an eval set, as in: eval_loader.dataset.path=test.jsonl"


def recipe_for(source: ModelSource, options: EvalOptions) -> Recipe:
    """Returns the run's recipe, as far as it is known, with the command's overrides."""
    recipe = _with_overrides(source, options.source, options.overrides)
    if not source.is_recipe_trusted:
        _refuse_pickles(recipe, options.overrides)
    if options.output:
        for loader in recipe.eval_loader or [recipe.train_loader]:
            for dataset in loader.dataset.sources:
                require_no_input(options.output, [*(dataset.path or ()), *filter(None, [dataset.hf_name])])
    return recipe


def _with_overrides(source: ModelSource, path: str, overrides: Sequence[str]) -> Recipe:
    """Applies the overrides. A new eval file that they name is read as the training file was."""
    keys = copy.deepcopy(source.recipe_keys)
    checkpoint = source.checkpoint
    settings = checkpoint.identity.settings if checkpoint else {}
    keys.setdefault("model", {}).setdefault("pretrained_model_name_or_path", literal(path))
    dataset = keys.setdefault("train_loader", {}).setdefault("dataset", {})
    if not any(map(dataset.get, ("path", "rows", "hf_name", "mix"))):
        # An export does not say where its training data was. This placeholder is never read.
        dataset["path"] = literal(path)
    if any(override.startswith("eval_loader") for override in overrides) and not keys.get("eval_loader"):
        for section in written_sections(keys):
            section.pop("eval_fraction", None)
        keys["eval_loader"] = {"dataset": literal(prompt_keys(source.prompt_format, keys))}
        settings = {
            name: value
            for name, value in settings.items()
            if name.rpartition(".")[2] in FORMAT_KEYS or name.startswith("objective.")
        }
        _remark_on_preprocessing(dataset.get("preprocessing_fn"), overrides)
    objective_class = BY_NAME.get((keys.get("objective") or {}).get("name", ""))
    if checkpoint is None and objective_class and not any(override.startswith("objective.") for override in overrides):
        try:
            objective_class.model_validate(keys["objective"])
        except ValidationError:
            del keys["objective"]  # an export records only the name, without a teacher or rewards
    recipe = recipe_from_keys(keys, overrides)
    if recipe.eval_loader:
        settings = {name: value for name, value in settings.items() if not name.endswith(".eval_fraction")}
    if checkpoint:
        recipe = with_settings(recipe, settings, checkpoint.recipe)
    return recipe


def _remark_on_preprocessing(function: Any, overrides: Sequence[str]) -> None:
    """Training's `preprocessing_fn` is not applied, since the new file may already have the columns that it makes."""
    key = "eval_loader.dataset.preprocessing_fn"
    if function and not any(override.startswith(key) for override in overrides):
        value = function if isinstance(function, str) else json.dumps(function)
        console.notice(
            f"training's preprocessing_fn is not applied to this file. If its rows need it, add "
            f"{shlex.quote(f'{key}={value}')}"
        )


def _refuse_pickles(recipe: Recipe, overrides: Sequence[str]) -> None:
    """The `pandas` builder of `datasets` unpickles its files, and so runs whatever code they hold."""
    sources = [source for loader in recipe.eval_loader or [recipe.train_loader] for source in loader.dataset.sources]
    reads_pickles = any(source.hf_name == "pandas" for source in sources)
    if reads_pickles and not any("pandas" in override for override in overrides):
        raise RecipeError(f"this run's data is in pickles, which can hold code. If you trust them, add {TRUST_FLAG}.")


def with_objective_for(rows: RowKind, recipe: Recipe) -> Recipe:
    """Returns the recipe with a built-in objective that reads this kind of row, so that no plug-in is imported."""
    if not isinstance(recipe.objective, Plugged) and recipe.objective.rows == rows:
        return recipe
    return recipe.model_copy(update={"objective": BY_NAME[first_name_for(rows)].model_validate({})})


def prepare(recipe: Recipe, source: ModelSource, topology: Topology, is_shown: bool = True) -> dict[str, ExampleSet]:
    """Returns the eval sets by label. Collective."""
    if not (recipe.eval_loader or recipe.train_loader.dataset.holds_out):
        raise RecipeError(f"there is no eval set. {NAME_ONE}")
    day = source.prompt_format.day
    once_per_node = partial(on_first_of_node, topology)
    if recipe.eval_loader:
        sets, notices = prepare_eval_sets(recipe, source.tokenizer, source.processor, day, once_per_node)
    else:
        options: dict[str, Any] = {"day": day, "once_per_node": once_per_node, "processor": source.processor}
        data = _held_out(recipe, source, partial(prepare_data, tokenizer=source.tokenizer, **options))
        sets = data.evals
        notices = data.notices
    if is_shown:
        for notice in notices:
            console.notice(notice)
        for label, examples in sets.items():
            console.say(f"Eval {'data' if len(sets) == 1 else label}: {examples.brief_summary()}")
    return sets


def _held_out(recipe: Recipe, source: ModelSource, data_of: Callable[[Recipe], Data]) -> Data:
    """Draws `eval_fraction` again, and proves that the run did not train on those rows."""
    data = data_of(recipe)
    checkpoint = source.checkpoint
    if checkpoint is None:
        raise DataError(f"an export does not record which rows were trained on. Name the run instead, {_FIX}")
    if data.train.fingerprint != checkpoint.identity.data_fingerprint:
        # Overrides such as max_seq_len change the tokens, and yet hold out the same rows.
        as_trained = data_of(_as_in_training(checkpoint, recipe))
        is_restored = as_trained.train.fingerprint == checkpoint.identity.data_fingerprint
        trained_on = _rows(as_trained.train)
        if not is_restored or any(trained_on & _rows(examples) for examples in data.evals.values()):
            raise DataError(
                "train_loader.dataset.eval_fraction: the data, the share or the seed is not as in training, so the "
                f"rows that are held out now may have been trained on. Restore it, {_FIX}."
                + ("" if is_restored else remark_on_release(checkpoint.identity))
            )
    return data


def _as_in_training(checkpoint: Checkpoint, today: Recipe) -> Recipe:
    """Returns the checkpoint's recipe, but with the data files where today's recipe has them."""
    recipe = with_settings(recipe_from_keys(checkpoint.recipe), checkpoint.identity.settings, checkpoint.recipe)
    if isinstance(recipe.objective, Plugged):  # a checkpoint's plug-in must not be imported
        recipe = recipe.model_copy(update={"objective": today.objective})
    dataset = recipe.train_loader.dataset
    current_dataset = today.train_loader.dataset
    update = current_dataset.model_dump(include=WHERE_KEYS)
    if dataset.mix:
        sources = zip(dataset.mix, current_dataset.sources, strict=False)
        update["mix"] = tuple(
            saved.model_copy(update=current.model_dump(include=WHERE_KEYS)) for saved, current in sources
        )
    elif current_dataset.mix:
        return recipe
    loader = recipe.train_loader.model_copy(update={"dataset": dataset.model_copy(update=update)})
    return recipe.model_copy(update={"train_loader": loader})


def _rows(examples: ExampleSet) -> set[str]:
    """Returns the rows' places. A document's pieces count as one row, since another max_seq_len cuts it elsewhere."""
    return {re.sub(r" \(piece \d+\)$", "", examples.place(index)) for index in range(len(examples))}

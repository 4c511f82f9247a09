"""Draws `eval_fraction` again for `llmft eval`, and proves that the run did not train on those rows."""

import re

from llmft import console
from llmft.builder.changes import remark_on_release
from llmft.checkpoint.opening import Checkpoint
from llmft.config.data import WHERE_KEYS
from llmft.config.loading import recipe_from_keys
from llmft.config.recipe import Recipe
from llmft.config.settings import with_settings
from llmft.data.preparing import Data, prepare_data
from llmft.data.store import ExampleSet
from llmft.errors import DataError
from llmft.inference.model_source import ModelSource
from llmft.objectives.plugged import Plugged

_FIX = "or name an eval set, as in: eval_loader.dataset.path=test.jsonl"


def held_out_sets(recipe: Recipe, source: ModelSource) -> dict[str, ExampleSet]:
    data, checkpoint = _prepare(recipe, source), source.checkpoint
    if checkpoint is None:
        raise DataError(f"an export does not record which rows were trained on. Name the run instead, {_FIX}")
    if data.train.fingerprint != checkpoint.identity.data_fingerprint:
        # Overrides such as max_seq_len change the tokens, and yet hold out the same rows.
        as_trained = _prepare(_as_in_training(checkpoint, recipe), source)
        is_restored = as_trained.train.fingerprint == checkpoint.identity.data_fingerprint
        trained_on = _rows(as_trained.train)
        if not is_restored or any(trained_on & _rows(held) for held in data.evals.values()):
            raise DataError(
                "train_loader.dataset.eval_fraction: the data, the share or the seed is not as in training, so the "
                f"rows that are held out now may have been trained on. Restore it, {_FIX}."
                + ("" if is_restored else remark_on_release(checkpoint.identity))
            )
    for notice in data.notices:
        console.notice(notice)
    return data.evals


def _prepare(recipe: Recipe, source: ModelSource) -> Data:
    return prepare_data(recipe, source.tokenizer, source.day)


def _as_in_training(checkpoint: Checkpoint, today: Recipe) -> Recipe:
    """The checkpoint's recipe, with the files where they are today."""
    recipe = with_settings(recipe_from_keys(checkpoint.recipe), checkpoint.identity.settings, checkpoint.recipe)
    if isinstance(recipe.objective, Plugged):  # its code is not to be imported
        recipe = recipe.model_copy(update={"objective": today.objective})
    dataset, now = recipe.train_loader.dataset, today.train_loader.dataset
    update = now.model_dump(include=WHERE_KEYS)
    if dataset.mix:
        sources = zip(dataset.mix, now.sources, strict=False)
        update["mix"] = tuple(then.model_copy(update=own.model_dump(include=WHERE_KEYS)) for then, own in sources)
    elif now.mix:
        return recipe
    loader = recipe.train_loader.model_copy(update={"dataset": dataset.model_copy(update=update)})
    return recipe.model_copy(update={"train_loader": loader})


def _rows(examples: ExampleSet) -> set[str]:
    """By place. The pieces of a document count as one row, since another max_seq_len cuts it elsewhere."""
    return {re.sub(r" \(piece \d+\)$", "", examples.place(index)) for index in range(len(examples))}

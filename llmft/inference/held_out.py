"""Draws `eval_fraction` again for `llmft eval`, and proves that the run did not train on those rows."""

from datetime import date

from llmft import console
from llmft.checkpoint.opening import Checkpoint
from llmft.config.loading import recipe_from_keys
from llmft.config.recipe import Recipe
from llmft.data.preparing import Data, prepare_data
from llmft.data.store import ExampleSet
from llmft.errors import DataError
from llmft.inference.model_source import ModelSource

_FIX = "or name an eval set, as in: eval_loader.dataset.path=test.jsonl"


def held_out_sets(recipe: Recipe, source: ModelSource) -> dict[str, ExampleSet]:
    data, checkpoint = _prepare(recipe, source), source.checkpoint
    if checkpoint is None:
        console.warn(f"an export does not record which rows were trained on. Name the run instead, {_FIX}")
    elif data.train.fingerprint != checkpoint.identity.data_fingerprint:
        # Overrides such as max_seq_len change the tokens, and yet hold out the same rows.
        trained_on = _prepare(_as_in_training(checkpoint, recipe), source).train
        is_restored = trained_on.fingerprint == checkpoint.identity.data_fingerprint
        if not is_restored or any(_places(trained_on) & _places(held) for held in data.evals.values()):
            raise DataError(
                "train_loader.dataset.eval_fraction: the data, the share or the seed is not as in training, so the "
                f"rows that are held out now may have been trained on. Restore it, {_FIX}"
            )
    return data.evals


def _prepare(recipe: Recipe, source: ModelSource) -> Data:
    first_day = source.prompt_format.get("date")
    return prepare_data(recipe, source.tokenizer, date.fromisoformat(first_day) if first_day else None)


def _as_in_training(checkpoint: Checkpoint, today: Recipe) -> Recipe:
    """The checkpoint's recipe, with the files where they are today."""
    recipe = recipe_from_keys(checkpoint.recipe)
    place = today.train_loader.dataset.model_dump(include={"path", "hf_name", "split", "hf_kwargs"})
    loader = recipe.train_loader.model_copy(update={"dataset": recipe.train_loader.dataset.model_copy(update=place)})
    return recipe.model_copy(update={"train_loader": loader})


def _places(examples: ExampleSet) -> set[str]:
    return set(map(examples.place, range(len(examples))))

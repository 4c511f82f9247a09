"""`llmft eval`: the trained model beside its base, on the same examples."""

import copy
import json
import shlex
from collections.abc import Sequence
from typing import Any

from llmft import console
from llmft.config.data import FORMAT_KEYS, written_sections
from llmft.config.loading import recipe_from_keys
from llmft.config.objective import BY_NAME, first_name_for
from llmft.config.recipe import Recipe
from llmft.config.settings import with_settings
from llmft.config.yaml_parsing import literal
from llmft.data.preparing import prepare_eval_sets
from llmft.data.store import ExampleSet
from llmft.device import release_memory
from llmft.errors import RecipeError
from llmft.examples import Example
from llmft.export.usage import prompt_keys
from llmft.inference.held_out import held_out_sets
from llmft.inference.loaded_model import LoadedModel
from llmft.inference.mean_reward import mean_reward
from llmft.inference.metrics import last_answers, measure
from llmft.inference.model_source import ModelSource, inference_dtype
from llmft.inference.report import Report, SetResults
from llmft.objectives.base import RowKind
from llmft.objectives.plugged import Plugged

_NAME_ONE = "Name one, as in: llmft eval SOURCE eval_loader.dataset.path=test.jsonl"


def compare_with_base(
    path: str, overrides: Sequence[str], best: bool, precision: str | None, answer_tokens: int | None
) -> Report:
    """With `answer_tokens`, the trained model also answers each example, in at most so many tokens."""
    source = ModelSource.at(path, overrides, best)
    recipe = _recipe_for(source, path, overrides)
    if precision is None and any(override.startswith("precision=") for override in overrides):
        precision = recipe.precision
    dtype = inference_dtype(precision)
    _check_preprocessing(recipe, source, overrides)
    sets = _eval_sets(recipe, source)
    loaders = {"base": source.load_base} if source.base and source.base.pretrained else {}
    if not source.base:
        console.notice(
            "the base model is not known here; add model.pretrained_model_name_or_path=... to compare with it"
        )
    longest = max(held.longest_sequence for held in sets.values())
    indices = {label: _indices(held, recipe) for label, held in sets.items()}
    results = {label: SetResults([held.place(index) for index in indices[label]]) for label, held in sets.items()}

    def evaluate(name: str, model: LoadedModel) -> None:
        engine = None if recipe.objective.sampling else model.scoring_engine(recipe.kernels == "portable", longest)
        for label, held in sets.items():
            if engine is None:
                results[label].by_model[name] = mean_reward(model, source, recipe, held, name)
                continue
            examples = [Example(held[index]) for index in indices[label]]
            measured = measure(model, engine, source, examples, recipe.eval_exact_match, name)
            if answer_tokens and name == "trained":
                answers = last_answers(model, source, examples, answer_tokens, name)
                for own, answer in zip(measured.examples, answers, strict=True):
                    own.update(answer)
            results[label].by_model[name] = measured

    for name, load in (loaders | {"trained": source.load_trained}).items():
        evaluate(name, LoadedModel(load(dtype), source.stops, source.trust_remote_code))
        release_memory()
    return Report(source.checkpoint.path if source.checkpoint else path, results)


def _recipe_for(source: ModelSource, path: str, overrides: Sequence[str]) -> Recipe:
    """A new eval file is read as the training file was."""
    keys, checkpoint = copy.deepcopy(source.recipe_keys), source.checkpoint
    settings = checkpoint.identity.settings if checkpoint else {}
    keys.setdefault("model", {}).setdefault("pretrained_model_name_or_path", literal(path))
    dataset = keys.setdefault("train_loader", {}).setdefault("dataset", {})
    if not (dataset.get("path") or dataset.get("hf_name") or dataset.get("mix")):
        dataset["path"] = literal(path)  # an export does not say where its training data was, and it is not read
    if any(override.startswith("eval_loader") for override in overrides) and not keys.get("eval_loader"):
        for section in written_sections(keys):
            section.pop("eval_fraction", None)
        keys["eval_loader"] = {"dataset": literal(prompt_keys(source.prompt_format, keys))}
        settings = {name: value for name, value in settings.items() if name.rpartition(".")[2] in FORMAT_KEYS}
        _remark_on_preprocessing(dataset.get("preprocessing_fn"), overrides)
    named = BY_NAME.get((keys.get("objective") or {}).get("name", ""))
    is_incomplete = (
        named and source.checkpoint is None and any(own.is_required() for own in named.model_fields.values())
    )
    if is_incomplete and not any(override.startswith("objective.") for override in overrides):
        del keys["objective"]  # an export records only the name, without a teacher or rewards
    recipe = recipe_from_keys(keys, overrides)
    if recipe.eval_loader:
        settings = {name: value for name, value in settings.items() if not name.endswith(".eval_fraction")}
    if checkpoint:
        recipe = with_settings(recipe, settings, checkpoint.recipe)
    return _without_user_code(recipe, source, overrides)


def _remark_on_preprocessing(function: Any, overrides: Sequence[str]) -> None:
    """The new file may already have the columns that training's function makes."""
    key = "eval_loader.dataset.preprocessing_fn"
    if function and not any(override.startswith(key) for override in overrides):
        value = function if isinstance(function, str) else json.dumps(function)
        console.notice(
            f"training's preprocessing_fn is not applied to this file. If its rows need it, add "
            f"{shlex.quote(f'{key}={value}')}"
        )


def _check_preprocessing(recipe: Recipe, source: ModelSource, overrides: Sequence[str]) -> None:
    """An export may come from anyone, and llmft writes no function into one. A run's own eval set needs its own."""
    datasets = (own for loader in recipe.eval_loader or [recipe.train_loader] for own in loader.dataset.sources)
    for name in dict.fromkeys(own.preprocessing_fn for own in datasets if isinstance(own.preprocessing_fn, str)):
        if source.is_recipe or any(name in override for override in overrides):
            continue
        if source.checkpoint is None:
            raise RecipeError(
                f"this export names the preprocessing_fn {name}, which llmft never imports on an export's word. "
                f"If you trust it, add eval_loader.dataset.preprocessing_fn={name}"
            )
        console.notice(f"importing {name}, the preprocessing_fn of the run's own eval set")


def _without_user_code(recipe: Recipe, source: ModelSource, overrides: Sequence[str]) -> Recipe:
    """A checkpoint may come from anyone, so a plug-in or a reward that only it names is never imported."""
    objective, sampling = recipe.objective, recipe.objective.sampling
    if isinstance(objective, Plugged):  # only its kind of row matters here
        return _with_objective_for(RowKind[source.prompt_format.get("rows", "SINGLE")], recipe)
    if sampling and not sampling.rewards:
        if not recipe.eval_loader:
            raise RecipeError(f"this run's rows are prompts, so it has no eval set with answers. {_NAME_ONE}")
        return _with_objective_for(RowKind.SINGLE, recipe)
    for name in sampling.rewards if sampling and not source.is_recipe else ():
        if not name.startswith("llmft.rewards:") and not any(name in override for override in overrides):
            raise RecipeError(
                f"this run's reward, {name}, is code, which llmft never imports on a checkpoint's word. Name the "
                f"recipe instead, or add the override objective.rewards={name}"
            )
    return recipe


def _with_objective_for(rows: RowKind, recipe: Recipe) -> Recipe:
    return recipe.model_copy(update={"objective": BY_NAME[first_name_for(rows)].model_validate({})})


def _eval_sets(recipe: Recipe, source: ModelSource) -> dict[str, ExampleSet]:
    if not (recipe.eval_loader or recipe.train_loader.dataset.holds_out):
        raise RecipeError(f"there is no eval set. {_NAME_ONE}")
    if recipe.eval_loader:
        sets, notices = prepare_eval_sets(recipe, source.tokenizer, source.day)
        for notice in notices:
            console.notice(notice)
    else:
        sets = held_out_sets(recipe, source)
    for label, examples in sets.items():
        console.say(f"Eval {'data' if len(sets) == 1 else label}: {examples.brief_summary()}")
    return sets


def _indices(held: ExampleSet, recipe: Recipe) -> list[int]:
    """An answer that is labelled false should not be likely, so it is left out."""
    first = range(len(held))[: recipe.most_eval_examples]
    if not (indices := [index for index in first if held.values(index).get("label", True)]):
        raise RecipeError(f"the eval set has no answer that is labelled true. {_NAME_ONE}")
    return indices

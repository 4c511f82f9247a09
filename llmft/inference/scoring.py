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
from llmft.data.readers.finding import require_no_input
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
from llmft.user_code import TRUST_FLAG, import_named

_NAME_ONE = "Name one, as in: llmft eval SOURCE eval_loader.dataset.path=test.jsonl"


def compare_with_base(
    source: ModelSource,
    path: str,
    overrides: Sequence[str],
    precision: str | None,
    answer_tokens: int | None,
    output: str | None = None,
) -> Report:
    """With `answer_tokens`, the trained model also answers each example, in at most so many tokens.

    `path` is the source as the user named it. `output` is the file that the caller will write, which must be no input.
    """
    recipe = _recipe_for(source, path, overrides)
    if precision is None and any(override.startswith("precision=") for override in overrides):
        precision = recipe.precision
    dtype = inference_dtype(precision)
    if not source.is_the_users_word:
        _refuse_pickles(recipe, overrides)
    for name in recipe.objective.sampling.rewards if recipe.objective.sampling else ():
        import_named(name, "objective.rewards")  # before the models load
    for loader in recipe.eval_loader or [recipe.train_loader] if output else ():
        for own in loader.dataset.sources:
            require_no_input(str(output), [*(own.path or ()), *filter(None, [own.hf_name])])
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
    return _with_a_built_in_objective(recipe, source)


def _remark_on_preprocessing(function: Any, overrides: Sequence[str]) -> None:
    """The new file may already have the columns that training's function makes."""
    key = "eval_loader.dataset.preprocessing_fn"
    if function and not any(override.startswith(key) for override in overrides):
        value = function if isinstance(function, str) else json.dumps(function)
        console.notice(
            f"training's preprocessing_fn is not applied to this file. If its rows need it, add "
            f"{shlex.quote(f'{key}={value}')}"
        )


def _refuse_pickles(recipe: Recipe, overrides: Sequence[str]) -> None:
    """This builder of `datasets` unpickles its files, and so runs whatever code they hold."""
    sources = [source for loader in recipe.eval_loader or [recipe.train_loader] for source in loader.dataset.sources]
    if any(own.hf_name == "pandas" for own in sources) and not any("pandas" in own for own in overrides):
        raise RecipeError(f"this run's data is in pickles, which can hold code. If you trust them, add {TRUST_FLAG}.")


def _with_a_built_in_objective(recipe: Recipe, source: ModelSource) -> Recipe:
    """A run stays usable without the code of its plug-in, and without its teacher."""
    objective, sampling = recipe.objective, recipe.objective.sampling
    if isinstance(objective, Plugged):  # only its kind of row matters here
        return _with_objective_for(RowKind[source.prompt_format.get("rows", "SINGLE")], recipe)
    if sampling and not sampling.rewards:
        if not recipe.eval_loader:
            raise RecipeError(f"this run's rows are prompts, so it has no eval set with answers. {_NAME_ONE}")
        return _with_objective_for(RowKind.SINGLE, recipe)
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

"""`llmft eval`: the trained model beside its base, on the same examples."""

import copy
from collections.abc import Sequence

from llmft import console
from llmft.config.data import written_sections
from llmft.config.loading import recipe_from_keys
from llmft.config.recipe import Recipe
from llmft.config.yaml_parsing import literal
from llmft.data.preparing import prepare_eval_sets
from llmft.device import release_memory
from llmft.errors import RecipeError
from llmft.examples import Example
from llmft.export.usage import format_keys, prompt_keys
from llmft.inference.engines import scoring_engine
from llmft.inference.held_out import held_out_sets
from llmft.inference.metrics import measure
from llmft.inference.model_source import ModelSource, inference_dtype

_NO_EVAL_SET = "there is no eval set. Name one, as in: llmft eval SOURCE eval_loader.dataset.path=test.jsonl"


def compare_with_base(path: str, overrides: Sequence[str], precision: str | None) -> None:
    source = ModelSource.at(path, overrides)
    recipe = _recipe_for(source, path, overrides)
    if precision is None and any(override.startswith("precision=") for override in overrides):
        precision = recipe.precision
    dtype = inference_dtype(precision)
    sets = _eval_sets(recipe, source)
    loaders = {"base": source.load_base} if source.base and source.base.pretrained else {}
    if not source.base:
        console.notice(
            "the base model is not known here; add model.pretrained_model_name_or_path=... to compare with it"
        )
    longest = max(len(own.ids) for examples in sets.values() for example in examples for own in example.sequences)
    results: dict[str, dict[str, dict[str, float]]] = {label: {} for label in sets}
    for name, load in (loaders | {"trained": source.load_trained}).items():
        engine = scoring_engine(load(dtype), source.trust_remote_code, recipe.kernels == "portable", longest)
        for label, examples in sets.items():
            results[label][name] = measure(engine, source, examples, recipe.eval_exact_match, name)
        del engine
        release_memory()
    for label, columns in results.items():
        console.say(f"{f'{label}: {len(sets[label]):,} examples':<26}" + "".join(f"{name:>12}" for name in columns))
        for metric in columns["trained"]:
            style = ".4f" if metric == "loss" else ".3f" if metric == "perplexity" else ".1%"
            console.say(f"{metric:<26}" + "".join(f"{values[metric]:>12{style}}" for values in columns.values()))


def _recipe_for(source: ModelSource, path: str, overrides: Sequence[str]) -> Recipe:
    """A new eval file is read as the training file was."""
    keys = copy.deepcopy(source.recipe_keys)
    keys.setdefault("model", {}).setdefault("pretrained_model_name_or_path", literal(path))
    dataset = keys.setdefault("train_loader", {}).setdefault("dataset", {})
    if not (dataset.get("path") or dataset.get("hf_name") or dataset.get("mix")):
        dataset["path"] = literal(path)  # an export does not say where its training data was, and it is not read
    if any(override.startswith("eval_loader") for override in overrides) and not keys.get("eval_loader"):
        for section in written_sections(keys):
            section.pop("eval_fraction", None)
        is_chat = {"chat": True} if source.prompt_format["kind"] == "chat" else {}
        keys["eval_loader"] = {"dataset": format_keys(keys) | is_chat | literal(prompt_keys(source.prompt_format))}
    return recipe_from_keys(keys, overrides)


def _eval_sets(recipe: Recipe, source: ModelSource) -> dict[str, list[Example]]:
    if not (recipe.eval_loader or recipe.train_loader.dataset.holds_out):
        raise RecipeError(_NO_EVAL_SET)
    sets = prepare_eval_sets(recipe, source.tokenizer) if recipe.eval_loader else held_out_sets(recipe, source)
    for label, examples in sets.items():
        console.say(f"Eval {'data' if len(sets) == 1 else label}: {examples.summary()}")
    chosen = slice(recipe.most_eval_examples)
    return {label: [Example(held[i]) for i in range(len(held))[chosen]] for label, held in sets.items()}

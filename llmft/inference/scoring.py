"""`llmft eval`: the trained model beside its base, on the same examples."""

import copy
from collections.abc import Sequence
from typing import Any

from llmft import console
from llmft.config.loading import recipe_from_keys
from llmft.config.recipe import Recipe
from llmft.data.preparing import prepare_data
from llmft.device import release_memory, visible_gpus
from llmft.errors import RecipeError
from llmft.examples import Example
from llmft.export.usage import FORMAT_KEYS
from llmft.inference.metrics import measure
from llmft.inference.model_source import ModelSource, inference_dtype
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.kernels import Kernels
from llmft.model.loading.base import Base
from llmft.model.loading.hub import Repository
from llmft.model.probing.tiny_model import TinyModel, prove_shortcuts

_NO_EVAL_SET = "there is no eval set. Name one, as in: llmft eval SOURCE eval_loader.dataset.path=test.jsonl"


def compare_with_base(source: str, overrides: Sequence[str], precision: str | None) -> None:
    subject = ModelSource.at(source, overrides)
    recipe = _recipe_for(subject, source, overrides)
    if precision is None and any(override.startswith("precision=") for override in overrides):
        precision = recipe.precision
    dtype = inference_dtype(precision)
    sets = _eval_sets(recipe, subject)
    loaders = {"base": subject.load_base} if subject.base and subject.base.pretrained else {}
    if not subject.base:
        console.notice(
            "the base model is not known here; add model.pretrained_model_name_or_path=... to compare with it"
        )
    results: dict[str, dict[str, dict[str, float]]] = {label: {} for label in sets}
    for name, load in (loaders | {"trained": subject.load_trained}).items():
        model = load(dtype)
        scorer = _scorer(model, subject, recipe)
        for label, examples in sets.items():
            results[label][name] = measure(scorer, subject, examples, recipe.eval_exact_match, name)
        del model, scorer
        release_memory()
    for label, columns in results.items():
        console.say(f"{f'{label}: {len(sets[label]):,} examples':<26}" + "".join(f"{name:>12}" for name in columns))
        for metric in columns["trained"]:
            style = ".4f" if metric == "loss" else ".3f" if metric == "perplexity" else ".1%"
            console.say(f"{metric:<26}" + "".join(f"{values[metric]:>12{style}}" for values in columns.values()))


def _recipe_for(subject: ModelSource, source: str, overrides: Sequence[str]) -> Recipe:
    """A new eval file is read as the training file was."""
    keys = copy.deepcopy(subject.recipe_keys)
    keys.setdefault("model", {}).setdefault("pretrained_model_name_or_path", source)
    dataset = keys.setdefault("train_loader", {}).setdefault("dataset", {})
    if not (dataset.get("path") or dataset.get("hf_name")):
        dataset["path"] = source  # an export does not say where its training data was, and it is not read
    if any(override.startswith("eval_loader") for override in overrides) and not keys.get("eval_loader"):
        dataset.pop("eval_fraction", None)
        keys["eval_loader"] = {"dataset": {key: value for key, value in dataset.items() if key in FORMAT_KEYS}}
        if subject.prompt_format["kind"] == "chat":
            keys["eval_loader"]["dataset"] |= {"chat": True, "system": subject.prompt_format.get("system")}
    return recipe_from_keys(keys, overrides)


def _eval_sets(recipe: Recipe, subject: ModelSource) -> dict[str, list[Example]]:
    if recipe.eval_loader:
        alone = {loader.label or "eval": {"train_loader": loader, "eval_loader": ()} for loader in recipe.eval_loader}
        prepared = {
            label: prepare_data(recipe.model_copy(update=keys), subject.tokenizer) for label, keys in alone.items()
        }
        sets = {label: data.train for label, data in prepared.items()}
    elif recipe.train_loader.dataset.eval_fraction:
        sets = prepare_data(recipe, subject.tokenizer).evals
    else:
        raise RecipeError(_NO_EVAL_SET)
    for examples in sets.values():
        console.say(f"Eval data: {examples.summary()}")
    most = recipe.eval_subset_num_batches * recipe.global_train_batch_size
    return {label: [held[i] for i in range(len(held))[: most if most > 0 else None]] for label, held in sets.items()}


def _scorer(model: Any, subject: ModelSource, recipe: Recipe) -> Scorer:
    """A model that is spread over several GPUs runs on its own padded forward."""
    base = Base(Repository("", ""), model.config, subject.trust_remote_code, pretrained=False)
    shortcuts = Shortcuts() if visible_gpus() > 1 else prove_shortcuts(base, TinyModel.of(base))[0]
    kernels = Kernels.for_device(model.device, fuses=False) if recipe.kernels == "auto" else Kernels()
    return Scorer(model, model.get_base_model() if hasattr(model, "get_base_model") else model, shortcuts, kernels)

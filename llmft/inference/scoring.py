"""`llmft eval`: the trained model beside its base, on the same examples."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from llmft import console
from llmft.config.loading import recipe_from_keys
from llmft.config.recipe import Recipe
from llmft.data.dealing import deal
from llmft.data.preparing import prepare_data
from llmft.errors import RecipeError
from llmft.examples import Example, Tokens
from llmft.export.usage import FORMAT_KEYS
from llmft.inference.generation import greedy
from llmft.inference.subject import Subject
from llmft.microbatch import Format
from llmft.model.probing import quietly
from llmft.model.scorer import Scorer, Shortcuts
from llmft.packing import lay_out

_PADDED = Format(packed=False, whole_sequences=True)
_TOKENS_AT_ONCE = 1024
_PROMPTS_AT_ONCE = 32
_NO_EVAL_SET = "there is no eval set. Name one, as in: llmft eval SOURCE eval_loader.dataset.path=test.jsonl"


def compare_with_base(source: str, overrides: Sequence[str]) -> None:
    subject = Subject.at(source, overrides)
    recipe = _recipe_for(subject, source, overrides)
    sets = _eval_sets(recipe, subject)
    loaders = {"base": subject.load_base} if subject.base and subject.base.pretrained else {}
    if not subject.base:
        console.notice(
            "the base model is not known here; add model.pretrained_model_name_or_path=... to compare with it"
        )
    results: dict[str, dict[str, dict[str, float]]] = {label: {} for label in sets}
    for name, load in (loaders | {"trained": subject.load_trained}).items():
        model = load()
        for label, examples in sets.items():
            results[label][name] = _likelihood(model, examples, f"{name}: scoring")
            if recipe.eval_exact_match:
                results[label][name]["exact match"] = _exact_match(model, subject, examples, f"{name}: generating")
        del model
    for label, columns in results.items():
        console.say(f"{f'{label}: {len(sets[label]):,} examples':<26}" + "".join(f"{name:>12}" for name in columns))
        for metric in columns["trained"]:
            style = ".4f" if metric == "loss" else ".3f" if metric == "perplexity" else ".1%"
            console.say(f"{metric:<26}" + "".join(f"{values[metric]:>12{style}}" for values in columns.values()))


def _recipe_for(subject: Subject, source: str, overrides: Sequence[str]) -> Recipe:
    """A new eval file is read as the training file was."""
    keys = copy.deepcopy(subject.recipe_keys)
    keys.setdefault("model", {"pretrained_model_name_or_path": source})
    dataset = keys.setdefault("train_loader", {}).setdefault("dataset", {})
    if not (dataset.get("path") or dataset.get("hf_name")):
        dataset["path"] = source  # an export does not say where its training data was, and it is not read
    if any(override.startswith("eval_loader") for override in overrides) and not keys.get("eval_loader"):
        dataset.pop("eval_fraction", None)
        keys["eval_loader"] = {"dataset": {key: value for key, value in dataset.items() if key in FORMAT_KEYS}}
        if subject.prompt_format["kind"] == "chat":
            keys["eval_loader"]["dataset"] |= {"chat": True, "system": subject.prompt_format.get("system")}
    return recipe_from_keys(keys, overrides)


def _eval_sets(recipe: Recipe, subject: Subject) -> dict[str, list[Example]]:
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


@torch.no_grad()
def _likelihood(model: Any, examples: list[Example], doing: str) -> dict[str, float]:
    """For preference pairs: of the chosen answers, and how often they are the likelier per token."""
    scorer = Scorer(model, model.get_base_model() if hasattr(model, "get_base_model") else model, Shortcuts())
    width = len(examples[0])
    totals = np.zeros((len(examples), width, 3))  # log-probability, right tokens, targets
    hands = [
        [start + place for place in hand]
        for start in range(0, len(examples), 256)
        for hand in deal(examples[start : start + 256], 1, _TOKENS_AT_ONCE, _PADDED)[0]
        if hand
    ]
    for hand in _with_progress(hands, doing):
        microbatch = lay_out([examples[index] for index in hand], hand, _PADDED).to(model.device)
        scores = scorer(microbatch)
        columns = torch.stack(
            [scores.log_probs, scores.likeliest == microbatch.labels, torch.ones_like(scores.log_probs)], 1
        )
        sums = torch.zeros(microbatch.sequences, 3, device=columns.device)
        sums.index_add_(0, microbatch.target_sequence, columns[microbatch.target_prediction])
        totals[hand] = sums.view(len(hand), width, 3).cpu().numpy()
    log_prob, right, targets = totals[:, 0].sum(0)
    loss = -log_prob / targets
    metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "token accuracy": right / targets}
    if width == 2:
        per_token = totals[..., 0] / totals[..., 2]
        metrics["prefers chosen"] = (per_token[:, 0] > per_token[:, 1]).mean()
    return metrics


def _exact_match(model: Any, subject: Subject, examples: list[Example], doing: str) -> float:
    """The share of last answers that greedy decoding reproduces, apart from white space at the ends."""
    cases = sorted((_last_answer(example[0], subject.stops) for example in examples), key=lambda case: len(case[0]))
    matches = 0
    for start in _with_progress(range(0, len(cases), _PROMPTS_AT_ONCE), doing):
        prompts, wanted = zip(*cases[start : start + _PROMPTS_AT_ONCE], strict=True)
        with quietly():  # an answer that runs on past the longest right one is wrong already
            answers = greedy(model, list(prompts), subject.stops, max(map(len, wanted)) + 8)
        decode = subject.tokenizer.decode
        matches += sum(decode(a).strip() == decode(w).strip() for a, w in zip(answers, wanted, strict=True))
    return matches / len(cases)


def _last_answer(sequence: Tokens, stops: list[int]) -> tuple[list[int], list[int]]:
    stop = int(np.flatnonzero(sequence.is_target)[-1]) + 1
    start = int(np.flatnonzero(~sequence.is_target[:stop])[-1]) + 1
    ids = sequence.ids.tolist()
    return ids[:start], ids[start : stop - (ids[stop - 1] in stops)]


def _with_progress(items: Sequence[Any], doing: str) -> Iterable[Any]:
    terminal = Console(stderr=True)
    return track(items, doing, console=terminal, transient=True, disable=not terminal.is_terminal)

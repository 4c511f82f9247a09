"""Turns the evaluator's results into the report of `llmft eval`.

The functions at the top measure one model: its loss, accuracy, exact matches and greedy answers. `Report` then shows
all the models as a table or as JSON, and the trained one example by example.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.images.marks import as_text
from llmft.engine.sampling import Request
from llmft.inference.loaded_model import LoadedModel
from llmft.inference.predictions_file import EVAL_SETTINGS, require_replaceable
from llmft.io import console
from llmft.io.logs import json_line, without_nan
from llmft.io.progress import showing_progress
from llmft.io.records import Record
from llmft.training.evaluator import ExampleResult
from llmft.types.examples import Tokens

_ANSWERS_AT_ONCE = 64  # so many answers are generated between updates of the progress bar
_SHARES = ("accuracy", "prefers_chosen", "exact_match")  # metrics whose names end like this are shown as percentages


class Measured(NamedTuple):
    metrics: dict[str, float]
    examples: dict[int, dict[str, Any]]
    """What is known of each example, by its index: at least its `loss`, or its `reward`."""


class _Answer(NamedTuple):
    """An example's first sequence, with the scores of its targets. In a preference pair it is the chosen answer."""

    tokens: Tokens
    log_probs: Tensor
    likeliest: Tensor

    @classmethod
    def of(cls, result: ExampleResult) -> "_Answer":
        scores = result.scores
        assert scores is not None and scores.likeliest is not None
        tokens = result.example.sequences[0]
        return cls(tokens, scores.log_probs[: tokens.target_count].double(), scores.likeliest[: tokens.target_count])


def measure_answers(results: Sequence[ExampleResult]) -> Measured:
    """Measures the data's answers. For pairs it measures the chosen ones, and how often they are likelier per token."""
    answers = [_Answer.of(result) for result in results]
    loss = -torch.cat([answer.log_probs for answer in answers]).mean().item()
    is_right = [answer.likeliest.numpy() == answer.tokens.ids[answer.tokens.is_target] for answer in answers]
    metrics = {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "token_accuracy": float(np.concatenate(is_right).mean()),
    }
    if len(results[0].example.sequences) == 2:
        pair_scores = [result.scores for result in results if result.scores]
        means = torch.cat([scores.sequence_log_probs / scores.target_counts for scores in pair_scores])
        metrics["prefers_chosen"] = (means[:, 0] > means[:, 1]).double().mean().item()
    losses = (-answer.log_probs.mean().item() for answer in answers)
    return Measured(metrics, {result.index: {"loss": loss} for result, loss in zip(results, losses, strict=True)})


def describe_samples(results: Sequence[ExampleResult], tokenizer: HfTokenizer) -> dict[int, dict[str, Any]]:
    """Describes the greedy answer to each row that is only a prompt, with its reward or divergence from the teacher."""
    described = {}
    for result in results:
        tokens = result.example.sequences[0]
        values = result.example.values
        if result.scores:
            quality = {"loss": result.scores.outputs["divergences"].mean().item()}
        else:
            quality = {"reward": values["reward"]}
        prompt = as_text(tokenizer, tokens.ids[: tokens.is_target.argmax()].tolist(), tokens.images)
        described[result.index] = quality | {"prediction": values["completion"], "prompt": prompt}
    return described


def last_answers(
    model: LoadedModel, tokenizer: HfTokenizer, results: Sequence[ExampleResult], max_new_tokens: int, title: str
) -> Iterator[dict[str, Any]]:
    """Yields each example's prompt and last answer as text, with the model's greedy answer."""
    cases = [_last_answer(result.example.sequences[0]) for result in results]
    predictions = _greedy(
        model,
        [(prompt, result.example.sequences[0]) for (prompt, _), result in zip(cases, results, strict=True)],
        max_new_tokens,
        title,
    )
    for (prompt, wanted), predicted, result in zip(cases, predictions, results, strict=True):
        expected = tokenizer.decode(wanted[:-1] if wanted[-1] in model.stop_token_ids else wanted)
        prediction = tokenizer.decode(predicted)
        yield {
            "exact_match": prediction.strip() == expected.strip(),
            "expected": expected,
            "prediction": prediction,
            "prompt": as_text(tokenizer, prompt, result.example.sequences[0].images),
        }


def exact_match(model: LoadedModel, tokenizer: HfTokenizer, results: Sequence[ExampleResult], title: str) -> float:
    """Returns the share of last answers that greedy decoding reproduces, apart from white space at the ends.

    Scoring has already shown where greedy decoding first departs from each answer. That decides most examples, so only
    the rest are generated.
    """

    def text(ids: list[int]) -> str:
        return str(tokenizer.decode(ids).strip())

    matches = 0
    undecided = []
    for scored in map(_Answer.of, results):
        prompt, answer = _last_answer(scored.tokens)
        greedy_ids = scored.likeliest[-len(answer) :].tolist()
        wanted = answer[:-1] if answer[-1] in model.stop_token_ids else answer
        fork = next((index for index, token in enumerate(answer) if greedy_ids[index] != token), len(answer) - 1)
        if greedy_ids[fork] in model.stop_token_ids:
            matches += text(greedy_ids[:fork]) == text(wanted)
        elif text(wanted).startswith(text(greedy_ids[: fork + 1]).rstrip("\ufffd")):
            # The model may yet write the same text with other tokens.
            undecided.append(((prompt + greedy_ids[: fork + 1], scored.tokens), greedy_ids[: fork + 1], wanted))
    if undecided:
        longest = max(len(wanted) for _, _, wanted in undecided) + 8  # an answer that runs on further is wrong already
        rests = _greedy(model, [prompt for prompt, _, _ in undecided], longest, title)
        matches += sum(
            text(begun + rest) == text(wanted) for (_, begun, wanted), rest in zip(undecided, rests, strict=True)
        )
    return matches / len(results)


def _greedy(
    model: LoadedModel, prompts: list[tuple[list[int], Tokens]], max_new_tokens: int, title: str
) -> list[list[int]]:
    """Each prompt comes with the sequence that it is the start of, which has its images."""
    decoding = model.decoding(max_new_tokens)
    answers = []
    with showing_progress(title, len(prompts)) as advance:
        for start in range(0, len(prompts), _ANSWERS_AT_ONCE):
            requests = [
                Request(ids, decoding, images=whole.up_to(len(ids)).images)
                for ids, whole in prompts[start : start + _ANSWERS_AT_ONCE]
            ]
            answers += [generation.answer_ids for generation in model.answer(requests)]
            advance(len(requests))
    return answers


def _last_answer(sequence: Tokens) -> tuple[list[int], list[int]]:
    """Returns the tokens before the last run of targets, and the tokens of that run."""
    stop = int(np.flatnonzero(sequence.is_target)[-1]) + 1
    start = int(np.flatnonzero(~sequence.is_target[:stop])[-1]) + 1
    return sequence.ids[:start].tolist(), sequence.ids[start:stop].tolist()


@dataclass(frozen=True)
class SetResults:
    place_of: Callable[[int], str]
    """Gives an example's file and line."""
    by_model: dict[str, Measured] = field(default_factory=dict)
    """The results of `base`, if the base is known, and then those of `trained`."""

    @property
    def examples(self) -> dict[int, dict[str, Any]]:
        return self.by_model["trained"].examples


@dataclass(frozen=True)
class Report:
    model: str
    """The checkpoint or the export."""
    sets: dict[str, SetResults]

    def as_text(self) -> str:
        rows = []
        for label, results in self.sets.items():
            rows.append([f"{label}: {len(results.examples):,} examples", *results.by_model])
            for metric in results.by_model["trained"].metrics:
                values = [format(model.metrics[metric], _style_of(metric)) for model in results.by_model.values()]
                rows.append([metric.replace("_", " "), *values])
        return console.table(rows, "lrr")

    def as_json(self) -> dict[str, Any]:
        sets = {
            label: {"examples": len(results.examples), "base": None}
            | {name: without_nan(measured.metrics) for name, measured in results.by_model.items()}
            for label, results in self.sets.items()
        }
        return {"model": self.model, "sets": sets}

    def examples(self) -> Iterator[dict[str, Any]]:
        """Yields the trained model's result for each example, set by set, the worst first."""
        for label, results in self.sets.items():
            for index, example in sorted(results.examples.items(), key=lambda item: _badness(item[1]), reverse=True):
                yield {"set": label, "row": results.place_of(index), **example}


def write_examples(report: Report, path: str) -> None:
    require_replaceable(path)  # checked again, since the evaluation may have taken long
    record, name = Record.beside(path)
    record.write(name, b"".join(map(json_line, report.examples())), EVAL_SETTINGS)


def _style_of(metric: str) -> str:
    if metric.endswith(_SHARES):
        return ".1%"
    return ".3f" if metric == "perplexity" else ".4f"


def _badness(example: dict[str, Any]) -> float:
    if "reward" in example:
        return -math.inf if example["reward"] is None else -float(example["reward"])
    return math.inf if math.isnan(example["loss"]) else float(example["loss"])

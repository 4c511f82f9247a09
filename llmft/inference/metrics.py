"""One model's loss, accuracy and exact-match rate on a list of examples."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmft.engine import Engine
from llmft.examples import Example, Tokens
from llmft.inference.loaded_model import PROMPTS_AT_ONCE, LoadedModel
from llmft.inference.model_source import ModelSource
from llmft.inference.progress import showing_progress

_EXAMPLES_AT_ONCE = 64  # between updates of the progress bar


class Measured(NamedTuple):
    metrics: dict[str, float]
    examples: list[dict[str, Any]]
    """What is known of each: at least its `loss`, or its `reward`."""


@dataclass(frozen=True)
class _Scored:
    """One sequence's targets."""

    log_probs: NDArray[np.float32]
    likeliest: NDArray[np.int64]


def measure(
    model: LoadedModel, engine: Engine, source: ModelSource, examples: list[Example], exact_match: bool, name: str
) -> Measured:
    """For preference pairs: of the chosen answers, and how often they are the likelier per token."""
    scored = _score(engine, examples, f"{name}, scoring")
    sequences, firsts = [example.sequences[0] for example in examples], [sides[0] for sides in scored]
    loss = -float(np.concatenate([own.log_probs for own in firsts]).mean(dtype=np.float64))
    is_right = [
        own.likeliest == sequence.ids[sequence.is_target] for own, sequence in zip(firsts, sequences, strict=True)
    ]
    metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "token_accuracy": np.concatenate(is_right).mean()}
    if len(examples[0].sequences) == 2:
        metrics["prefers_chosen"] = np.mean([a.log_probs.mean() > b.log_probs.mean() for a, b in scored])
    if exact_match:
        metrics["exact_match"] = _exact_match(model, source, sequences, firsts, f"{name}, matching")
    each = [{"loss": -float(own.log_probs.mean(dtype=np.float64))} for own in firsts]
    return Measured({key: float(value) for key, value in metrics.items()}, each)


def last_answers(
    model: LoadedModel, source: ModelSource, examples: list[Example], most_tokens: int, name: str
) -> list[dict[str, Any]]:
    """Each example's prompt and last answer as text, and what the model answers greedily."""
    found, decode = [], source.tokenizer.decode
    with showing_progress(f"{name}, answering", len(examples)) as advance:
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            part = [_last_answer(example.sequences[0]) for example in examples[start : start + _EXAMPLES_AT_ONCE]]
            answers = model.answer([prompt for prompt, _ in part], most_tokens)
            for (prompt, wanted), answer in zip(part, answers, strict=True):
                expected = decode(wanted[:-1] if wanted[-1] in source.stops else wanted)
                texts = {"expected": expected, "prediction": decode(answer), "prompt": decode(prompt)}
                found.append({"exact_match": texts["prediction"].strip() == expected.strip(), **texts})
            advance(len(part))
    return found


def _score(engine: Engine, examples: list[Example], doing: str) -> list[list[_Scored]]:
    """By example and then by sequence."""
    scored = []
    with showing_progress(doing, len(examples)) as advance:
        for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
            scores = engine.score(examples[start : start + _EXAMPLES_AT_ONCE])
            assert scores.likeliest is not None
            log_probs, likeliest = (scores.by_sequence(own.cpu()) for own in (scores.log_probs, scores.likeliest))
            sequences = (_Scored(a.numpy(), b.numpy()) for a, b in zip(log_probs, likeliest, strict=True))
            scored += [[next(sequences) for _ in example.sequences] for example in scores.examples]
            advance(len(scores.examples))
    return scored


def _exact_match(
    model: LoadedModel, source: ModelSource, sequences: list[Tokens], scored: list[_Scored], doing: str
) -> float:
    """The share of last answers that greedy decoding reproduces, apart from white space at the ends.

    Scoring has shown where greedy decoding first leaves each answer. That settles most; only the rest are generated.
    """

    def text(ids: list[int]) -> str:
        return source.tokenizer.decode(ids).strip()

    matches, unsettled = 0, []
    for sequence, own in zip(sequences, scored, strict=True):
        prompt, answer = _last_answer(sequence)
        is_ended, chosen = answer[-1] in source.stops, own.likeliest[-len(answer) :].tolist()
        wanted = answer[:-1] if is_ended else answer
        fork = next((at for at, token in enumerate(answer) if chosen[at] != token), len(answer) - 1)
        if chosen[fork] in source.stops:
            matches += text(chosen[:fork]) == text(wanted)
        elif text(wanted).startswith(text(chosen[: fork + 1]).rstrip("\ufffd")):
            # This may yet become the same text in other tokens.
            unsettled.append((prompt + chosen[: fork + 1], chosen[: fork + 1], wanted))
    unsettled.sort(key=lambda case: len(case[0]))
    with showing_progress(doing, len(unsettled)) as advance:
        for start in range(0, len(unsettled), PROMPTS_AT_ONCE):
            prompts, begun, wanted_all = zip(*unsettled[start : start + PROMPTS_AT_ONCE], strict=True)
            rests = model.answer(prompts, max(map(len, wanted_all)) + 8)  # one that runs on further is wrong already
            matches += sum(text(a + b) == text(w) for a, b, w in zip(begun, rests, wanted_all, strict=True))
            advance(len(prompts))
    return matches / len(sequences)


def _last_answer(sequence: Tokens) -> tuple[list[int], list[int]]:
    stop = int(np.flatnonzero(sequence.is_target)[-1]) + 1
    start = int(np.flatnonzero(~sequence.is_target[:stop])[-1]) + 1
    return sequence.ids[:start].tolist(), sequence.ids[start:stop].tolist()

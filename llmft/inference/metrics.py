"""One model's loss, accuracy and exact-match rate on a list of examples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from llmft.engine import Engine
from llmft.examples import Example, Tokens
from llmft.inference.engines import limits_for
from llmft.inference.model_source import ModelSource
from llmft.model.probing.tiny_model import quietly

_EXAMPLES_AT_ONCE = 128  # between updates of the progress bar
_PROMPTS_AT_ONCE = 32


@dataclass(frozen=True)
class _Scored:
    """One sequence's targets."""

    log_probs: NDArray[np.float32]
    likeliest: NDArray[np.int64]


def measure(
    engine: Engine, source: ModelSource, examples: list[Example], exact_match: bool, name: str
) -> dict[str, float]:
    """For preference pairs: of the chosen answers, and how often they are the likelier per token."""
    scored = _score(engine, examples, f"{name}: scoring")
    sequences, firsts = [example.sequences[0] for example in examples], [sides[0] for sides in scored]
    loss = -float(np.concatenate([own.log_probs for own in firsts]).mean(dtype=np.float64))
    is_right = [
        own.likeliest == sequence.ids[sequence.is_target] for own, sequence in zip(firsts, sequences, strict=True)
    ]
    metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "token accuracy": np.concatenate(is_right).mean()}
    if len(examples[0].sequences) == 2:
        metrics["prefers chosen"] = np.mean([a.log_probs.mean() > b.log_probs.mean() for a, b in scored])
    if exact_match:
        metrics["exact match"] = _exact_match(engine, source, sequences, firsts, f"{name}: generating")
    return metrics


def _score(engine: Engine, examples: list[Example], doing: str) -> list[list[_Scored]]:
    """By example and then by sequence."""
    scored = []
    for start in with_progress(range(0, len(examples), _EXAMPLES_AT_ONCE), doing):
        scores = engine.score(examples[start : start + _EXAMPLES_AT_ONCE])
        assert scores.likeliest is not None
        both = zip(scores.by_sequence(scores.log_probs.cpu()), scores.by_sequence(scores.likeliest.cpu()), strict=True)
        sequences = (_Scored(log_probs.numpy(), likeliest.numpy()) for log_probs, likeliest in both)
        scored += [[next(sequences) for _ in example.sequences] for example in scores.examples]
    return scored


def _exact_match(
    engine: Engine, source: ModelSource, sequences: list[Tokens], scored: list[_Scored], doing: str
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
    for start in with_progress(range(0, len(unsettled), _PROMPTS_AT_ONCE), doing):
        prompts, begun, wanted_all = zip(*unsettled[start : start + _PROMPTS_AT_ONCE], strict=True)
        with quietly():  # an answer that runs on far past the right one is wrong already
            rests = engine.generate(list(prompts), limits_for(engine, source.stops, max(map(len, wanted_all)) + 8))
        matches += sum(text(a + b) == text(w) for a, b, w in zip(begun, rests, wanted_all, strict=True))
    return matches / len(sequences)


def _last_answer(sequence: Tokens) -> tuple[list[int], list[int]]:
    stop = int(np.flatnonzero(sequence.is_target)[-1]) + 1
    start = int(np.flatnonzero(~sequence.is_target[:stop])[-1]) + 1
    return sequence.ids[:start].tolist(), sequence.ids[start:stop].tolist()


def with_progress(items: Sequence[Any], doing: str) -> Iterable[Any]:
    terminal = Console(stderr=True)
    return track(items, doing, console=terminal, transient=True, disable=not terminal.is_terminal)

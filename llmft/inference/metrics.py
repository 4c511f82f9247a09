"""One model's loss, accuracy and exact-match rate on a list of examples."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from llmft.data.dealing import deal
from llmft.examples import Example, Tokens
from llmft.inference.generation import greedy
from llmft.inference.model_source import ModelSource
from llmft.microbatch import PackingRules
from llmft.model.forward.scorer import Scorer, Shortcuts
from llmft.model.probing.tiny_model import quietly
from llmft.packing import pack

_TOKENS_AT_ONCE = 2048
_EXAMPLES_DEALT = 256
_PROMPTS_AT_ONCE = 32


@dataclass(frozen=True)
class _Scored:
    """One sequence's targets."""

    log_probs: NDArray[np.float32]
    likeliest: NDArray[np.int64]


def measure(
    scorer: Scorer, source: ModelSource, examples: list[Example], exact_match: bool, name: str
) -> dict[str, float]:
    """For preference pairs: of the chosen answers, and how often they are the likelier per token."""
    scored = _score(scorer, examples, f"{name}: scoring")
    sequences, firsts = [example[0] for example in examples], [sides[0] for sides in scored]
    loss = -float(np.concatenate([own.log_probs for own in firsts]).mean(dtype=np.float64))
    is_right = [
        own.likeliest == sequence.ids[sequence.is_target] for own, sequence in zip(firsts, sequences, strict=True)
    ]
    metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "token accuracy": np.concatenate(is_right).mean()}
    if len(examples[0]) == 2:
        metrics["prefers chosen"] = np.mean([a.log_probs.mean() > b.log_probs.mean() for a, b in scored])
    if exact_match:
        metrics["exact match"] = _exact_match(scorer.model, source, sequences, firsts, f"{name}: generating")
    return metrics


@torch.no_grad()
def _score(scorer: Scorer, examples: list[Example], doing: str) -> list[list[_Scored]]:
    transformer, shortcuts = scorer.transformer, scorer.shortcuts
    rules = PackingRules(packed=shortcuts.packs, whole_sequences=True)
    bins = [
        [start + place for place in places]
        for start in range(0, len(examples), _EXAMPLES_DEALT)
        for places in deal(examples[start : start + _EXAMPLES_DEALT], 1, _TOKENS_AT_ONCE, rules)[0]
        if places
    ]
    scored: list[list[_Scored]] = [[] for _ in examples]
    with _attention(transformer, shortcuts):
        for places in _with_progress(bins, doing):
            microbatch = pack([examples[index] for index in places], places, rules)
            scores = scorer(microbatch.to(transformer.device))
            log_probs, likeliest = (values.cpu()[microbatch.target_prediction].numpy() for values in scores[:2])
            for sequence in range(microbatch.sequences):
                own = microbatch.target_sequence.numpy() == sequence
                scored[places[sequence // len(examples[0])]].append(_Scored(log_probs[own], likeliest[own]))
    return scored


@contextmanager
def _attention(transformer: Any, shortcuts: Shortcuts) -> Iterator[None]:
    """Packed for scoring; the model's own again for generation."""
    own = transformer.config._attn_implementation
    transformer.set_attn_implementation(shortcuts.attention if shortcuts.packs else own)
    try:
        yield
    finally:
        transformer.set_attn_implementation(own)


def _exact_match(model: Any, source: ModelSource, sequences: list[Tokens], scored: list[_Scored], doing: str) -> float:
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
        elif text(wanted).startswith(
            text(chosen[: fork + 1]).rstrip("\ufffd")
        ):  # perhaps the same text in other tokens
            unsettled.append((prompt + chosen[: fork + 1], chosen[: fork + 1], wanted))
    unsettled.sort(key=lambda case: len(case[0]))
    for start in _with_progress(range(0, len(unsettled), _PROMPTS_AT_ONCE), doing):
        prompts, begun, wanted_all = zip(*unsettled[start : start + _PROMPTS_AT_ONCE], strict=True)
        with quietly():  # an answer that runs on far past the right one is wrong already
            rests = greedy(model, list(prompts), source.stops, max(map(len, wanted_all)) + 8)
        matches += sum(text(a + b) == text(w) for a, b, w in zip(begun, rests, wanted_all, strict=True))
    return matches / len(sequences)


def _last_answer(sequence: Tokens) -> tuple[list[int], list[int]]:
    stop = int(np.flatnonzero(sequence.is_target)[-1]) + 1
    start = int(np.flatnonzero(~sequence.is_target[:stop])[-1]) + 1
    return sequence.ids[:start].tolist(), sequence.ids[start:stop].tolist()


def _with_progress(items: Sequence[Any], doing: str) -> Iterable[Any]:
    terminal = Console(stderr=True)
    return track(items, doing, console=terminal, transient=True, disable=not terminal.is_terminal)

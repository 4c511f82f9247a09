"""Measures how a language model does on the data's own answers: their loss, and its greedy answers beside them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.showing import last_answer
from llmft.engine.sampling import Request
from llmft.inference.loaded_model import LoadedModel
from llmft.io.progress import showing_progress
from llmft.training.evaluator import ExampleResult, Measured
from llmft.training.figures import Figure
from llmft.types.examples import Image, Tokens

_ANSWERS_AT_ONCE = 64  # so many answers are generated between updates of the progress bar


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


class _Prompt(NamedTuple):
    ids: list[int]
    images: tuple[Image, ...]

    @classmethod
    def of(cls, sequence: Tokens, answer_start: Sequence[int] = ()) -> "_Prompt":
        """Returns the prompt of the sequence's last answer, followed by `answer_start`."""
        ids = [*last_answer(sequence)[0], *answer_start]
        return cls(ids, sequence.up_to(len(ids)).images)


class _Undecided(NamedTuple):
    """An example whose greedy answer has left the data's tokens, but may still spell the data's text."""

    place: int
    sequence: Tokens
    answer_start: list[int]
    """The greedy tokens, up to and with the first that differs."""
    wanted: list[int]


def measure_answers(results: Sequence[ExampleResult], rows: NDArray[np.int64]) -> Measured:
    """Returns the loss, the perplexity and the token accuracy. `rows` has the number of each result's row.

    Of a preference pair it measures the chosen answer, and also whether that has the higher mean log-probability.
    """
    answers = [_Answer.of(result) for result in results]
    counts = [answer.tokens.target_count for answer in answers]
    losses = [-answer.log_probs.sum().item() for answer in answers]
    right = [(answer.likeliest.numpy() == answer.tokens.ids[answer.tokens.is_target]).sum() for answer in answers]
    loss = replace(Figure.of_ratio(losses, counts, rows), least=0.0)
    accuracy = Figure.of_ratio(right, counts, rows, is_share=True)
    figures = {"loss": loss, "perplexity": loss.exponential(), "token_accuracy": accuracy}
    if len(results[0].example.sequences) == 2:
        pairs = (result.scores for result in results if result.scores)
        means = ((scores.sequence_log_probs / scores.target_counts)[0].tolist() for scores in pairs)
        figures["prefers_chosen"] = Figure.of_values([chosen > rejected for chosen, rejected in means], rows)
    by_example = zip(results, losses, counts, strict=True)
    return Measured(figures, {result.index: {"loss": loss / count} for result, loss, count in by_example})


def add_last_answers(
    measured: Measured,
    model: LoadedModel,
    tokenizer: HfTokenizer,
    results: Sequence[ExampleResult],
    max_new_tokens: int,
    title: str,
) -> None:
    """Gives each example the model's greedy `prediction` of its last answer, and whether that is an `exact_match`."""
    sequences = [result.example.sequences[0] for result in results]
    predictions = _greedy(model, list(map(_Prompt.of, sequences)), max_new_tokens, title)
    for result, tokens, predicted in zip(results, sequences, predictions, strict=True):
        _, answer = last_answer(tokens)
        expected = tokenizer.decode(_without_stop_token(answer, model))
        prediction = tokenizer.decode(predicted)
        measured.examples[result.index] |= {
            "exact_match": prediction.strip() == expected.strip(),
            "prediction": prediction,
        }


def exact_matches(
    model: LoadedModel, tokenizer: HfTokenizer, results: Sequence[ExampleResult], title: str
) -> list[bool]:
    """Returns whether greedy decoding reproduces each last answer, apart from white space at the ends.

    Scoring has already shown where greedy decoding first departs from each answer. That decides most examples, so only
    the rest are generated.
    """

    def text(ids: list[int]) -> str:
        return str(tokenizer.decode(ids).strip())

    matches = [False] * len(results)
    undecided = []
    for place, scored in enumerate(map(_Answer.of, results)):
        _, answer = last_answer(scored.tokens)
        greedy_ids = scored.likeliest[-len(answer) :].tolist()
        wanted = _without_stop_token(answer, model)
        fork = next((index for index, token in enumerate(answer) if greedy_ids[index] != token), len(answer) - 1)
        if greedy_ids[fork] in model.stop_token_ids:
            matches[place] = text(greedy_ids[:fork]) == text(wanted)
        elif text(wanted).startswith(text(greedy_ids[: fork + 1]).rstrip("\ufffd")):  # a character may be incomplete
            undecided.append(_Undecided(place, scored.tokens, greedy_ids[: fork + 1], wanted))
    if undecided:
        longest = max(len(case.wanted) for case in undecided) + 8  # a longer answer is wrong already
        prompts = [_Prompt.of(case.sequence, case.answer_start) for case in undecided]
        for case, rest in zip(undecided, _greedy(model, prompts, longest, title), strict=True):
            matches[case.place] = text(case.answer_start + rest) == text(case.wanted)
    return matches


def _without_stop_token(answer: list[int], model: LoadedModel) -> list[int]:
    return answer[:-1] if answer[-1] in model.stop_token_ids else answer


def _greedy(model: LoadedModel, prompts: list[_Prompt], max_new_tokens: int, title: str) -> list[list[int]]:
    decoding = model.decoding(max_new_tokens)
    answers = []
    with showing_progress(title, len(prompts)) as advance:
        for start in range(0, len(prompts), _ANSWERS_AT_ONCE):
            part = prompts[start : start + _ANSWERS_AT_ONCE]
            requests = [Request(prompt.ids, decoding, images=prompt.images) for prompt in part]
            answers += [generation.answer_ids for generation in model.answer(requests)]
            advance(len(requests))
    return answers

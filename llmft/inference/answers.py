"""Measures how a language model does on the data's own answers: their loss, and its greedy answers beside them."""

from collections.abc import Sequence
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
from llmft.types.examples import Tokens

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


def measure_answers(results: Sequence[ExampleResult], rows: NDArray[np.int64]) -> Measured:
    """For pairs it measures the chosen answers, and how often they are likelier per token.

    `rows` has the number of each result's row.
    """
    answers = [_Answer.of(result) for result in results]
    counts = [answer.tokens.target_count for answer in answers]
    losses = [-answer.log_probs.sum().item() for answer in answers]
    right = [(answer.likeliest.numpy() == answer.tokens.ids[answer.tokens.is_target]).sum() for answer in answers]
    loss = Figure.of_ratio(losses, counts, rows)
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
    predictions = _greedy(model, [(last_answer(tokens)[0], tokens) for tokens in sequences], max_new_tokens, title)
    for result, tokens, predicted in zip(results, sequences, predictions, strict=True):
        _, wanted = last_answer(tokens)
        expected = tokenizer.decode(wanted[:-1] if wanted[-1] in model.stop_token_ids else wanted)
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
    undecided = {}
    for at, scored in enumerate(map(_Answer.of, results)):
        prompt, answer = last_answer(scored.tokens)
        greedy_ids = scored.likeliest[-len(answer) :].tolist()
        wanted = answer[:-1] if answer[-1] in model.stop_token_ids else answer
        fork = next((index for index, token in enumerate(answer) if greedy_ids[index] != token), len(answer) - 1)
        if greedy_ids[fork] in model.stop_token_ids:
            matches[at] = text(greedy_ids[:fork]) == text(wanted)
        elif text(wanted).startswith(text(greedy_ids[: fork + 1]).rstrip("\ufffd")):
            # The model may yet write the same text with other tokens.
            undecided[at] = ((prompt + greedy_ids[: fork + 1], scored.tokens), greedy_ids[: fork + 1], wanted)
    if undecided:
        longest = max(len(wanted) for _, _, wanted in undecided.values()) + 8  # a longer answer is wrong already
        rests = _greedy(model, [prompt for prompt, _, _ in undecided.values()], longest, title)
        for (at, (_, begun, wanted)), rest in zip(undecided.items(), rests, strict=True):
            matches[at] = text(begun + rest) == text(wanted)
    return matches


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

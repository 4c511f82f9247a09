"""Computes `eval_metrics`: asks the model for each learned answer of an eval set, and has the functions judge it.

A turn is asked after the data's own earlier turns, with the tokens that training has before it. So one wrong answer
does not spoil the later ones, and no tool needs to run.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from llmft.config.recipe import Recipe
from llmft.data.chat.answers import NO_READABLE_CALLS
from llmft.data.chat.messages import Message
from llmft.data.chat.parts import with_parts
from llmft.data.encode.encoder import checksum
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.images.processor import ImageProcessor
from llmft.data.prompt_format import PromptFormat
from llmft.data.store.example_set import ExampleSet
from llmft.distributed.agreement import on_first_rank
from llmft.distributed.topology import Channel
from llmft.engine.sampling import Decoding, Sampler
from llmft.errors import RecipeError, TaskFailure
from llmft.rollouts.collector import RewardedGroup, Rollouts
from llmft.rollouts.dialogues import Dialogues
from llmft.rollouts.episode import Episode
from llmft.rollouts.player import Group, Player, episodes_of
from llmft.rollouts.reward_functions import RewardFunction
from llmft.rollouts.rewarder import Rewarder, columns_of
from llmft.rollouts.setup import try_rewards
from llmft.types.examples import DERIVED, Example, Tokens

_KEY = "eval_metrics"
_AT_ONCE = 256
_FEWEST_NEW_TOKENS = 64


class Question(NamedTuple):
    index: int  # type: ignore[assignment]
    """The index in the eval set of the example that the question comes from."""
    row: Example
    """The question in the form of a row that is only a prompt."""
    answer_ids: list[int]
    """The tokens of the data's answer. There are none if the data's row is itself only a prompt."""


class Reply(NamedTuple):
    """The model's answer to a question."""

    message: Message
    text: str
    is_cut_off: bool
    prompt_tokens: int | None = None
    """How many tokens a server has made of the prompt."""


Ask = Callable[[Sequence[Episode], int], list[Reply]]
"""Has another program answer these prompts, with at most so many tokens."""


class Turn(NamedTuple):
    """A question as the model has answered it."""

    question: Question
    reply: Reply
    metrics: dict[str, float | None]
    """Each function's value by its name, and then each number that was given to `log_extra` by its column."""


@dataclass(frozen=True)
class TaskMetrics:
    rollouts: Rollouts

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        tokenizer: HfTokenizer,
        processor: ImageProcessor | None,
        prompt_format: PromptFormat,
        sets: Sequence[ExampleSet],
        positions: int | None,
        step: int,
        channel: Channel,
        rollouts: Rollouts | None = None,
    ) -> "TaskMetrics":
        """Imports the functions, and tries them on a row. `rollouts` are the objective's, if it samples. Collective."""
        functions = [RewardFunction(name, recipe.dist_timeout, _KEY) for name in recipe.eval_metrics]
        dialogues = rollouts.player.dialogues if rollouts else Dialogues(tokenizer, processor, prompt_format)
        columns: dict[str, None] = {}
        longest = 0
        first = None
        for examples in sets:
            for question in questions_in(examples, range(len(examples))[: recipe.most_eval_examples], dialogues):
                first = first or _group_of(examples, question, "in a trial before any weights load")
                columns |= dict.fromkeys(columns_of(question.row.values))
                longest = max(longest, len(question.answer_ids))
        if first is None:
            raise RecipeError(f"{_KEY}: the eval rows have no prompt to answer, as plain texts have none. Remove it.")
        if any(name.startswith("llmft.metrics:tool_") for name in recipe.eval_metrics):
            _require_readable_calls(dialogues)
        rewarder = Rewarder(
            functions,
            weights=dict.fromkeys(recipe.eval_metrics, 1.0),
            environment=None,
            columns=list(columns),
            total_steps=step,
            dialogues=dialogues,
            channel=channel,
            noun="metric",
        )
        if rollouts is None:
            decoding = Decoding(prompt_format.stops(tokenizer), max(2 * longest, _FEWEST_NEW_TOKENS), positions)
            player = Player(dialogues, channel)
            rollouts = Rollouts(player, rewarder, tokenizer, decoding, samples_per_prompt=1, most_at_once=_AT_ONCE)
        most_tokens = recipe.eval_max_new_tokens or rollouts.decoding.max_new_tokens
        rollouts = replace(rollouts, rewarder=rewarder, decoding=replace(rollouts.decoding, max_new_tokens=most_tokens))

        def try_them() -> None:
            try:
                try_rewards(rollouts.on_one_rank(), first, step)
            except TaskFailure as failure:
                raise RecipeError(f"{_KEY}: {failure}") from None

        on_first_rank(channel, try_them)
        return cls(rollouts)

    def answer(
        self,
        sampler: Sampler | Ask,
        examples: ExampleSet,
        indices: Sequence[int],
        step: int,
        advance: Callable[[int], object] = int,
    ) -> list[Turn]:
        """Asks and judges these examples' questions. `advance` is told how many more examples are done. Collective."""
        questions = questions_in(examples, indices, self.rollouts.player.dialogues)
        turns: list[Turn] = []
        done = 0
        while part := list(islice(questions, _AT_ONCE)):
            groups = [_group_of(examples, question, f"in the evaluation after step {step}") for question in part]
            if isinstance(sampler, Sampler):
                judged = self.rollouts.judge_greedily(sampler, groups, step)
                replies = [
                    Reply(episode.messages[0], "\n".join(episode.texts), episode.is_cut_off)
                    for episode in episodes_of(groups)
                ]
            else:
                replies = self._ask(sampler, groups)
                judged = self.rollouts.judge(groups, step)
            turns += map(self._turn, part, replies, judged)
            advance(part[-1].index + 1 - done)
            done = part[-1].index + 1
        return turns

    def _ask(self, ask: Ask, groups: list[Group]) -> list[Reply]:
        """Only the first rank asks. The replies are put into the groups' episodes, as if they had been sampled."""
        rollouts = self.rollouts
        rollouts.player.start(groups, rollouts.decoding)
        episodes = episodes_of(groups)
        asked = on_first_rank(rollouts.player.channel, lambda: ask(episodes, rollouts.decoding.max_new_tokens))
        replies = [Reply(*fields) for fields in asked]
        for episode, reply in zip(episodes, replies, strict=True):
            episode.messages.append(reply.message)
            episode.texts.append(reply.text)
            episode.forks[0].add_given(rollouts.tokenizer(reply.text, add_special_tokens=False)["input_ids"])
        return replies

    def _turn(self, question: Question, reply: Reply, judged: RewardedGroup) -> Turn:
        metrics = {name: value for name, (value,) in judged.rewards.by_name.items()}
        for name, (value,) in judged.rewards.columns.items():
            if isinstance(value, int | float) and np.isfinite(value):
                metrics.setdefault(name, float(value))
        # The prompt's values, with their conversation, are not needed again.
        return Turn(question._replace(row=Example(question.row.sequences)), reply, metrics)


def _require_readable_calls(dialogues: Dialogues) -> None:
    if not dialogues.parser.reads_tool_calls:
        raise RecipeError(f"{_KEY}: {NO_READABLE_CALLS} Set tokenizer.chat_template, or write your own metric.")


def _group_of(examples: ExampleSet, question: Question, when: str) -> Group:
    return Group.for_evaluation(question.row, question.index, examples.place(question.index), when)


def questions_in(examples: ExampleSet, indices: Sequence[int], dialogues: Dialogues) -> Iterator[Question]:
    """Yields a question for each learned answer. A pair gives its chosen one, and a row labelled false gives none."""
    for index in indices:
        tokens = examples[index][0]
        values = examples.values(index)
        if "prompt" in values:
            yield Question(index, Example((tokens,), values), [])
            continue
        if not values.get("label", True):
            continue
        derived = values.get(DERIVED, {})
        for message, start, stop, prompt_checksum in derived.get("turns", ()):
            # The turns are those of the whole row, of which this example may be one piece.
            if start < len(tokens.ids) and tokens.is_target[start] and checksum(tokens.ids[:start]) == prompt_checksum:
                prompt = tokens.up_to(start + 1)
                asking = Tokens(prompt.ids, np.arange(start + 1) == start, images=prompt.images)
                answer_ids = tokens.ids[start:stop].tolist()
                yield Question(index, Example((asking,), _values_of(derived, message, dialogues)), answer_ids)


def _values_of(derived: dict[str, Any], at: int, dialogues: Dialogues) -> dict[str, Any]:
    """Returns the values that a row would have if it were this message's prompt, with the message as its answer."""
    if "conversation" not in derived:
        return {
            "prompt": derived["prompt"],
            "columns": derived["columns"] | {"response": derived["answer"]},
            DERIVED: {},
        }
    conversation = derived["conversation"]
    messages = conversation["messages"]
    of_turn = {"conversation": conversation | {"messages": messages[: at + 1]}}
    if conversation["tools"] or any(map(_has_calls, messages)):
        of_turn["reference"] = [_with_parsed_calls(messages[at], dialogues)]
    is_text = derived["prompt"] is not None and at == len(messages) - 1
    prompt = derived["prompt"] if is_text else list(map(with_parts, messages[:at]))
    return {"prompt": prompt, "columns": derived["columns"] | {"response": messages[at]["content"]}, DERIVED: of_turn}


def _has_calls(message: Message) -> bool:
    return message["role"] == "assistant" and ("tool_calls" in message or "<tool_call>" in message["content"])


def _with_parsed_calls(message: Message, dialogues: Dialogues) -> Message:
    """Some data sets write a call into the answer's text, as the model would."""
    if "tool_calls" in message:
        return message
    parsed = dialogues.parser.parse("", message["content"])
    return parsed.as_message() if parsed.tool_calls else message

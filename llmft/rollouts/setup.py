"""Builds what makes a run's rollouts, and tries it on the data. Both happen before any weights load."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from llmft.config.environment import Unresolved, leaves, resolve_the_rest
from llmft.config.recipe import Recipe
from llmft.data.chat.answers import NO_READABLE_CALLS
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.images.processor import ImageProcessor
from llmft.data.prompt_format import PromptFormat
from llmft.data.readers.rows import BadRow, excerpt
from llmft.data.store.example_set import ExampleSet
from llmft.data.store.example_source import ExampleSource
from llmft.distributed.agreement import on_every_rank, on_first_rank
from llmft.distributed.device import compute_dtype
from llmft.distributed.topology import Topology
from llmft.engine.sampling import Decoding, Generation
from llmft.errors import DataError, RecipeError, TaskFailure
from llmft.io import console
from llmft.objectives.base import Agent, Sampling
from llmft.rewards import right_answers
from llmft.rewards.math_checker import is_same_value
from llmft.rollouts.collector import Rollouts
from llmft.rollouts.dialogues import Dialogues
from llmft.rollouts.player import Group, Player
from llmft.rollouts.reward_functions import RewardFunction
from llmft.rollouts.reward_model import RewardModel
from llmft.rollouts.rewarder import Rewarded, Rewarder, column_names, columns_of
from llmft.rollouts.tools import Result, name_of
from llmft.rollouts.world import ClassWorld, World
from llmft.types.examples import DERIVED

_TEMPLATE_WITH_TOOLS = "Set tokenizer.chat_template to chatml-tools, or to a Jinja file that has them."
_ROWS_SHOWN = 3
_LOCAL_SPELLING = re.compile(r"\(\d+(\.\d+)?\)|[\d.,]+-|-?\d{1,3}((\.\d{3})+,\d+|(\.\d{3}){2,}|(\s\d{3})+,\d+)")
"""Negative numbers as accountants write them, and thousands with points or before a decimal comma."""


def make_rollouts(
    recipe: Recipe,
    tokenizer: HfTokenizer,
    processor: ImageProcessor | None,
    prompt_format: PromptFormat,
    decoding: Decoding,
    sets: Sequence[ExampleSet],
    total_steps: int,
    topology: Topology,
) -> Rollouts:
    """Imports the user's code, or connects to the environment. `sets` are all data that may be played. Collective."""
    sampling = recipe.objective.sampling
    assert sampling is not None
    channel = topology.channel
    functions = [_reward_function(name, recipe, topology) for name in sampling.rewards]
    worlds: list[World] = []  # `on_every_rank` shares any rank's error, but can return only JSON.
    if agent := sampling.agent:
        on_every_rank(channel, lambda: worlds.append(_make_world(agent, recipe.dist_timeout)))
    world = worlds[0] if worlds else None
    environment = world.reward_name if world else None
    if world and not (functions or environment):
        raise RecipeError("objective.rewards is required, since the environment has no method get_reward.")
    dialogues = Dialogues(tokenizer, processor, prompt_format)
    return Rollouts(
        Player(dialogues, channel, sampling.agent, world),
        Rewarder(functions, sampling.rewards, environment, column_names(sets), total_steps, dialogues, channel),
        tokenizer,
        decoding,
        sampling.per_prompt,
        most_at_once=recipe.global_train_batch_size * sampling.per_prompt,
        private_texts=private_texts(recipe),
    )


def _reward_function(name: str, recipe: Recipe, topology: Topology) -> RewardFunction:
    if ":" in name:
        return RewardFunction(name, recipe.dist_timeout)
    dtype = compute_dtype(recipe.precision, topology.device)
    model = RewardModel(name, recipe.model.use_auth_token, topology.device, dtype)
    return RewardFunction(name, recipe.dist_timeout, model=model)


def _make_world(agent: Agent, patience: float) -> World:
    timeout = min(agent.tool_timeout, patience)
    if agent.environment is None:
        return World(agent.tools, timeout, patience)
    if agent.environment.startswith(("ws://", "wss://")):
        from llmft.rollouts.openenv import OpenEnvWorld  # its clients take a while to import

        return OpenEnvWorld(agent.environment, agent.tools, timeout, patience)
    if "://" in agent.environment:
        raise RecipeError("objective.environment: the address of an OpenEnv server starts with ws:// or wss://.")
    return ClassWorld(agent.environment, agent.tools, timeout, patience)


def private_texts(recipe: Recipe) -> dict[str, str]:
    """Returns the parts of prompts that come from environment variables, each with its expression."""
    texts = {}
    for key, written in leaves(resolve_the_rest(recipe.written)):
        value = recipe.stated.get(key)
        is_in_prompts = re.search(r"\.(system|chat_template_kwargs)\b", key)
        if is_in_prompts and isinstance(written, Unresolved) and isinstance(value, str) and value.strip():
            texts[value.strip()] = str(written)
    return texts


def check_rollouts(rollouts: Rollouts, recipe: Recipe, sets: Sequence[ExampleSet], step: int) -> None:
    """Refuses rewards, tools or rows that would fail in a step. The first of `sets` gives a row to try. Collective."""
    sampling = recipe.objective.sampling
    assert sampling is not None

    def check() -> None:
        loaders = (recipe.train_loader, *recipe.eval_loader)
        may_skip = any(source.skip_bad_rows for loader in loaders for source in loader.dataset.sources)
        for examples in sets:
            _check_answers(sampling, examples, may_skip)
        alone = rollouts.on_one_rank()
        if world := alone.player.world:
            _check_agent(alone, world, sets)
            steps_at_once = 1 + (sampling.server.max_staleness if sampling.server else 0)
            world.check_capacity(alone.most_at_once * steps_at_once)
        try:
            # An agent is tried on the longest row, which shows whether there is still room after the tools are added.
            index = int(np.argmax(sets[0].lengths)) if world else 0
            (group,) = alone.groups(ExampleSource(sets[0], "", has_reference=False), [index], step, seed=0)
            try_rewards(alone, replace(group, when="in a trial before step 1"), step)
        except TaskFailure as failure:
            raise RecipeError(f"objective: {failure}") from None

    if sampling.is_rewarded:
        on_first_rank(rollouts.player.channel, check)


def _check_answers(sampling: Sampling, examples: ExampleSet, may_skip: bool) -> None:
    """Looks for each row's right answer as the built-in rewards will."""
    for name in ("llmft.rewards:final_number", "llmft.rewards:exact_match"):
        if name not in sampling.rewards:
            continue
        faults = [
            f"{examples.place(index)}: {fault}"
            for index in range(len(examples))
            if (fault := _fault_in_answer(columns_of(examples.values(index)), name.endswith("final_number")))
        ]
        total = len(examples)
        if faults and may_skip and len(faults) < total:
            console.notice(f"{name} does not apply to {len(faults):,} of {total:,} rows. The first is {faults[0]}")
        elif faults:
            skipping = " To give such rows no reward, set its skip_bad_rows." if len(faults) < total else ""
            raise DataError(
                "\n".join(faults[:_ROWS_SHOWN]) + f"\n{name} cannot judge {len(faults):,} of {total:,} rows. Name the "
                f"column of the answers in train_loader.dataset, as in `columns: {{response: info.answer}}`.{skipping}"
            )


def _fault_in_answer(columns: dict[str, object], needs_a_number: bool) -> str | None:
    if not (answers := right_answers.accepted(columns)):
        if right_answers.NAMED_ANSWER in columns:
            return "the column that columns.response names is empty."
        return f"the row has no answer in a column named {', '.join(right_answers.COLUMNS)}."
    if not needs_a_number:
        return None
    numbers = right_answers.numbers_among(answers)
    if local := next(filter(_LOCAL_SPELLING.fullmatch, map(str.strip, numbers)), None):
        return f"the answer {excerpt(local)} would be misread. Write numbers as in -1234.5."
    # math-verify takes milliseconds for each formula, so it is asked only about those that have no digit.
    if any(re.search(r"\d", number) or is_same_value(number, "") is not None for number in numbers):
        return None
    kind = "is an object, which is not searched for a" if isinstance(answers[0], dict) else "has no"
    return f"the answer {excerpt(right_answers.as_text(answers[0]))} {kind} number."


def _check_agent(rollouts: Rollouts, world: World, sets: Sequence[ExampleSet]) -> None:
    """Checks that every row is a chat, and that the template has a place for tools, calls and results."""
    for examples in sets:
        for index in range(len(examples)):
            if "conversation" not in examples.values(index)[DERIVED]:
                raise DataError(
                    f"{examples.place(index)}: tools and environments need a prompt that goes through the chat "
                    "template. Give it as messages, or as a text that is not templated, without `chat: false`."
                )
    if not world.schemas:
        return
    dialogues = rollouts.player.dialogues
    if not (dialogues.parser.reads_tool_calls and dialogues.template.lists_tools):
        raise RecipeError(f"objective.tools: {NO_READABLE_CALLS} {_TEMPLATE_WITH_TOOLS}")
    name = name_of(world.schemas[0])
    try:
        episode = dialogues.start(ExampleSource(sets[0], "", has_reference=False).take([0])[0], world.schemas)
        episode.messages.append(
            {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": {}}}]}
        )
        episode.texts.append("")
        dialogues.add_results(episode, [Result("probeResult", name)], most_tokens=100, room=2**31)
    except BadRow as fault:
        raise RecipeError(f"objective.tools: {fault}") from None
    if "probeResult" not in rollouts.tokenizer.decode(episode.forks[-1].all_ids):
        raise RecipeError(f"objective.tools: the chat template leaves out tools' results. {_TEMPLATE_WITH_TOOLS}")


def try_rewards(rollouts: Rollouts, group: Group, step: int) -> None:
    """Calls every reward on the group, with the row's right answer, or else a number, as its completions."""
    try:
        rollouts.player.start([group], rollouts.decoding)
        _add_trial_answers(rollouts, group)
        rollouts.player.finish([group])
        arguments = rollouts.rewarder.arguments(group, step, Rewarded([], {}, {}, {}))
        for function in rollouts.rewarder.functions:
            function.check_signature(arguments)
        rollouts.rewarder.reward([group], step)
    finally:
        rollouts.player.close([group])


def _add_trial_answers(rollouts: Rollouts, group: Group) -> None:
    answers = right_answers.accepted(columns_of(group.row.values))
    text = (right_answers.as_text(answers[0]) if answers else "") or "1"
    ids = [*rollouts.tokenizer(text, add_special_tokens=False)["input_ids"], rollouts.decoding.stop_token_ids[0]]
    for episode in group.episodes:
        rollouts.player.dialogues.add_answer(episode, Generation(ids, [0.0] * len(ids), "stop"))

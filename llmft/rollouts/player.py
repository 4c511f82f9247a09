"""Plays rollouts turn by turn: all answers of a turn are sampled together, and then all of their tools run at once.

Every rank follows every rollout. The ranks take the groups in turn to run their tools, and exchange the results.
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import wait
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, groupby
from typing import Any, TypeVar

from llmft.data.readers.rows import BadRow
from llmft.distributed.agreement import on_every_rank
from llmft.distributed.topology import Channel
from llmft.engine.sampling import Decoding, Generation, KeptCache, Request
from llmft.errors import TaskFailure
from llmft.io.user_code import calling
from llmft.model.loading.initial_values import seed_of
from llmft.objectives.base import Agent
from llmft.rollouts.concurrency import on_the_loop
from llmft.rollouts.dialogues import Dialogues
from llmft.rollouts.episode import Episode
from llmft.rollouts.tools import Result
from llmft.rollouts.world import MOST_CALLS, Session, World
from llmft.types.examples import Example

T = TypeVar("T")
Rounds = Generator[list[Request], list[list[Generation]], T]
"""Work that needs samples. It yields requests, is sent their samples, and in the end returns its result.

So one caller can give the requests of several tasks to the sampler together, and another can send them to a server.
"""


def run_rounds(rounds: Rounds[T], sample: Callable[[list[Request]], list[list[Generation]]]) -> T:
    try:
        requests = next(rounds)
        while True:
            requests = rounds.send(sample(requests))
    except StopIteration as end:
        result: T = end.value
        return result


@dataclass
class Group:
    """One prompt's row, with its rollouts."""

    row: Example
    index: int
    """The row's index in its data set."""
    place: str
    """The row's file and line."""
    when: str
    """When the group is played, for an error's message, as in `at step 3`."""
    seeds: list[int]
    """The seed of each rollout's sampling."""
    environment_seed: int
    episodes: list[Episode] = field(default_factory=list)

    @classmethod
    def for_evaluation(cls, row: Example, index: int, place: str, when: str) -> "Group":
        """Returns a group of one greedy rollout, whose environment starts alike in every evaluation."""
        return cls(row, index, place, when, seeds=[0], environment_seed=seed_of(index))


@dataclass(frozen=True)
class Player:
    dialogues: Dialogues
    channel: Channel
    agent: Agent | None = None
    world: World | None = None

    def play(self, groups: Sequence[Group], decoding: Decoding, adapter: int) -> Rounds[None]:
        """Fills in the groups' episodes. Call `close` once they have their rewards. Collective."""
        self.start(groups, decoding)
        # The rollouts that get another turn, each with that turn's seed.
        running = {episode: seed for group in groups for episode, seed in zip(group.episodes, group.seeds, strict=True)}
        while running:
            by_group = (self._requests(group, running, decoding, adapter) for group in groups)
            samples = yield [request for requests in by_group for request in requests]
            for episode, generation in zip(running, chain.from_iterable(samples), strict=True):
                self.dialogues.add_answer(episode, generation)
            going_on = self._reply(groups, list(running), decoding) if self.world else []
            for episode in running.keys() - going_on:
                episode.cache = KeptCache()  # This frees the keys and values of a rollout that has ended.
            running = {episode: seed_of(running[episode]) for episode in going_on}
        self.finish(groups)

    def start(self, groups: Sequence[Group], decoding: Decoding) -> None:
        """Gives each group its episodes, with their prompts. Collective."""
        if self.world is None:
            for group in groups:
                group.episodes = [self.dialogues.start(group.row) for _ in group.seeds]
            return
        # An agent's prompt includes its environment's first observation. Until then, blank episodes hold the sessions.
        for index, group in enumerate(groups):
            is_on_this_rank = index % self.channel.size == self.channel.rank
            sessions = [self.world.session() if is_on_this_rank else None for _ in group.seeds]
            group.episodes = [Episode([], None, None, session=session) for session in sessions]

        def reset(group: Group, episode: Episode, session: Session) -> Coroutine[Any, Any, str | None]:
            row = {"prompt": group.row.values["prompt"], **group.row.values["columns"]}
            return session.start(row, group.environment_seed)

        observations = self._in_sessions(groups, episodes_of(groups), reset)
        for group in groups:
            for at, blank in enumerate(group.episodes):
                try:
                    episode = self.dialogues.start(group.row, self.world.schemas, observations[blank])
                except BadRow as fault:
                    raise TaskFailure(f"{group.place} cannot be given the tools: {fault}") from None
                episode.session = blank.session
                group.episodes[at] = episode
                if not decoding.room_after(length := len(episode.forks[0].prompt)):
                    raise TaskFailure(
                        f"with the tools and the environment's observation, {group.place} has {length:,} tokens, which "
                        "leaves no room for an answer. Raise max_seq_len."
                    )

    def finish(self, groups: Sequence[Group]) -> None:
        """Asks each rollout's environment for its reward. Collective."""

        async def get_reward(group: Group, episode: Episode, session: Session) -> None:
            episode.environment_reward = await session.finish()

        if self.world:
            self._in_sessions(groups, episodes_of(groups), get_reward)

    def close(self, groups: Sequence[Group]) -> None:
        """Gives back the environments. It waits for no other rank, so it is safe after any error."""
        closing = [on_the_loop(episode.session.close()) for episode in episodes_of(groups) if episode.session]
        wait(closing, timeout=5)

    def _requests(self, group: Group, running: dict[Episode, int], decoding: Decoding, adapter: int) -> list[Request]:
        """Rollouts that have not yet begun share a request if they have the same prompt, which then runs only once."""

        def shared_by(episode: Episode) -> object:
            return episode if episode.turns else episode.forks[0].prompt

        requests = []
        for _, same in groupby(filter(running.__contains__, group.episodes), shared_by):
            episodes = list(same)
            first = episodes[0]
            left = replace(decoding, max_new_tokens=decoding.max_new_tokens - first.sampled_tokens)
            kept = [episode.cache for episode in episodes] if self.agent and self.agent.max_turns > 1 else []
            seeds = [running[episode] for episode in episodes]
            fork = first.forks[-1]
            requests.append(Request(fork.all_ids, left, seeds, adapter, kept=kept, images=fork.images))
        return requests

    def _reply(self, groups: Sequence[Group], answered: list[Episode], decoding: Decoding) -> list[Episode]:
        """Runs the answers' calls, and returns the rollouts that get another turn."""
        assert self.agent and self.world

        async def respond(group: Group, episode: Episode, session: Session) -> dict[str, Any]:
            return asdict(await session.respond(episode.messages[-1]))

        is_last_turn = answered[0].turns == self.agent.max_turns
        if is_last_turn and not self.world.has_state:
            return []
        going_on = []
        whole_answers = [episode for episode in answered if not episode.is_cut_off]
        for episode, reply in self._in_sessions(groups, whole_answers, respond).items():
            results = [Result(**fields) for fields in reply["results"]]
            episode.tool_calls += len(results)
            is_over = is_last_turn or reply["is_done"] or not results
            episode.is_cut_off = not is_over and episode.sampled_tokens == decoding.max_new_tokens
            if is_over or episode.is_cut_off:
                episode.errors += [result.text for result in results if result.is_error]
                continue
            try:
                room = decoding.max_total_tokens or sys.maxsize
                self.dialogues.add_results(episode, results, self.agent.max_result_tokens, room)
            except BadRow as fault:  # one odd sample must not end the run, which would sample it again after a resume
                episode.errors.append(Result.error(str(fault), None).text)
                continue
            if not episode.is_cut_off:
                going_on.append(episode)
        return going_on

    def _in_sessions(
        self,
        groups: Sequence[Group],
        episodes: list[Episode],
        work: Callable[[Group, Episode, Session], Coroutine[Any, Any, Any]],
    ) -> dict[Episode, Any]:
        """Does the work for all of these rollouts at once, each on its own rank. Every rank gets all results."""
        assert self.world is not None
        group_of = {episode: group for group in groups for episode in group.episodes}
        # Each call has its own limit. This one is for async code that blocks the loop, and so stops those clocks too.
        limit = self.world.patience + MOST_CALLS * self.world.timeout

        async def for_one(index: int, episode: Episode, session: Session) -> tuple[int, Any]:
            group = group_of[episode]
            try:
                return index, await work(group, episode, session)
            except TaskFailure as failure:
                raise TaskFailure(f"{failure}, for {group.place} {group.when}.") from None

        async def for_all() -> list[tuple[int, Any]]:
            runs = [
                for_one(index, episode, episode.session) for index, episode in enumerate(episodes) if episode.session
            ]
            return await asyncio.gather(*runs)

        def on_this_rank() -> list[tuple[int, Any]]:
            with calling(_unless_blocked):
                return on_the_loop(for_all()).result(limit)

        results = dict(pair for of_rank in on_every_rank(self.channel, on_this_rank) for pair in of_rank)
        return {episode: results[index] for index, episode in enumerate(episodes)}


def episodes_of(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _unless_blocked(error: BaseException) -> BaseException:
    if not isinstance(error, TimeoutError):
        return error
    return TaskFailure(
        "an async tool has blocked the event loop. Write a tool that blocks with `def`, not `async def`."
    )

"""`llmft eval` for a run with rewards: the mean reward of the model's greedy answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmft.config.recipe import Recipe
from llmft.data.store import ExampleSet
from llmft.engine import Engine
from llmft.engine.decoding import Limits
from llmft.engine.sampling import Request, Sample
from llmft.inference.metrics import with_progress
from llmft.inference.model_source import ModelSource
from llmft.model.probing.tiny_model import quietly
from llmft.training.example_source import ExampleSource
from llmft.training.reward_functions import RewardFunction
from llmft.training.rollouts import Rollouts

_PROMPTS_AT_ONCE = 32


@dataclass(frozen=True)
class _Greedy:
    """A sampler around a model that transformers has loaded."""

    engine: Engine

    def sample(self, requests: Sequence[Request], limits: Limits, temperature: float) -> list[list[Sample]]:
        rooms = [limits.room_after(len(request.prompt)) for request in requests]
        with quietly():
            answers = self.engine.generate(
                [request.prompt for request in requests], Limits(limits.stop_token_ids, max(rooms))
            )
        ended = ([*answer, limits.stop_token_ids[0]][:room] for answer, room in zip(answers, rooms, strict=True))
        return [[Sample(ids, [])] for ids in ended]


def mean_reward(
    engine: Engine, source: ModelSource, recipe: Recipe, prompts: ExampleSet, name: str
) -> dict[str, float]:
    sampling, rows = recipe.objective.sampling, ExampleSource(prompts, "eval", has_reference=False)
    assert sampling is not None
    limits = Limits(
        source.stops, sampling.max_new_tokens, max(map(recipe.seq_len_of, (recipe.train_loader, *recipe.eval_loader)))
    )
    functions = [RewardFunction(own, recipe.dist_timeout) for own in sampling.rewards]
    rollouts = Rollouts(_Greedy(engine), engine.topology.channel, sampling, limits, source.tokenizer, functions, 0)
    indices, rewards = range(len(prompts))[: recipe.most_eval_examples], []
    for start in with_progress(indices[::_PROMPTS_AT_ONCE], f"{name}: generating"):
        rollout = rollouts.roll_out(rows, indices[start : start + _PROMPTS_AT_ONCE], step=0, seed=None)
        rewards += [example.values["reward"] for example in rollout.examples]
    return {"reward": float(np.mean(rewards))}

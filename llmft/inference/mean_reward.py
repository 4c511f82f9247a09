"""`llmft eval` for a run with rewards: the mean reward of the model's greedy answers."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from llmft.config.recipe import Recipe
from llmft.data.store import ExampleSet
from llmft.engine.decoding import Limits
from llmft.engine.sampling import Request, Sample
from llmft.inference.loaded_model import PROMPTS_AT_ONCE, LoadedModel
from llmft.inference.metrics import Measured
from llmft.inference.model_source import ModelSource
from llmft.inference.progress import showing_progress
from llmft.topology import Channel
from llmft.training.example_source import ExampleSource
from llmft.training.reward_functions import RewardFunction
from llmft.training.rewarding import Rewarder, column_names
from llmft.training.rollouts import Rollouts


@dataclass(frozen=True)
class _Greedy:
    """A sampler around a model that transformers has loaded."""

    model: LoadedModel

    def sample(self, requests: Sequence[Request], limits: Limits, temperature: float) -> list[list[Sample]]:
        rooms = [limits.room_after(len(request.prompt)) for request in requests]
        answers = self.model.answer([request.prompt for request in requests], max(rooms))
        ended = ([*answer, limits.stop_token_ids[0]][:room] for answer, room in zip(answers, rooms, strict=True))
        return [[Sample(ids, [])] for ids in ended]


def mean_reward(model: LoadedModel, source: ModelSource, recipe: Recipe, prompts: ExampleSet, name: str) -> Measured:
    sampling, rows = recipe.objective.sampling, ExampleSource(prompts, "eval", has_reference=False)
    assert sampling is not None
    most_tokens = recipe.length_limit_of(recipe.train_loader, *recipe.eval_loader)
    step = source.checkpoint.progress.step if source.checkpoint else 1  # to a reward, the run ends here
    functions = [RewardFunction(own, recipe.dist_timeout) for own in sampling.rewards]
    rewarder = Rewarder(functions, sampling.rewards, column_names([prompts]), step, Channel())
    limits = Limits(source.stops, sampling.max_new_tokens, most_tokens)
    rollouts = Rollouts(_Greedy(model), sampling, limits, source.tokenizer, rewarder)
    indices, lines = range(len(prompts))[: recipe.most_eval_examples], []
    with showing_progress(f"{name}, answering", len(indices)) as advance:
        for start in indices[::PROMPTS_AT_ONCE]:
            part = indices[start : start + PROMPTS_AT_ONCE]
            lines += rollouts.roll_out(rows, part, step, seed=None).lines
            advance(len(part))
    each = [
        {
            "reward": line["reward"],
            "prediction": line["completion"],
            "prompt": source.tokenizer.decode(line["prompt_ids"]),
        }
        for line in lines
    ]
    rewards = [own["reward"] for own in each if own["reward"] is not None]
    return Measured({"reward": statistics.fmean(rewards) if rewards else math.nan}, each)

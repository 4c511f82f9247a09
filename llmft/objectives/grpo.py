"""Group relative policy optimisation (Shao et al., 2024): sample, score, and take one step.

With one step for each batch of samples, the policy is the one that sampled, so there is no ratio to clip.
"""

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from llmft.objectives.base import Objective, RowKind, Sampling, Scoring
from llmft.types.section import Count, Integer, NonNegative, Number, Positive, Text

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.examples import Example
    from llmft.types.scores import Scores

_SMALLEST_SPREAD = 1e-4


def _with_weights(rewards: Any) -> Any:
    """From one name, a list of names or of `name: weight`, or a map of weights."""
    weights: dict[Any, Any] = {}
    for item in rewards if isinstance(rewards, list | tuple) else [rewards]:
        for name, weight in item.items() if isinstance(item, dict) else [(item, 1.0)]:
            if not (isinstance(name, str) and all(name.partition(":"))):
                raise ValueError(
                    f"{name!r} is not module:function. Write a name such as llmft.rewards:exact_match, and give it a "
                    "weight as in {llmft.rewards:exact_match: 0.5}"
                )
            if name in weights:
                raise ValueError(f"{name} is listed twice; give it a weight instead")
            weights[name] = weight
    return weights


_AS_WRITTEN = str | list[str | dict[str, float]] | dict[str, float]
Rewards = Annotated[
    dict[Text, Number], Field(min_length=1), BeforeValidator(_with_weights, json_schema_input_type=_AS_WRITTEN)
]


class Grpo(Objective):
    name: Literal["grpo"] = "grpo"
    """Reinforcement learning from reward functions."""
    rewards: Rewards
    """A list of `module:function`, whose rewards are summed, or a map from each to its weight."""
    samples_per_prompt: Annotated[Integer, Field(ge=2)] = 8
    """The size of a group. `global_train_batch_size` counts prompts."""
    max_new_tokens: Count = 256
    """The longest sample."""
    temperature: Positive = 1.0
    """Of the distribution that is sampled, and trained."""
    beta: NonNegative = 0.0
    """The weight of a KL term against the weights of step 0."""

    rows = RowKind.PROMPT
    learning_rate = 1e-6
    eval_metrics = ("loss", "reward")
    uses_dropout = False  # the samples come from the model without it

    @property
    def train_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("loss", "kl") if self.beta else ("loss",)

    @property
    def uses_start_weights(self) -> bool:  # type: ignore[override]
        return self.beta > 0

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.samples_per_prompt, self.max_new_tokens, self.temperature, self.rewards)

    def annotate(self, examples: "Sequence[Example]", policy: Scoring) -> list[dict[str, Any]]:
        """A group's samples follow each other."""
        values: list[dict[str, Any]] = []
        for start in range(0, len(examples), self.samples_per_prompt):
            rewards = [example.values["reward"] for example in examples[start : start + self.samples_per_prompt]]
            values += [{"advantage": advantage} for advantage in _advantages(rewards)]
        if self.beta:
            scores = policy.score_at_start(examples)
            for own, reference in zip(values, scores.by_sequence(scores.log_probs.cpu()), strict=True):
                own["reference"] = reference.numpy()
        return values

    def weight(self, examples: "Sequence[Example]") -> float:
        return sum(example.target_count for example in examples)

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        loss = -(scores.value("advantage") * scores.sequence_log_probs[:, 0]).sum()
        if not self.beta:
            return {"loss": loss}
        gaps = (scores.target_values("reference") - scores.log_probs).double()
        kl = (gaps.expm1() - gaps).sum()  # Schulman's estimate, which is never negative
        return {"loss": loss + self.beta * kl, "kl": kl}


def _advantages(rewards: list[float | None]) -> list[float]:
    """A sample that no reward applies to is neither better nor worse than the others."""
    given = [reward for reward in rewards if reward is not None]
    if len(given) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.mean(given), statistics.stdev(given) + _SMALLEST_SPREAD
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]

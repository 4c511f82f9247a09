"""Group relative policy optimisation (Shao et al., 2024): sample answers, reward them, and take one step.

Each batch of samples is used for one step only, so the policy is the one that sampled, and there is no ratio to clip.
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

_SMALLEST_SPREAD = 1e-4  # added to a group's standard deviation, which is 0 if its rewards are all equal


def _with_weights(rewards: Any) -> Any:
    """Reads `rewards` as a map of weights. It may be one name, a list of names or of `name: weight`, or a map."""
    weights: dict[Any, Any] = {}
    items = rewards if isinstance(rewards, list | tuple) else [rewards]
    for item in items:
        pairs = item.items() if isinstance(item, dict) else [(item, 1.0)]
        for name, weight in pairs:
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
    uses_dropout = False  # the samples are drawn without dropout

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
        """Gives each sample its advantage within its group. A group's samples are consecutive in `examples`."""
        values: list[dict[str, Any]] = []
        for start in range(0, len(examples), self.samples_per_prompt):
            rewards = [example.values["reward"] for example in examples[start : start + self.samples_per_prompt]]
            values += [{"advantage": advantage} for advantage in _advantages(rewards)]
        if self.beta:
            scores = policy.score_at_start(examples)
            for example_values, reference in zip(values, scores.by_sequence(scores.log_probs.cpu()), strict=True):
                example_values["reference"] = reference.numpy()
        return values

    def weight(self, examples: "Sequence[Example]") -> float:
        return sum(example.target_count for example in examples)

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        loss = -(scores.value("advantage") * scores.sequence_log_probs[:, 0]).sum()
        if not self.beta:
            return {"loss": loss}
        gaps = (scores.target_values("reference") - scores.log_probs).double()
        kl = (gaps.expm1() - gaps).sum()  # Schulman's estimator of the KL, which is never negative
        return {"loss": loss + self.beta * kl, "kl": kl}


def _advantages(rewards: list[float | None]) -> list[float]:
    """Standardises a group's rewards. A sample that no reward applies to is neither better nor worse than the rest."""
    given = [reward for reward in rewards if reward is not None]
    if len(given) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(given)
    spread = statistics.stdev(given) + _SMALLEST_SPREAD
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]

"""Group relative policy optimisation (Shao et al., 2024): sample answers, reward them, and learn the better ones.

The variants have the keys, the losses and the gradients that they have in TRL's `GRPOTrainer`.
"""

import os
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from llmft.objectives.base import Agent, Objective, RowKind, Sampling, Scoring, Server
from llmft.types.section import Count, Integer, NonNegative, Number, Positive, Text, Texts

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.examples import Example
    from llmft.types.scores import Scores

_SMALLEST_SPREAD = 1e-4  # added to a group's standard deviation, which is 0 if its rewards are all equal
_CISPO_LARGEST_RATIO = 5.0  # as in TRL


def _with_weights(rewards: Any) -> Any:
    """Reads `rewards` as a map of weights. It may be one name, a list of names or of `name: weight`, or a map."""
    weights: dict[Any, Any] = {}
    items = rewards if isinstance(rewards, list | tuple) else [rewards]
    for item in items:
        pairs = item.items() if isinstance(item, dict) else [(item, 1.0)]
        for name, weight in pairs:
            is_model = isinstance(name, str) and ":" not in name and ("/" in name or os.path.isdir(name))
            if not (is_model or (isinstance(name, str) and all(name.partition(":")))):
                raise ValueError(
                    f"{name!r} is not module:function, or a reward model's folder. Write a name such as "
                    "llmft.rewards:exact_match, and give it a weight as in {llmft.rewards:exact_match: 0.5}"
                )
            if name in weights:
                raise ValueError(f"{name} is listed twice; give it a weight instead")
            weights[name] = weight
    return weights


def _as_scaling(value: Any) -> Any:
    """Reads true and false as `group` and `none`, as TRL does."""
    if isinstance(value, bool):
        return "group" if value else "none"
    return value


_AS_WRITTEN = str | list[str | dict[str, float]] | dict[str, float]
Rewards = Annotated[dict[Text, Number], BeforeValidator(_with_weights, json_schema_input_type=_AS_WRITTEN)]
Scaling = Annotated[
    Literal["group", "batch", "none"],
    BeforeValidator(_as_scaling, json_schema_input_type=Literal["group", "batch", "none"] | bool),
]


class Grpo(Objective):
    name: Literal["grpo"] = "grpo"
    """Reinforcement learning from reward functions."""
    rewards: Rewards = Field(default={})
    """A list of `module:function` or of reward models, whose rewards are summed, or a map from each to its weight.
    Required, unless the `environment` gives a reward."""
    samples_per_prompt: Annotated[Integer, Field(ge=2)] = 8
    """The size of a group. `global_train_batch_size` counts prompts."""
    max_new_tokens: Count = 256
    """The most tokens that the model samples for a prompt, over all turns."""
    temperature: Positive = 1.0
    """Of the distribution that is sampled, and trained."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Sample only among the likeliest tokens that make up this share of the probability."""
    beta: NonNegative = 0.0
    """The weight of a KL term against the weights of step 0."""
    num_iterations: Count = 1
    """How many updates are made from each rollout. Each is a step."""
    epsilon: Positive = 0.2
    """A token's probability ratio is clipped at 1 - epsilon."""
    epsilon_high: Positive | None = None
    """And at 1 + this, which is `epsilon` if unset. For `cispo` it is the largest ratio, and 5 if unset."""
    loss_type: Literal["dapo", "bnpo", "grpo", "dr_grpo", "cispo"] = "dapo"
    """How the tokens' losses are clipped and averaged; see [Reinforcement learning](reinforcement.md#variants)."""
    scale_rewards: Scaling = "group"
    """Divide advantages by the standard deviation of their `group`, of the step's `batch`, or by `none`."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether each token has its own ratio, or all have their sample's geometric mean, as in GSPO."""
    mask_truncated_completions: bool = False
    """Leave samples that were cut off out of the loss."""
    skip_no_signal: bool = False
    """Sample further prompts in place of groups whose rewards are all equal."""
    tools: Texts = ()
    """Functions that the model may call, as `module:function`."""
    environment: Text | None = None
    """A class whose methods are tools, as `module:Class`, or the `ws://` address of an OpenEnv server."""
    max_turns: Count = 8
    """The most answers in a rollout with tools or an environment."""
    max_result_tokens: Count = 1024
    """The most tokens that tools may return in one turn. The model gets an error in place of more."""
    tool_timeout: Positive = 60.0
    """The seconds after which the model gets an error in place of a tool's result; at most `dist_timeout`."""
    server: Server | None = None
    """Sample from a [vLLM server](reinforcement.md#a-vllm-server): `url`, `max_staleness` and `tolerance`."""

    rows = RowKind.PROMPT
    learning_rate = 1e-6
    eval_metrics = ("loss", "reward")
    uses_dropout = False  # the samples are drawn without dropout

    @model_validator(mode="after")
    def _keys_go_together(self) -> Self:
        if not (self.rewards or self.environment):
            raise ValueError("objective.rewards is required, as in `rewards: [llmft.rewards:exact_match]`")
        if self.server and self.top_p < 1:
            raise ValueError(
                "objective.top_p must be 1 with a server, since its log-probabilities would be those within the "
                "nucleus, and could not be compared with llmft's"
            )
        return self

    @property
    def train_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("loss", "kl", "clip_share") if self.beta else ("loss", "clip_share")

    @property
    def uses_start_weights(self) -> bool:  # type: ignore[override]
        return self.beta > 0

    @property
    def sampling(self) -> Sampling:
        agent = Agent(self.tools, self.environment, self.max_turns, self.max_result_tokens, self.tool_timeout)
        return Sampling(
            self.samples_per_prompt,
            self.max_new_tokens,
            self.temperature,
            self.rewards,
            top_p=self.top_p,
            updates=self.num_iterations,
            skips_no_signal=self.skip_no_signal,
            agent=agent if self.tools or self.environment else None,
            server=self.server,
        )

    def annotate(self, examples: "Sequence[Example]", policy: Scoring) -> list[dict[str, Any]]:
        """Gives each sample its advantage, and any log-probabilities that its loss compares with.

        This is called once for a rollout, however many updates it gives. A group's samples are consecutive.
        """
        advantages = self._advantages([example.values["reward"] for example in examples])
        # Metrics are means over tokens, but the engine divides every sum by the loss's weight.
        metric_scale = self.weight(examples) / self._counted_tokens(examples)
        values: list[dict[str, Any]] = [
            {"advantage": advantage, "is_counted": self._is_counted(example), "metric_scale": metric_scale}
            for example, advantage in zip(examples, advantages, strict=True)
        ]
        scores = {}
        if self.beta:
            scores["reference"] = policy.score_at_start(examples)
        if self.num_iterations > 1 and not self.server:
            # In 16 bits the sampler's own figures differ from those of a training pass, which would blur the clipping.
            scores["log_probs"] = policy.score(examples)
        for name, step_scores in scores.items():
            for example_values, example_scores in zip(values, step_scores.by_example(), strict=True):
                example_values[name] = example_scores.log_probs.tolist()
        return values

    def _advantages(self, rewards: list[float | None]) -> list[float]:
        """A sample that no reward applies to is neither better nor worse than the rest of its group."""
        advantages = []
        divisor = _spread(rewards) if self.scale_rewards == "batch" else 1.0
        for start in range(0, len(rewards), self.samples_per_prompt):
            group = rewards[start : start + self.samples_per_prompt]
            mean = statistics.mean([reward for reward in group if reward is not None] or [0.0])
            if self.scale_rewards == "group":
                divisor = _spread(group)
            advantages += [0.0 if reward is None else (reward - mean) / divisor for reward in group]
        return advantages

    def _is_counted(self, example: "Example") -> bool:
        return not (self.mask_truncated_completions and example.values["is_cut_off"])

    def _counted_tokens(self, examples: "Sequence[Example]") -> int:
        return max(sum(example.target_count for example in examples if self._is_counted(example)), 1)

    def weight(self, examples: "Sequence[Example]") -> float:
        if self.loss_type == "grpo":
            return len(examples)
        if self.loss_type == "dr_grpo":
            return len(examples) * self.max_new_tokens
        return self._counted_tokens(examples)

    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        log_probs = scores.log_probs.double()
        # With one update from the engine's own samples, the weights that sampled are the present ones.
        is_off_policy = self.num_iterations > 1 or self.server is not None
        log_ratios = log_probs - (scores.target_values("log_probs") if is_off_policy else log_probs.detach())
        if self.importance_sampling_level == "sequence":
            log_ratios = scores.for_each_target(scores.example_means(log_ratios))
        advantages = scores.for_each_target(scores.value("advantage"))
        losses, is_clipped = self._clipped_losses(log_probs, log_ratios.exp(), advantages)
        per_token = {"clip_share": is_clipped}
        if self.beta:
            gaps = scores.target_values("reference") - log_probs
            per_token["kl"] = gaps.expm1() - gaps  # Schulman's estimator of the KL, which is never negative
            losses = losses + self.beta * per_token["kl"]

        is_counted = scores.for_each_target(scores.value("is_counted"))
        losses = losses * is_counted
        metric_weights = scores.for_each_target(scores.value("metric_scale")) * is_counted
        metrics = {name: (values * metric_weights).sum() for name, values in per_token.items()}
        return {"loss": (scores.example_means(losses) if self.loss_type == "grpo" else losses).sum(), **metrics}

    def _clipped_losses(self, log_probs: "Tensor", ratios: "Tensor", advantages: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Returns each token's loss, and whether its ratio was clipped."""
        if self.loss_type == "cispo":  # it clips a token's weight, and so never takes away its gradient
            largest = self.epsilon_high or _CISPO_LARGEST_RATIO
            return -ratios.clamp(max=largest).detach() * advantages * log_probs, (ratios > largest) & (advantages > 0)
        gains = ratios * advantages
        clipped_gains = ratios.clamp(1 - self.epsilon, 1 + (self.epsilon_high or self.epsilon)) * advantages
        return -gains.minimum(clipped_gains), clipped_gains < gains


def _spread(rewards: list[float | None]) -> float:
    given = [reward for reward in rewards if reward is not None]
    return (statistics.stdev(given) if len(given) > 1 else 0.0) + _SMALLEST_SPREAD

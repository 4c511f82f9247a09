"""The base class of the objectives, and the types through which they ask for data, samples and a teacher.

An objective is also the recipe's `objective` section, and a recipe is checked before torch is imported, which takes
seconds. So the objectives' files use the methods of tensors, or import torch inside a function.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol, Self, final

from pydantic import Field

from llmft.types.section import Integer, Positive, Section

if TYPE_CHECKING:
    from torch import Tensor

    from llmft.types.examples import Example
    from llmft.types.scores import Scores


class RowKind(Enum):
    """What a row of data must hold."""

    SINGLE = auto()
    """A prompt and its answer, a conversation, or a text."""
    PAIR = auto()
    """A prompt with a chosen and a rejected answer."""
    LABELLED = auto()
    """A prompt and its answer, with the value `label`: whether the answer is good."""
    PROMPT = auto()
    """A prompt for the model to answer, with the values `prompt` and `columns` for rewards."""
    CLASS = auto()
    """A text or a conversation to judge, with the value `label`: the name of its class."""
    RANKED = auto()
    """A pair whose two sides are each judged."""

    @property
    def sequences(self) -> int:
        return 2 if self in (RowKind.PAIR, RowKind.RANKED) else 1

    @property
    def is_judged(self) -> bool:
        """Whether a head judges each sequence whole. Its only target is then a placeholder after its last token."""
        return self in (RowKind.CLASS, RowKind.RANKED)


@dataclass(frozen=True)
class Agent:
    """What the model can act on in a rollout of several turns. The fields are `Grpo`'s keys."""

    tools: tuple[str, ...]
    environment: str | None
    max_turns: int
    max_result_tokens: int
    tool_timeout: float


class Server(Section):
    url: Annotated[str, Field(pattern=r"^https?://[^/]")]
    """The address of a vLLM server that has the base model, such as `http://localhost:8000`."""
    max_staleness: Annotated[Integer, Field(ge=0)] = 1
    """By how many steps the weights that sample a rollout may be behind. With 0, training waits for sampling."""
    tolerance: Positive = 0.1
    """The run stops if the server's log-probabilities differ from llmft's by more than this, on average."""


@dataclass(frozen=True)
class Sampling:
    """How a step's prompts become the examples that are trained on."""

    per_prompt: int
    max_new_tokens: int
    """The most tokens that the model samples in a rollout, over all of its turns."""
    temperature: float = 1.0
    """The temperature of sampling. It also applies to the log-probabilities that the objective gets."""
    rewards: Mapping[str, float] = field(default_factory=dict)
    """Each reward's weight, by `module:function` or by a model's name. An example's `reward` is the weighted sum."""
    top_p: float = 1.0
    updates: int = 1
    """How many steps train on each rollout."""
    skips_no_signal: bool = False
    agent: Agent | None = None
    server: Server | None = None

    @property
    def is_rewarded(self) -> bool:
        return bool(self.rewards or self.agent)

    @property
    def code_names(self) -> list[str]:
        """The rewards, the tools and the environment, which only the user can vouch for."""
        functions = [name for name in self.rewards if ":" in name]
        return [*functions, *([*self.agent.tools, *filter(None, [self.agent.environment])] if self.agent else [])]

    @property
    def most_added_tokens(self) -> int:
        """About the most tokens that a rollout adds to its row. The list of tools is counted as one turn's results."""
        return self.max_new_tokens + (self.agent.max_turns * self.agent.max_result_tokens if self.agent else 0)


@dataclass(frozen=True)
class Teaching:
    """Asks for a teacher. The scores then have the output `divergences`, the KL divergence at each target token."""

    teacher: str
    revision: str | None
    reverses: bool
    """Whether the divergence is the reverse KL."""


class Scoring(Protocol):
    """What an objective may ask of the model that it trains. Every rank gets the same answer."""

    @property
    def most_tokens(self) -> int:
        """The most tokens that a sequence may have."""

    def score(self, examples: "Sequence[Example]") -> "Scores":
        """Scores the examples with the current weights, without gradients or dropout."""

    def score_at_start(self, examples: "Sequence[Example]") -> "Scores":
        """Scores them with the weights of step 0. The objective must set `uses_start_weights`."""


class Objective(Section):
    """A subclass's fields are its keys in the recipe, and `name` must have a default."""

    name: str

    rows: ClassVar[RowKind] = RowKind.SINGLE
    learning_rate: ClassVar[float] = 2e-5
    """The default learning rate for a full fine-tune with AdamW."""
    train_metrics: ClassVar[tuple[str, ...]] = ("loss",)
    """The keys of `sums` that are logged for a step, `loss` first. The second, if any, is also shown on screen."""
    eval_metrics: ClassVar[tuple[str, ...]] = ("loss",)
    uses_dropout: ClassVar[bool] = True
    """False turns all dropout off. A comparison with the reference, or between two answers, needs that."""
    uses_reference: ClassVar[bool] = False
    """Each example gets the value `reference`: its sequences' log-probabilities under the weights of step 0."""
    uses_start_weights: ClassVar[bool] = False
    """Keeps a copy of the trainable weights of step 0, for sequences that are not known before training."""
    uses_router_losses: ClassVar[bool] = False
    """Whether `sums` adds the output `router_losses`. If it does not, `model.router_aux_loss_coef` is refused."""
    smallest_step: ClassVar[int] = 1
    """The fewest rows that `global_train_batch_size` may ask for. An epoch's last step can still have fewer."""

    @property
    def title(self) -> str:
        return self.name.upper()

    @property
    def sampling(self) -> Sampling | None:
        return None

    @property
    def teaching(self) -> Teaching | None:
        return None

    @property
    def head_labels(self) -> tuple[str, ...]:
        """The outputs of a head that replaces the language model's, if there is one. The scores then have `logits`."""
        return ()

    @property
    def examples_per_row(self) -> int:
        return self.sampling.per_prompt if self.sampling else 1

    def for_a_run(self) -> Self:
        """Returns the objective for one run to use. An objective that has state returns a fresh copy."""
        return self

    def for_labels(self, true: float, false: float) -> Self:
        """Returns the objective with any settings that depend on how many true and false rows training draws."""
        return self

    def for_classes(self, labels: Sequence[str]) -> Self:
        """Returns the objective with these classes, if it needs any and has none yet."""
        return self

    def annotate(self, examples: "Sequence[Example]", policy: Scoring) -> list[dict[str, Any]]:
        """Returns extra values for each example, for `scores.value`. Every rank calls it with all of a step's examples.

        A statistic over the step belongs here, since `sums` sees only a part of the step.
        """
        return [{} for _ in examples]

    @final
    def annotated(self, examples: "Sequence[Example]", policy: Scoring) -> "list[Example]":
        added = zip(examples, self.annotate(examples, policy), strict=True)
        return [replace(example, values={**example.values, **values}) for example, values in added]

    def weight(self, examples: "Sequence[Example]") -> float:
        """Returns what the sums over these examples are divided by."""
        return len(examples)

    @abstractmethod
    def sums(self, scores: "Scores") -> dict[str, "Tensor"]:
        """Returns each metric summed, not averaged, over these examples, which may be any part of a step."""


def count_right(margins: "Tensor") -> "Tensor":
    """Counts the positive margins.

    At step 1 the policy equals its reference, so the margins are only rounding errors. Those count as half right, so
    that the accuracy reads 0.5 on every layout.
    """
    return (margins > 0).double().masked_fill(margins.abs() < 1e-4, 0.5).sum()


def log_sigmoid(x: "Tensor") -> "Tensor":
    from torch.nn.functional import logsigmoid

    return logsigmoid(x)

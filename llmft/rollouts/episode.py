"""One rollout of one prompt: the tokens that the model saw and sampled, and the messages that they stand for."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llmft.data.chat.messages import Conversation, Message
from llmft.engine.sampling import Generation, KeptCache
from llmft.rollouts.world import Session
from llmft.types.examples import Image, Tokens


@dataclass
class Fork:
    """Turns that form one sequence. A rollout has several if the chat template rewrites what has been said."""

    prompt: list[int]
    images: tuple[Image, ...] = ()
    ids: list[int] = field(default_factory=list)
    """What follows the prompt: the sampled tokens, and the tools' results between them."""
    is_sampled: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """The log-probability of each sampled token. The tools' results have none."""

    @property
    def all_ids(self) -> list[int]:
        return self.prompt + self.ids

    @property
    def tokens(self) -> Tokens:
        is_target = np.array([False] * len(self.prompt) + self.is_sampled)
        return Tokens(np.array(self.all_ids, np.int32), is_target, images=self.images)

    def add_sampled(self, generation: Generation) -> None:
        self.ids += generation.ids
        self.is_sampled += [True] * len(generation.ids)
        self.log_probs += generation.log_probs

    def add_given(self, ids: list[int]) -> None:
        self.ids += ids
        self.is_sampled += [False] * len(ids)


@dataclass(eq=False)
class Episode:
    forks: list[Fork]
    prompt: Any
    """The prompt as reward functions get it: text, or messages."""
    conversation: Conversation | None
    """All that has been said, as the chat template gets it. It is None if the prompt takes no template."""
    tools: list[dict[str, Any]] | None = None
    """The tools by which calls are parsed. It is None if no call is expected."""
    messages: list[Message] = field(default_factory=list)
    """What follows the prompt: the parsed answers, and what the tools or the environment replied."""
    texts: list[str] = field(default_factory=list)
    """The text of each of `messages`, as it was before parsing, but without special tokens."""
    is_cut_off: bool = False
    tool_calls: int = 0
    errors: list[str] = field(default_factory=list)
    """The errors that the model was given in place of results."""
    environment_reward: Any = None
    session: Session | None = None
    """This and `environment_reward` are set only on the rank that runs the rollout's tools and rewards."""
    cache: KeptCache = field(default_factory=KeptCache)

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(fork.log_probs) for fork in self.forks)

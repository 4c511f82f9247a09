"""The unit of training. A step is a set of examples, and no layout ever splits one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

DERIVED = "derived"
"""The key of a stored prompt's values under which it has what rollouts need to know besides, such as its conversation.

That follows from the row's tokens and columns, so it is no part of the data's fingerprint.
"""


@dataclass(frozen=True)
class Tokens:
    """One sequence of token ids, each marked as a target or not."""

    ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    """True where the model learns to predict this token. The mask is not shifted, so its first entry is never true."""
    adapter: int = 0
    """The index of the job's adapter that the sequence runs through. The engine sets this."""

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.is_target))


Sequences = tuple[Tokens, ...]
"""What a data record becomes: one sequence, or the chosen and then the rejected sequence of a preference pair."""


@dataclass(frozen=True)
class Example:
    sequences: Sequences
    values: Mapping[str, Any] = field(default_factory=dict)
    """Numbers, or arrays of them, that travel with the example, such as the reference model's scores."""

    @property
    def token_count(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)

    @property
    def target_count(self) -> int:
        return sum(sequence.target_count for sequence in self.sequences)

    def with_answer_of(self, other: "Example", most_tokens: int) -> "Example":
        """Joins this example's prompt, which ends at its first target, to the answer of `other`."""
        prompt_source = self.sequences[0]
        answer_source = other.sequences[0]
        prompt_end = int(prompt_source.is_target.argmax())
        answer_start = int(answer_source.is_target.argmax())
        ids = np.concatenate([prompt_source.ids[:prompt_end], answer_source.ids[answer_start:]])
        is_target = np.concatenate([prompt_source.is_target[:prompt_end], answer_source.is_target[answer_start:]])
        return Example((Tokens(ids[:most_tokens], is_target[:most_tokens]),))

"""The unit of training. A step is a set of examples, and no layout ever splits one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Tokens:
    """One sequence."""

    ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    """Unshifted: true where the model learns to predict this token. Never true for the first token."""
    adapter: int = 0
    """Which of a job's adapters it runs through. The engine sets this."""

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.is_target))


Sequences = tuple[Tokens, ...]
"""What a row of data becomes: one sequence, or the chosen and then the rejected one of a preference pair."""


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
        """This example's prompt, which ends at its first target, and what follows the other's."""
        own, theirs = self.sequences[0], other.sequences[0]
        end, start = int(own.is_target.argmax()), int(theirs.is_target.argmax())
        ids = np.concatenate([own.ids[:end], theirs.ids[start:]])
        is_target = np.concatenate([own.is_target[:end], theirs.is_target[start:]])
        return Example((Tokens(ids[:most_tokens], is_target[:most_tokens]),))

"""What tokenisation hands to training."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    """Unshifted: true where the model learns to predict this token. Never true for the first token."""


Example = tuple[Tokens, ...]
"""One sequence for SFT; the chosen and then the rejected sequence for a preference pair."""


class Examples(Protocol):
    @property
    def lengths(self) -> NDArray[np.int64]:
        """Each example's tokens, over all its sequences."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...

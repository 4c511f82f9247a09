"""Serves a tokenised data set as the examples that the engine takes."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from llmft.data.store.example_set import ExampleSet
from llmft.types.examples import Example

_PART_TOKENS = 1 << 21


class ExampleSource:
    def __init__(self, data: ExampleSet, name: str, has_reference: bool) -> None:
        self.data = data
        self.name = name
        self.reference = torch.full((len(data), len(data[0])), math.nan) if has_reference else None
        """Each sequence's log-probability under the weights of step 0, or NaN where that is not known."""

    def __len__(self) -> int:
        return len(self.data)

    def take(self, indices: Iterable[int]) -> list[Example]:
        return [Example(self.data[index], self._values(index)) for index in map(int, indices)]

    def _values(self, index: int) -> dict[str, Any]:
        values = self.data.values(index)
        return values if self.reference is None else values | {"reference": self.reference.numpy()[index]}

    def in_parts(self, indices: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        """Splits the indices into parts with few enough tokens for every rank to hold their scores.

        The parts are the same on every layout.
        """
        part_of = np.cumsum(self.data.lengths[indices]) // _PART_TOKENS
        return np.split(indices, np.flatnonzero(np.diff(part_of)) + 1)


def make_sources(
    train: ExampleSet, evals: dict[str, ExampleSet], has_reference: bool
) -> tuple[ExampleSource, dict[str, ExampleSource]]:
    """Returns the training source, and the eval sources by label.

    An eval source is named by its fingerprint. A checkpoint must know it by its content, since a resumed run may have
    relabelled or replaced it.
    """
    by_content = {data.fingerprint: ExampleSource(data, data.fingerprint, has_reference) for data in evals.values()}
    eval_sources = {label: by_content[data.fingerprint] for label, data in evals.items()}
    return ExampleSource(train, "train", has_reference), eval_sources

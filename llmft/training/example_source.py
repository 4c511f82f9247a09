"""A tokenised data set as the examples that the engine takes."""

import math
from collections.abc import Iterable

import torch

from llmft.data.store import ExampleSet
from llmft.examples import Example


class ExampleSource:
    def __init__(self, data: ExampleSet, name: str, has_reference: bool) -> None:
        self.data, self.name = data, name
        self.reference = torch.full((len(data), len(data[0])), math.nan) if has_reference else None
        """Each sequence's log-probability under the weights of step 0, or NaN where that is not known."""

    def __len__(self) -> int:
        return len(self.data)

    def take(self, indices: Iterable[int]) -> list[Example]:
        if self.reference is None:
            return [Example(self.data[int(index)]) for index in indices]
        reference = self.reference.numpy()
        return [Example(self.data[int(index)], {"reference": reference[index]}) for index in indices]


def make_sources(
    train: ExampleSet, evals: dict[str, ExampleSet], has_reference: bool
) -> tuple[ExampleSource, dict[str, ExampleSource]]:
    """A checkpoint knows an eval set by its content, since a resumed run may have relabelled or replaced it."""
    by_content = {held.fingerprint: ExampleSource(held, held.fingerprint, has_reference) for held in evals.values()}
    eval_sources = {label: by_content[held.fingerprint] for label, held in evals.items()}
    return ExampleSource(train, "train", has_reference), eval_sources

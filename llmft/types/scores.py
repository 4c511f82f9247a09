"""The model's outputs for some whole examples. An objective sees only these, and nothing of packing or ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from llmft.types.examples import Example


@dataclass(frozen=True)
class Scores:
    """The flat tensors have an entry for each target token, example by example and sequence by sequence."""

    examples: Sequence[Example]
    outputs: Mapping[str, Tensor]
    """What the head has computed, by name. See `model/forward/heads.py`.

    With `router_aux_loss_coef`, `router_losses` gives each target its sequence's weighted load-balancing loss.
    """

    @property
    def log_probs(self) -> Tensor:
        """The log-probability of each target token, in fp32."""
        return self.outputs["log_probs"]

    @property
    def likeliest(self) -> Tensor | None:
        """The model's most likely token at each target's position. It is None in training."""
        return self.outputs["likeliest"].long() if "likeliest" in self.outputs else None

    @cached_property
    def labels(self) -> Tensor:
        """The target tokens themselves."""
        sequences = [sequence for example in self.examples for sequence in example.sequences]
        return self._on_device(np.concatenate([sequence.ids[sequence.is_target] for sequence in sequences]))

    @cached_property
    def sequence_log_probs(self) -> Tensor:
        """The sum over each sequence's targets, in float64. The shape is (examples, sequences per example)."""
        sums = [part.sum() for part in self.by_sequence(self.log_probs.double())]
        return torch.stack(sums).view(len(self.examples), -1)

    @cached_property
    def target_counts(self) -> Tensor:
        """Each sequence's number of targets. The shape is (examples, sequences per example)."""
        return self._on_device(np.array(self._counts)).view(len(self.examples), -1)

    def value(self, name: str) -> Tensor:
        """Stacks the examples' `values[name]` into a tensor with one row for each example."""
        return self._on_device(np.stack([np.asarray(example.values[name]) for example in self.examples]))

    def target_values(self, name: str) -> Tensor:
        """Concatenates the examples' `values[name]`, which must have one entry for each target."""
        return self._on_device(np.concatenate([example.values[name] for example in self.examples]))

    def for_each_target(self, per_example: Tensor) -> Tensor:
        """Repeats each example's entry for all of its targets."""
        return per_example.repeat_interleave(self._example_counts, output_size=sum(self._counts))

    def example_means(self, per_target: Tensor) -> Tensor:
        """Averages a flat tensor over each example's targets."""
        parts = per_target.split([example.target_count for example in self.examples])
        return torch.stack([part.sum() for part in parts]) / self._example_counts

    def by_sequence(self, per_target: Tensor) -> tuple[Tensor, ...]:
        """Splits a flat tensor into one tensor for each sequence."""
        return per_target.split(self._counts)

    def by_example(self) -> "list[Scores]":
        """Returns separate scores for each example, on the CPU."""
        counts = [example.target_count for example in self.examples]
        parts = {name: values.cpu().split(counts) for name, values in self.outputs.items()}
        return [
            Scores([example], {name: pieces[index] for name, pieces in parts.items()})
            for index, example in enumerate(self.examples)
        ]

    @cached_property
    def _counts(self) -> list[int]:
        return [sequence.target_count for example in self.examples for sequence in example.sequences]

    @cached_property
    def _example_counts(self) -> Tensor:
        return self._on_device(np.array([example.target_count for example in self.examples]))

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(next(iter(self.outputs.values())).device, non_blocking=True)

"""Which examples make up each step. This depends on the seed and the epoch alone, never on the layout."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from llmft.config.durations import Duration
from llmft.config.recipe import Recipe
from llmft.errors import RecipeError


@dataclass(frozen=True)
class Position:
    """The next example to train on: its epoch, and its place in that epoch's order."""

    epoch: int = 0
    offset: int = 0


@dataclass(frozen=True, eq=False)
class StepOrder:
    """Steps count from 0 here. A resumed run passes the step and position that it continues from."""

    lengths: NDArray[np.int64]
    step_size: int
    epoch_size: int
    """The examples used in an epoch, after `drop_last` and `train_subset_num_batches`."""
    seed: int | None
    """None keeps the file's order."""
    first_step: int = 0
    start: Position = Position()

    @classmethod
    def of(cls, recipe: Recipe, lengths: NDArray[np.int64]) -> "StepOrder":
        loader, dataset = recipe.train_loader, recipe.train_loader.dataset
        ratio = dataset.packing_ratio or 1
        if ratio == "auto":
            ratio = max(recipe.seq_len_of(loader) / float(lengths.mean()), 1)
        step_size = math.floor(round(recipe.global_train_batch_size * float(ratio), 6))
        epoch_size = len(lengths) - len(lengths) % step_size if loader.drop_last else len(lengths)
        if not epoch_size:
            raise RecipeError(
                f"train_loader.drop_last: a step holds {step_size} examples and the data has {len(lengths)}, so no "
                "step is left. Set drop_last: false, or lower global_train_batch_size or packing_ratio."
            )
        if recipe.train_subset_num_batches > 0:
            epoch_size = min(epoch_size, recipe.train_subset_num_batches * step_size)
        seed = recipe.seed if dataset.shuffle_seed is None else dataset.shuffle_seed
        return cls(lengths, step_size, epoch_size, seed if dataset.shuffle else None)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.epoch_size / self.step_size)

    def position(self, step: int) -> Position:
        """Where the run stands after `step` steps."""
        into_first = step - self.first_step
        in_first = max(math.ceil((self.epoch_size - self.start.offset) / self.step_size), 0)
        if into_first < in_first:
            return Position(self.start.epoch, self.start.offset + into_first * self.step_size)
        epochs, steps = divmod(into_first - in_first, self.steps_per_epoch)
        return Position(self.start.epoch + 1 + epochs, steps * self.step_size)

    def indices(self, step: int) -> NDArray[np.int64]:
        at = self.position(step)
        order = _permutation(len(self.lengths), self.seed, at.epoch)
        return order[at.offset : min(at.offset + self.step_size, self.epoch_size)]

    def steps_in(self, duration: Duration, total_steps: int = 0) -> int:
        """The steps from the run's start until `duration` has passed. `dur` is a share of `total_steps`."""
        if duration.unit == "ba":
            return int(duration.amount)
        if duration.unit == "dur":
            return math.floor(round(duration.amount * total_steps, 6))
        epoch, offset = (int(duration.amount), 0) if duration.unit == "ep" else self._reached_at(duration)
        if epoch <= self.start.epoch and self.first_step:
            passed = (self.start.epoch - epoch) * self.steps_per_epoch
            return max(self.first_step - passed + math.ceil((offset - self.start.offset) / self.step_size), 0)
        in_first = max(math.ceil((self.epoch_size - self.start.offset) / self.step_size), 0)
        whole_epochs = (epoch - self.start.epoch - 1) * self.steps_per_epoch
        return self.first_step + in_first + whole_epochs + math.ceil(offset / self.step_size)

    def _reached_at(self, duration: Duration) -> tuple[int, int]:
        if duration.unit == "sp":
            return divmod(int(duration.amount), self.epoch_size)
        epoch, tokens = 0, int(duration.amount)
        while tokens > 0:
            seen = np.cumsum(self.lengths[_permutation(len(self.lengths), self.seed, epoch)[: self.epoch_size]])
            if tokens <= seen[-1]:
                return epoch, int(np.searchsorted(seen, tokens)) + 1
            epoch, tokens = epoch + 1, tokens - int(seen[-1])
        return epoch, 0


@lru_cache(maxsize=2)
def _permutation(count: int, seed: int | None, epoch: int) -> NDArray[np.int64]:
    if seed is None:
        return np.arange(count)
    # NumPy keeps a bit generator's raw output stable across versions, which it does not promise for `permutation`.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(count), kind="stable")

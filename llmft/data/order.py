"""Decides which examples make up each step. That depends on the seed and the epoch alone, never on the layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from llmft.config.durations import Duration
from llmft.config.recipe import Recipe
from llmft.data.mixture import Mixture, Runs, shuffled
from llmft.errors import RecipeError

MOST_STEPS = 10**9


@dataclass(frozen=True)
class Position:
    """The next example to train on: its epoch, and its place in that epoch's order."""

    epoch: int = 0
    offset: int = 0


@dataclass(frozen=True, eq=False)
class StepOrder:
    """Maps each step, counted from 0, to the indices of its examples.

    A resumed run sets `first_step` and `start` to the step and the position that it continues from. The position is not
    derived from the step, because the batch size may have changed since the run began.
    """

    lengths: NDArray[np.int64]
    """The number of tokens in each example."""
    step_size: int
    """The number of examples in a step, over all ranks. An epoch's last step may have fewer."""
    epoch_size: int
    """The examples used in an epoch, after `drop_last` and `train_subset_num_batches`."""
    seed: int | None
    """With None, the examples stay in file order."""
    first_step: int = 0
    start: Position = Position()
    mixture: Mixture | None = None
    runs: Runs | None = None
    repeats: int = 1
    """How many steps in a row take the same examples, as when GRPO makes several updates from one rollout."""
    start_repeats: int = 0
    """How many of those steps the examples at `start` had had by `first_step`."""

    @classmethod
    def of(
        cls, recipe: Recipe, lengths: NDArray[np.int64], mixture: Mixture | None = None, runs: Runs | None = None
    ) -> "StepOrder":
        """`lengths`, `mixture` and `runs` are those of the training set."""
        loader = recipe.train_loader
        dataset = loader.dataset
        assert bool(dataset.mix) == bool(mixture), "without the mixture, the weights would be ignored"
        ratio = dataset.packing_ratio or 1
        if ratio == "auto":
            ratio = max(recipe.seq_len_of(loader) / mean_length(lengths, mixture), 1)
        step_size = math.floor(round(recipe.global_train_batch_size * float(ratio), 6))
        epoch_size = len(lengths) - len(lengths) % step_size if loader.drop_last else len(lengths)
        if not epoch_size:
            raise RecipeError(
                f"train_loader.drop_last: a step holds {step_size} examples and the data has {len(lengths)}, so no "
                "step is left. Set drop_last: false, or lower global_train_batch_size or packing_ratio."
            )
        if recipe.train_subset_num_batches > 0:
            epoch_size = min(epoch_size, recipe.train_subset_num_batches * step_size)
        repeats = recipe.objective.sampling.updates if recipe.objective.sampling else 1
        seed = dataset.order_seed(recipe.seed)
        order = cls(lengths, step_size, epoch_size, seed, mixture=mixture, runs=runs, repeats=repeats)
        for key, duration in recipe.times.items():
            if key.endswith("interval"):
                continue
            try:
                steps = order.steps_in(duration)  # This raises for a time in tokens that spans too many epochs.
                if key == "max_duration" and steps > MOST_STEPS:
                    raise RecipeError(f"{duration} is over {MOST_STEPS:,} steps, which is the limit. Lower it.")
            except RecipeError as error:
                raise RecipeError(f"{key}: {error}") from None
        return order

    @property
    def steps_per_epoch(self) -> int:
        return self._batches_per_epoch * self.repeats

    def resumed_at(self, step: int, position: Position, repeats_done: int) -> "StepOrder":
        return replace(self, first_step=step, start=position, start_repeats=min(repeats_done, self.repeats - 1))

    def repeats_done(self, step: int) -> int:
        """How many earlier steps have taken this step's examples."""
        return (step - self.first_step + self.start_repeats) % self.repeats

    def position(self, step: int) -> Position:
        """Returns where the run stands after `step` steps. A step never spans two epochs.

        With 10 examples and 4 in a step, an epoch has steps of 4, 4 and 2 examples:

        >>> order = StepOrder(np.ones(10), step_size=4, epoch_size=10, seed=None)
        >>> order.position(2), order.position(3)
        (Position(epoch=0, offset=8), Position(epoch=1, offset=0))
        """
        batches_taken = (step - self.first_step + self.start_repeats) // self.repeats
        if batches_taken < self._batches_left_in_start_epoch:
            return Position(self.start.epoch, self.start.offset + batches_taken * self.step_size)
        epochs, batches = divmod(batches_taken - self._batches_left_in_start_epoch, self._batches_per_epoch)
        return Position(self.start.epoch + 1 + epochs, batches * self.step_size)

    def indices(self, step: int) -> NDArray[np.int64]:
        position = self.position(step)
        end = min(position.offset + self.step_size, self.epoch_size)
        return self._order(position.epoch)[position.offset : end]

    def spare_indices(self, step: int, seed: int, count: int) -> NDArray[np.int64]:
        """Draws further examples of the step's epoch at random, without moving the run's position.

        The step's own examples come last, and none comes twice before all have come once.
        """
        order = self._order(self.position(step).epoch)[: self.epoch_size]
        size = min(count + self.step_size, len(order))
        drawn = order[np.random.default_rng([seed, step]).choice(len(order), size, replace=False)]
        return np.resize(drawn[np.argsort(np.isin(drawn, self.indices(step)), kind="stable")], count)

    def examples_by_source(self, step: int) -> dict[str, int]:
        """Counts a step's examples by the label of their source. The result is empty without a mixture."""
        return self.mixture.count_by_label(self.indices(step)) if self.mixture else {}

    def steps_in(self, duration: Duration, total_steps: int = 0) -> int:
        """Counts the steps from the run's start until `duration` has passed. `dur` is a share of `total_steps`."""
        if duration.unit == "ba":
            return int(duration.amount)
        if duration.unit == "dur":
            return math.floor(round(duration.amount * total_steps, 6))
        epoch, offset = self._reached_at(duration)
        if epoch <= self.start.epoch and self.first_step:
            # A resumed run may already be past that point, so count from where it resumed, backwards if need be.
            batches_back = (self.start.epoch - epoch) * self._batches_per_epoch
            batches = math.ceil((offset - self.start.offset) / self.step_size) - batches_back
        else:
            batches_in_whole_epochs = (epoch - self.start.epoch - 1) * self._batches_per_epoch
            batches = self._batches_left_in_start_epoch + batches_in_whole_epochs + math.ceil(offset / self.step_size)
        return max(self.first_step - self.start_repeats + batches * self.repeats, 0)

    def about_steps_in(self, interval: Duration, total_steps: int) -> int:
        """Estimates an interval's steps. Training counts its tokens as it goes, so they need not be counted ahead."""
        if interval.unit != "tok":
            return self.steps_in(interval, total_steps)
        tokens_in_a_step = mean_length(self.lengths, self.mixture) * self.epoch_size / self.steps_per_epoch
        return math.ceil(interval.amount / tokens_in_a_step)

    def examples_in(self, epochs: float) -> int:
        return math.ceil(Fraction(str(epochs)) * self.epoch_size)  # Through `str`, 0.1 is exactly a tenth.

    def examples_before(self, step: int) -> int:
        """Counts the examples that come before `step`, taking each finished epoch as `epoch_size` of them."""
        position = self.position(step)
        return position.epoch * self.epoch_size + position.offset

    @cached_property
    def _order(self) -> Callable[[int], NDArray[np.int64]]:
        """Maps an epoch to its order. The last two are cached, since the next step is read while this one is logged."""
        return lru_cache(maxsize=2)(self._draw_order)

    def _draw_order(self, epoch: int) -> NDArray[np.int64]:
        if self.mixture:
            # A mixture continues where the last epoch stopped, so that shortened epochs keep the sources' shares too.
            return self.mixture.draws(epoch * self.epoch_size, self.epoch_size)
        count = len(self.lengths)
        return np.arange(count) if self.seed is None else shuffled(count, self.seed, epoch, runs=self.runs)

    @property
    def _batches_per_epoch(self) -> int:
        return math.ceil(self.epoch_size / self.step_size)

    @property
    def _batches_left_in_start_epoch(self) -> int:
        return max(math.ceil((self.epoch_size - self.start.offset) / self.step_size), 0)

    def _reached_at(self, duration: Duration) -> tuple[int, int]:
        """Returns the epoch and the offset at which a duration in epochs, samples or tokens is reached."""
        if duration.unit == "ep":
            return divmod(self.examples_in(duration.amount), self.epoch_size)
        if duration.unit == "sp":
            return divmod(int(duration.amount), self.epoch_size)
        return self._reached_after_tokens(int(duration.amount))

    @cached_property
    def _reached_after_tokens(self) -> Callable[[int], tuple[int, int]]:
        return cache(self._count_tokens)

    def _count_tokens(self, tokens: int) -> tuple[int, int]:
        """Returns the epoch and the offset by which training has seen this many tokens."""
        epoch = 0
        count = len(self.lengths)
        if not self.mixture and self.epoch_size == count:  # Every epoch has the same tokens, so skip the whole ones.
            epoch_tokens = int(self.lengths.sum())
            epoch = max(tokens - 1, 0) // epoch_tokens
            tokens -= epoch * epoch_tokens
        else:
            epochs = tokens / mean_length(self.lengths, self.mixture) / self.epoch_size
            if epochs > _most_counted_epochs(count):
                raise RecipeError(
                    f"{tokens:,} tokens are about {epochs:,.0f} epochs, each with other tokens, and up to "
                    f"{_most_counted_epochs(count):,} of them can be counted. Write that time in ba or ep."
                )
        while tokens > 0:
            order = self._order(epoch)[: self.epoch_size]
            seen = np.cumsum(self.lengths[order])
            if tokens <= seen[-1]:
                return epoch, int(np.searchsorted(seen, tokens)) + 1
            epoch += 1
            tokens -= int(seen[-1])
        return epoch, 0


def _most_counted_epochs(examples: int) -> int:
    """Limits the epochs whose tokens are counted ahead, because each takes a shuffle of all examples."""
    return min(10_000, max(50_000_000 // examples, 10))


def mean_length(lengths: NDArray[np.int64], mixture: Mixture | None) -> float:
    """Returns the mean length of the examples as training draws them, which a mixture's weights change."""
    return float(mixture.expected_by_source(lengths).sum() if mixture else lengths.mean())

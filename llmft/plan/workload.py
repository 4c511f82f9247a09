"""The examples and tokens of a step: from the data if it can be read, and otherwise the most that the recipe allows."""

import math
import sys
from dataclasses import dataclass, field

from llmft.config.loader import check_input_paths
from llmft.config.recipe import Recipe
from llmft.data.encode.tokenizer import HfTokenizer, load_tokenizer
from llmft.data.images.processor import ImageProcessor
from llmft.data.order import StepOrder, mean_length
from llmft.data.preparation import Data, prepare_data
from llmft.engine.batches import quickest_count
from llmft.errors import LlmftError
from llmft.types.microbatch import PackingRules


@dataclass(frozen=True)
class Inputs:
    """What a plan knows of the tokenizer and the data. It can do without either."""

    data: Data | None = None
    tokenizer_size: int | None = None
    new_token_ids: tuple[int, ...] = ()
    problem: str | None = None
    """Why the data could not be read."""
    by_adapter: dict[str, "Inputs"] = field(default_factory=dict)
    tokenizer: HfTokenizer | None = None
    processor: ImageProcessor | None = None
    """This is set if the data has images. If the data cannot be read, the recipe's keys decide."""

    @classmethod
    def read(cls, recipe: Recipe) -> "Inputs":
        if by_adapter := {name: cls.read(run) for name, run in recipe.adapter_recipes.items()}:
            problems = (f"adapter {name}: {inputs.problem}" for name, inputs in by_adapter.items() if inputs.problem)
            return cls(problem=next(problems, None), by_adapter=by_adapter)
        size = None
        new_ids: tuple[int, ...] = ()
        processor = None
        try:
            if recipe.model.has_keys_for_images:
                processor = ImageProcessor.of(recipe.model, load_tokenizer(recipe).tokenizer)
            check_input_paths(recipe)
            loaded = load_tokenizer(recipe)
            size = len(loaded.tokenizer)
            new_ids = tuple(loaded.new_token_ids)
            data = prepare_data(recipe, loaded.tokenizer, processor=processor)
            return cls(data, size, new_ids, tokenizer=loaded.tokenizer, processor=data.processor)
        except LlmftError as error:
            return cls(None, size, new_ids, str(error), processor=processor)

    def of_adapter(self, name: str) -> "Inputs":
        return self.by_adapter.get(name, Inputs())


@dataclass(frozen=True)
class Workload:
    step_size: int
    """The number of examples in a step, over all ranks."""
    sequences_per_example: int
    longest: int
    """The length of the longest sequence in tokens. `mean` is the mean length."""
    mean: float
    steps: int | None

    @classmethod
    def of_job(cls, recipe: Recipe, inputs: Inputs) -> "Workload":
        """Returns a job's first step, with all of its adapters. Every example is counted as the largest kind."""
        parts = [cls.of(run, inputs.of_adapter(name).data) for name, run in recipe.adapter_recipes.items()]
        step_size = sum(part.step_size for part in parts)
        sequences = max(part.sequences_per_example for part in parts)
        tokens = sum(part.step_size * part.sequences_per_example * part.mean for part in parts)
        steps = None if any(part.steps is None for part in parts) else max(part.steps or 0 for part in parts)
        return cls(step_size, sequences, max(part.longest for part in parts), tokens / step_size / sequences, steps)

    @classmethod
    def of(cls, recipe: Recipe, data: Data | None) -> "Workload":
        limit = recipe.seq_len_of(recipe.train_loader)
        sequences = recipe.objective.rows.sequences
        sampling = recipe.objective.sampling
        samples = recipe.objective.examples_per_row
        if data is None:
            ratio = recipe.train_loader.dataset.packing_ratio
            step_size = recipe.global_train_batch_size * (1 if ratio is None or ratio == "auto" else ratio)
            return cls(math.floor(round(step_size, 6)) * samples, sequences, limit, limit, None)
        order = StepOrder.of(recipe, data.train.lengths, data.train.mixture, data.train.runs)
        limit = recipe.length_limit_of(recipe.train_loader) or sys.maxsize
        longest = min(data.train.longest_sequence, limit)
        mean = min(mean_length(data.train.lengths, data.train.mixture) / sequences, longest)
        if sampling:  # Every sample is assumed to reach max_new_tokens.
            longest = min(longest - 1 + sampling.most_added_tokens, limit)
            mean = min(mean - 1 + sampling.max_new_tokens, longest)
        step_size = min(order.step_size, order.epoch_size) * samples
        return cls(step_size, sequences, longest, mean, order.steps_in(recipe.max_duration))

    def examples_per_rank(self, ranks: int) -> int:
        return math.ceil(self.step_size / ranks)

    def fullest_microbatch(self, ranks: int, capacity: int, rules: PackingRules) -> tuple[int, ...]:
        """Returns the lengths of the sequences in the fullest microbatch, which has room for `capacity` tokens."""
        example_tokens = self.sequences_per_example * self.longest
        count = self._quickest_count(ranks, example_tokens, max(capacity // example_tokens, 1), rules)
        fewest = count if rules.pipeline_stages > 1 else 1  # Without a pipeline, microbatches need not be alike.
        examples = min(math.ceil(self.examples_per_rank(ranks) / fewest), rules.most_examples or 2**31)
        whole, rest = divmod(max(min(capacity, examples * example_tokens), example_tokens), self.longest)
        longest_ones = (self.longest,) * whole
        is_filled_up = rest > 1 and self.mean < self.longest  # Shorter sequences can fill the rest.
        return (*longest_ones, rest) if is_filled_up else longest_ones

    def microbatches(self, ranks: int, lengths: tuple[int, ...], rules: PackingRules, typical: bool) -> int:
        """Counts a rank's microbatches in a typical step, or else in a step that has only the longest examples."""
        example_tokens = self.sequences_per_example * (self.mean if typical else self.longest)
        return self._quickest_count(ranks, example_tokens, max(int(sum(lengths) / example_tokens), 1), rules)

    def _quickest_count(self, ranks: int, example_tokens: float, at_once: int, rules: PackingRules) -> int:
        """Counts a rank's microbatches, when each holds at most `at_once` examples of `example_tokens` tokens."""
        examples = self.examples_per_rank(ranks)
        fewest = max(math.ceil(examples / min(at_once, rules.most_examples or at_once)), rules.fewest_microbatches)
        return quickest_count(fewest, rules.pipeline_stages, lambda count: math.ceil(examples / count) * example_tokens)

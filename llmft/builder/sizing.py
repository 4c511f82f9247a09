"""Fits a pass to the memory: how many blocks are recomputed, and how many tokens a microbatch holds.

Recomputing costs a third more time, and a larger microbatch gains little. So blocks are recomputed only if the smallest
microbatch demands it, and the microbatch grows only into memory that is left after that.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import psutil
from transformers import PreTrainedConfig

from llmft import device as devices
from llmft.builder.model import BuiltModel
from llmft.config.recipe import Recipe
from llmft.data.store import ExampleSet
from llmft.examples import Tokens
from llmft.microbatch import PackingRules
from llmft.packing import pack

KEPT_WIDTHS = 20  # roughly what a block keeps of each token for backward, in hidden sizes
USABLE_SHARE = 0.85  # of a GPU; the rest is for fragmentation, the CUDA context and NCCL
MOST_GPU_TOKENS = 16384  # a larger microbatch is no faster
_AVAILABLE_SHARE = 0.95  # of what other programs have left
_CPU_ACTIVATION_BYTES = 3584 << 20
_CPU_ACTIVATION_SHARE = 0.5  # of the machine's memory, before `auto` recomputes on a CPU
_MOST_CPU_TOKENS = 4096  # a CPU multiplies no faster beyond 1,000 or so, but each microbatch repeats a shared prefix


def fit_to_memory(
    recipe: Recipe, config: PreTrainedConfig, model: BuiltModel, rules: PackingRules, data: ExampleSet, step_size: int
) -> int:
    """Sets how many blocks the model recomputes, and returns the most tokens in a microbatch. Collective."""
    topology, longest = model.passes.topology, int(data.lengths.max())
    memory = devices.dedicated_memory(topology.device)
    mode, size = recipe.recomputation(is_gpu=memory is not None), recipe.device_train_microbatch_size
    given = None if size == "auto" else size * recipe.seq_len_of(recipe.train_loader)
    if mode is True:
        model.recomputation.kept = 0
    if memory is None:
        capacity = given or cpu_tokens(config, longest)
        if mode == "auto":
            model.recomputation.kept = cpu_kept_blocks(config, max(capacity, longest), topology.world_size)
        return capacity

    # An example is never split, so a preference pair of two longest sequences is the smallest trial.
    lengths, own_examples = (data.longest_sequence,) * len(data[0]), math.ceil(step_size / topology.degrees.data)
    usable = min(USABLE_SHARE * memory, _AVAILABLE_SHARE * devices.available_memory(topology.device))
    trials = _Trials(model, rules, lengths, usable - model.passes.held_bytes_per_token * longest * own_examples)
    most = math.ceil(own_examples / rules.fewest_microbatches)
    if mode == "auto":
        examples = min(math.ceil(given / sum(lengths)), most) if given else 1
        blocks = max(topology.channel.gather(model.recomputation.blocks))  # the stages of a pipeline differ

        def headroom_keeping(kept: int) -> float:
            model.recomputation.kept = kept
            return trials.headroom_after(examples)

        model.recomputation.kept = largest_that_fits(headroom_keeping, headroom_keeping(0), blocks)
    if given or not may_grow(recipe):
        return given or sum(lengths)
    most = min(most, MOST_GPU_TOKENS // sum(lengths))
    return max(largest_that_fits(trials.headroom_after, trials.headroom_at_rest(), most), 1) * sum(lengths)


def may_grow(recipe: Recipe) -> bool:
    """Offloaded activations look free to a GPU, and would fill the host."""
    return not (recipe.fsdp_config and recipe.fsdp_config.activation_cpu_offload)


def cpu_tokens(config: PreTrainedConfig, longest: int) -> int:
    """From the model's shape, never from free memory."""
    token_bytes = _kept_bytes(config) * getattr(config.get_text_config(), "num_hidden_layers", 1)
    return max(min(_CPU_ACTIVATION_BYTES // token_bytes // 256 * 256, _MOST_CPU_TOKENS), longest)


def cpu_kept_blocks(config: PreTrainedConfig, tokens: int, ranks: int) -> int:
    return int(_CPU_ACTIVATION_SHARE * psutil.virtual_memory().total / ranks / (_kept_bytes(config) * tokens))


def _kept_bytes(config: PreTrainedConfig) -> int:
    """By one block, of one token, in fp32."""
    return KEPT_WIDTHS * 4 * getattr(config.get_text_config(), "hidden_size", 1)


def largest_that_fits(headroom_after: Callable[[int], float], at_zero: float, most: int) -> int:
    """The largest size from 0 to `most` that leaves any headroom. It grows by extrapolation, at most doubling.

    Only sizes that are predicted to fit are tried: running out of memory would leave ranks at different collectives.
    """
    size, headroom = 0, at_zero
    trial = min(most, 1) if at_zero > 0 else 0
    while trial > size:
        left = headroom_after(trial)
        if left < 0:
            break
        each = max((headroom - left) / (trial - size), 1.0)
        size, headroom = trial, left
        trial = min(size + int(headroom / each), 2 * size, most)
    return size


@dataclass(frozen=True)
class _Trials:
    """Measures the memory that is left on the fullest rank. Collective."""

    model: BuiltModel
    rules: PackingRules
    lengths: tuple[int, ...]
    """Of the sequences of one example."""
    usable: float

    def headroom_at_rest(self) -> float:
        return self._least(devices.restart_peak_memory(self.model.passes.topology.device))

    def headroom_after(self, examples: int) -> float:
        """In the worst case: every token is a target, and nothing is shared."""
        device, random = self.model.passes.topology.device, np.random.default_rng(0)
        rows = [
            tuple(
                Tokens(random.integers(0, 64, length, dtype=np.int32), np.arange(length) > 0) for length in self.lengths
            )
            for _ in range(examples)
        ]
        count = self.rules.fewest_microbatches + 1  # from the second on, the gradients take memory too
        microbatches = [pack(rows, range(examples), self.rules)] * count
        devices.restart_peak_memory(device)
        self.model.passes.train(microbatches, lambda _, scores: scores.log_probs.mean(), range(count))
        self.model.parameters.reduce_gradients()
        return self._least(devices.peak_memory(device))

    def _least(self, used: int) -> float:
        return min(self.model.passes.topology.channel.gather(self.usable - used))

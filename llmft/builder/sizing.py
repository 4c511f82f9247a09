"""How many tokens a microbatch holds."""

import math
from collections.abc import Callable

import numpy as np
from transformers import PreTrainedConfig

from llmft import device as devices
from llmft.builder.model import BuiltModel
from llmft.config.recipe import Recipe
from llmft.examples import Tokens
from llmft.microbatch import Format
from llmft.packing import lay_out

KEPT_WIDTHS = 20  # roughly what a block keeps of each token for backward, in hidden sizes
_CPU_ACTIVATION_BYTES = 3584 << 20
_MOST_CPU_TOKENS = 4096  # a CPU multiplies no faster beyond 1,000 or so, but each microbatch repeats a shared prefix
USABLE_SHARE = 0.85  # the rest is for fragmentation, the CUDA context and NCCL


def microbatch_tokens(
    recipe: Recipe, config: PreTrainedConfig, model: BuiltModel, form: Format, longest: int, step_tokens: int
) -> int:
    """`longest` is the longest example, and `step_tokens` the most that a step can hold. Collective."""
    if recipe.device_train_microbatch_size != "auto":
        return recipe.device_train_microbatch_size * recipe.seq_len_of(recipe.train_loader)
    topology = model.passes.topology
    if (memory := devices.dedicated_memory(topology.device)) is None:
        return cpu_tokens(config, longest)
    length, own_tokens = min(longest, recipe.seq_len_of(recipe.train_loader)), step_tokens / topology.degrees.data
    if not may_grow(recipe):
        return length
    usable = USABLE_SHARE * memory - model.passes.held_bytes_per_token * own_tokens

    def headroom_after(examples: int) -> float:
        devices.restart_peak_memory(topology.device)
        _try_microbatch(model, form, examples, length)
        return min(topology.channel.gather(usable - devices.peak_memory(topology.device)))

    at_rest = min(topology.channel.gather(usable - devices.restart_peak_memory(topology.device)))
    most = math.ceil(own_tokens / form.fewest_microbatches / length)
    return largest_that_fits(headroom_after, at_rest, most) * length


def may_grow(recipe: Recipe) -> bool:
    """Offloaded activations look free to a GPU, and would fill the host."""
    return not (recipe.fsdp_config and recipe.fsdp_config.activation_cpu_offload)


def cpu_tokens(config: PreTrainedConfig, longest: int) -> int:
    """From the model's shape, never from free memory."""
    text = config.get_text_config()
    token_bytes = KEPT_WIDTHS * 4 * getattr(text, "hidden_size", 1) * getattr(text, "num_hidden_layers", 1)
    return max(min(_CPU_ACTIVATION_BYTES // token_bytes // 256 * 256, _MOST_CPU_TOKENS), longest)


def largest_that_fits(headroom_after: Callable[[int], float], at_rest: float, most: int) -> int:
    """Grow by extrapolation, trying only sizes that are predicted to fit.

    Running out of memory to find the limit would leave the ranks at different collectives.
    """
    size, headroom = 0, at_rest
    trial = 1
    while trial > size:
        left = headroom_after(trial)
        if left < 0:
            break
        per_example = max((headroom - left) / (trial - size), 1.0)
        size, headroom = trial, left
        trial = min(size + int(headroom / per_example), 2 * size, most)
    return max(size, 1)


def _try_microbatch(model: BuiltModel, form: Format, examples: int, length: int) -> None:
    """The worst case: every token is a target, and nothing is shared."""
    ids = np.random.default_rng(0).integers(0, 64, (examples, length), dtype=np.int32)
    microbatch = lay_out([(Tokens(row, np.arange(length) > 0),) for row in ids], range(examples), form)
    count = form.fewest_microbatches + 1  # from the second on, the gradients take memory too
    model.passes.train([microbatch] * count, lambda _, scores: scores.log_probs.mean(), range(count))
    model.parameters.reduce_gradients()

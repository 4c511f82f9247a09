"""Fits a placement to the memory: how many blocks are recomputed, and how many tokens a microbatch holds.

Recomputing costs a third more time, and a larger microbatch gains little. So blocks are recomputed only if the smallest
microbatch demands it, and the microbatch grows only into memory that is left after that.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import psutil
from transformers import PreTrainedConfig

from llmft.config.recipe import Recipe
from llmft.data.store.example_set import ExampleSet
from llmft.distributed import device as devices
from llmft.distributed.placement import Placement
from llmft.engine import Engine
from llmft.engine.packing import computed_tokens
from llmft.layout.model_spec import ModelSpec
from llmft.model.forward.heads import Head
from llmft.model.loading.architectures import per_layer
from llmft.optim.optimizer import moment_kinds
from llmft.types.examples import Example, Tokens
from llmft.types.microbatch import PackingRules

KEPT_WIDTHS = 20  # roughly what a block keeps of each token for backward, in hidden sizes
MLP_TILES = 8
_MLP_TENSORS = 7  # how many tensors of its inner width a gated MLP holds at the peak of its backward
_MOST_GPU_TOKENS = 16384  # a larger microbatch is no faster
_CPU_ACTIVATION_BYTES = 3584 << 20
_CPU_ACTIVATION_SHARE = 0.5  # of the machine's memory, before `auto` recomputes on a CPU
# A CPU is no faster beyond 1,000 tokens or so. The limit is higher because each microbatch repeats a shared prefix.
_MOST_CPU_TOKENS = 4096

Headroom = Callable[[Placement, int], float]
"""Gives the bytes left on the fullest GPU when a microbatch holds so many tokens. 0 tokens means between steps.

Training measures the headroom with trial passes, and `llmft plan` calculates it.
"""


@dataclass(frozen=True)
class LargestStep:
    """The most work that one rank can get in a step."""

    lengths: tuple[int, ...]
    """The lengths of the sequences in the longest example, which is never split."""
    examples: int
    fewest_microbatches: int

    def fullest_microbatch(self, tokens: int) -> list[tuple[int, ...]]:
        """Fills a microbatch of `tokens` with copies of the longest example, and returns each example's lengths.

        With a longest example of (30, 20), 120 tokens give (30, 20), (30, 20) and (20,).
        """
        copies, rest = divmod(tokens, sum(self.lengths))
        return [self.lengths] * copies + ([(rest,)] if rest > 1 else [])


def longest_example(data: ExampleSet, rules: PackingRules) -> tuple[int, ...]:
    """The lengths of unrelated sequences that take as much memory as the data's costliest example."""
    longest = data.longest_sequence
    sequences = len(data[0])
    if sequences == 1 or not (rules.packed and rules.shares_prefixes):
        return (longest,) * sequences
    # A pair's prompt is computed only once, which nearly halves the cost of a pair with a long prompt.
    highest_cost = 0
    for index in np.argsort(-data.lengths):
        if data.lengths[index] <= highest_cost:
            break
        computed = computed_tokens([data[index]], rules) + sequences  # add back each sequence's last token
        highest_cost = max(highest_cost, computed + int(rules.shared_token_cost * (data.lengths[index] - computed)))
    return longest, max(highest_cost - longest, 2)


def checkpoint_bytes(recipe: Recipe, trainable_parameters: int) -> int:
    fp32_copies = 1
    if not recipe.save_weights_only:
        fp32_copies += len(moment_kinds(recipe.optimizer)) + recipe.objective.uses_start_weights
    return 4 * fp32_copies * trainable_parameters


def fit_to_memory(
    placement: Placement,
    recipe: Recipe,
    spec: ModelSpec,
    step: LargestStep,
    is_gpu: bool,
    headroom: Headroom | None,
) -> Placement:
    """Decides the recomputation, MLP tiles and microbatch sizes. On a GPU of unknown size, `headroom` is None."""
    mode = recipe.recomputation(is_gpu)
    size = recipe.device_train_microbatch_size
    seq_len = recipe.seq_len_of(recipe.train_loader)
    longest = sum(step.lengths)
    most_examples = math.ceil(step.examples / step.fewest_microbatches)
    config = spec.base.config
    context = placement.degrees.context
    tokens = longest if is_gpu else max(cpu_tokens(config, 0) * context, longest)
    if size != "auto":
        tokens = size * seq_len

    if mode and not recipe.model.router_aux_loss_coef and _needs_tiles(placement, spec, longest, is_gpu, headroom):
        placement = replace(placement, mlp_tiles=MLP_TILES)
    if mode is True:
        placement = replace(placement, kept_blocks=0)
    elif mode == "auto" and not is_gpu:
        kept = _cpu_kept_blocks(config, math.ceil(max(tokens, longest) / context), placement.degrees.world_size)
        placement = replace(placement, kept_blocks=kept, mlp_tiles=1 if kept else placement.mlp_tiles)
    elif mode == "auto" and headroom:
        placement = _recomputing_what_it_must(placement, headroom, max(min(tokens, most_examples * longest), longest))

    # Offloaded activations take no GPU memory, so a microbatch that grew to fill the GPU would fill the host instead.
    if size == "auto" and is_gpu and headroom and not placement.offloads_activations:
        most = min(most_examples, _MOST_GPU_TOKENS * context // longest)
        tokens *= max(largest_that_fits(lambda examples: headroom(placement, examples * longest), most), 1)
    eval_tokens = recipe.device_eval_batch_size * seq_len if recipe.device_eval_batch_size else tokens
    return replace(placement, microbatch_tokens=tokens, eval_microbatch_tokens=eval_tokens)


def may_need_tiles(tokens: int, is_gpu: bool) -> bool:
    """MLPs are tiled only for an example that is longer than any automatic microbatch."""
    return tokens > (_MOST_GPU_TOKENS if is_gpu else _MOST_CPU_TOKENS)


def _needs_tiles(placement: Placement, spec: ModelSpec, tokens: int, is_gpu: bool, headroom: Headroom | None) -> bool:
    """Tiles cost time, so a GPU goes without them if it has room for a whole MLP's activations and their gradients."""
    if not may_need_tiles(tokens, is_gpu) or not spec.can_tile_mlps:
        return False
    if headroom is None:
        return True
    local_tokens = tokens // placement.degrees.head_splits
    width = _mlp_width(spec.base.config.get_text_config())
    untiled_bytes = _MLP_TENSORS * width * local_tokens * placement.dtype.itemsize
    return headroom(replace(placement, kept_blocks=0, mlp_tiles=MLP_TILES), tokens) < untiled_bytes


def _mlp_width(config: PreTrainedConfig) -> int:
    """The width of one token inside an MLP. In an MoE layer, each chosen expert also gets a copy of the token."""
    dense_width = max(size or 4 * config.hidden_size for size in per_layer(config, "intermediate_size"))
    top_k = getattr(config, "num_experts_per_tok", None) or 0
    expert_width = getattr(config, "moe_intermediate_size", None) or dense_width
    return int(max(dense_width, top_k * (expert_width + config.hidden_size)))


def _recomputing_what_it_must(placement: Placement, headroom: Headroom, tokens: int) -> Placement:
    deepest = max(len(stage.blocks) for stage in placement.stages)
    kept = largest_that_fits(lambda kept: headroom(replace(placement, kept_blocks=kept), tokens), deepest)
    return replace(placement, kept_blocks=kept)


def largest_that_fits(headroom_at: Callable[[int], float], most: int) -> int:
    """Finds the largest size from 0 to `most` that leaves any headroom. It extrapolates, and at most doubles each time.

    Only sizes that are predicted to fit are tried: running out of memory would leave ranks at different collectives.
    If 100 bytes are free and each unit of size takes 8, it tries 0, 1, 2, 4, 8 and 12.
    """
    size = 0
    headroom = headroom_at(0)
    candidate = min(most, 1) if headroom > 0 else 0
    while candidate > size:
        remaining = headroom_at(candidate)
        if remaining < 0:
            break
        bytes_per_unit = max((headroom - remaining) / (candidate - size), 1.0)
        size = candidate
        headroom = remaining
        candidate = min(size + int(headroom / bytes_per_unit), 2 * size, most)
    return size


def measured_headroom(engine: Engine, step: LargestStep, memory: int, head: Head) -> Headroom:
    """Measures with passes of the worst case, where every token is a target and nothing is shared. It is collective."""
    usable = devices.usable_memory(engine.topology.device, memory)
    stage_index = engine.topology.index("pipeline")
    usable -= engine.placement.pipeline_buffer_bytes(
        stage_index, sum(step.lengths) * step.examples // engine.topology.degrees.context
    )
    random = np.random.default_rng(0)

    def sequence(length: int) -> Tokens:
        return Tokens(random.integers(0, 64, length, dtype=np.int32), np.arange(length) > 0)

    def headroom(placement: Placement, tokens: int) -> float:
        engine.resize(placement)
        examples = [Example(tuple(map(sequence, lengths))) for lengths in step.fullest_microbatch(tokens)]
        return engine.headroom_after(examples, usable, head)

    return headroom


def cpu_tokens(config: PreTrainedConfig, longest: int) -> int:
    """The tokens in a microbatch on a CPU. This follows from the model's shape, and never from the free memory."""
    token_bytes = _kept_bytes(config) * getattr(config.get_text_config(), "num_hidden_layers", 1)
    return max(min(_CPU_ACTIVATION_BYTES // token_bytes // 256 * 256, _MOST_CPU_TOKENS), longest)


def _cpu_kept_blocks(config: PreTrainedConfig, tokens: int, ranks: int) -> int:
    return int(_CPU_ACTIVATION_SHARE * psutil.virtual_memory().total / ranks / (_kept_bytes(config) * tokens))


def _kept_bytes(config: PreTrainedConfig) -> int:
    """The bytes that one block keeps of one token for backward, in fp32."""
    return KEPT_WIDTHS * 4 * getattr(config.get_text_config(), "hidden_size", 1)


def key_value_widths(config: PreTrainedConfig) -> float:
    """The size of a token's keys and values in one block, in multiples of the hidden size."""
    heads = max(count or 1 for count in per_layer(config, "num_attention_heads"))
    key_value_heads = max(count or heads for count in per_layer(config, "num_key_value_heads"))
    hidden = getattr(config, "hidden_size", None)
    head_dim = max(size or 0 for size in per_layer(config, "head_dim"))
    return 2 * key_value_heads * (head_dim / hidden if hidden and head_dim else 1 / heads)

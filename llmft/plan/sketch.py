"""Estimates a layout's memory and step time by formula, which takes microseconds where tracing takes seconds.

The memory errs low, so it can only rule layouts out. The time only ranks them: its rates are round figures for a node
of H100s, and only FSDP's traffic is assumed to overlap with computation.
"""

import math

from llmft.config.recipe import Recipe
from llmft.layout.memory import key_value_widths
from llmft.layout.placer import keeps_base_gathered
from llmft.optim.optimizer import moment_kinds
from llmft.plan.estimate import Estimate
from llmft.plan.hardware import Hardware

_FLOPS = 400e12
# These bandwidths are in bytes a second, for each GPU.
_WITHIN_A_NODE = 150e9
_BETWEEN_NODES = 25e9
_TO_THE_HOST = 20e9
# For each token, a block keeps this many hidden sizes for its backward, and uses this many while it runs.
_KEPT_WIDTHS = 12
_WORKING_WIDTHS = 8
_OVERLAP = 0.75
_NF4_BYTES = 0.5625
_AUTOMATIC_TOKENS = 8192  # This is the size of a typical automatic microbatch.


class Sketch:
    """Rough figures for one rank of `recipe`, which is a variant of the recipe that `known` estimates."""

    def __init__(self, known: Estimate, recipe: Recipe, hardware: Hardware) -> None:
        """Raises `LayoutError` if the degrees do not fit the ranks."""
        self._known = known
        self._recipe = recipe
        self._hardware = hardware
        self._config = known.model.spec.base.config.get_text_config()
        self.degrees = hardware.degrees(recipe)
        self._element_size = hardware.dtype(recipe).itemsize
        self.recomputes = recipe.recomputation(hardware.is_gpu)
        self.peak = self.host_bytes = 0.0
        self._add_weights()
        self._add_activations()

    def _add_weights(self) -> None:
        """`_frozen_bytes` and `_trainable` are for one stage and one tensor-parallel rank, before FSDP shards them."""
        recipe = self._recipe
        model = self._known.model
        degrees = self.degrees
        fsdp = self._recipe.fsdp_config
        parts = degrees.tensor * degrees.pipeline
        has_new_adapters = recipe.model.uses_lora and not model.spec.lora
        self._trainable = 0 if has_new_adapters else model.trainable_parameters / parts
        frozen = model.total_parameters / parts - self._trainable
        self._frozen_bytes = frozen * (_NF4_BYTES if recipe.model.quantization else self._element_size)
        self._keeps_base = False
        if fsdp and degrees.shard > 1 and recipe.model.uses_lora:
            self._keeps_base = keeps_base_gathered(fsdp, self._frozen_bytes, self._hardware.memory)
        copies = 2 + len(moment_kinds(recipe.optimizer))  # Weights, gradients and moments are all in fp32.
        self._hold((self._frozen_bytes + 4 * copies * self._trainable) / degrees.shard, bool(fsdp and fsdp.cpu_offload))
        if self._keeps_base:
            self.peak += self._frozen_bytes

    def _add_activations(self) -> None:
        recipe = self._recipe
        work = self._known.workload
        degrees = self.degrees
        fsdp = self._recipe.fsdp_config
        limit = recipe.seq_len_of(recipe.train_loader)
        size = recipe.device_train_microbatch_size
        is_shortened = limit < self._known.recipe.seq_len_of(self._known.recipe.train_loader)
        self._longest = min(work.longest, limit) if is_shortened else work.longest
        self._examples = work.examples_per_rank(degrees.data)
        tokens = example_tokens = self._longest * work.sequences_per_example
        self._capacity = max(_AUTOMATIC_TOKENS * degrees.context if size == "auto" else size * limit, example_tokens)
        if size != "auto":
            tokens = min(self._capacity, example_tokens * math.ceil(self._examples / degrees.pipeline))
        hidden_states = tokens * self._config.hidden_size * self._element_size / degrees.head_splits
        # A pipeline's first stage has a microbatch in flight for each stage.
        blocks = self._known.placement.block_count * min(self._examples / degrees.pipeline, 1)
        self._kept = hidden_states * blocks * (1 if self.recomputes else _KEPT_WIDTHS)
        self._hold(self._kept, bool(fsdp and fsdp.activation_cpu_offload))
        self.peak += hidden_states * _WORKING_WIDTHS

    def _hold(self, size: float, is_offloaded: bool) -> None:
        if is_offloaded and self._hardware.is_gpu:
            self.host_bytes += size
        else:
            self.peak += size

    def step_seconds(self) -> float:
        known = self._known
        degrees = self.degrees
        recomputed = self._recomputed_share()
        mean = min(known.workload.mean, self._longest)
        sequences = self._examples * known.workload.sequences_per_example
        microbatches = min(max(math.ceil(sequences * mean / self._capacity), degrees.pipeline), self._examples)
        flops = sequences * known.model.flops.total([mean], mean) / degrees.head_splits / degrees.pipeline

        # Hidden states pass through this rank's blocks forward, backward, and once more if the blocks are recomputed.
        blocks = known.placement.block_count / degrees.pipeline * (2 + recomputed)
        hidden_states = sequences * mean / degrees.context * self._config.hidden_size * self._element_size * blocks
        exchanged = hidden_states * (2 + key_value_widths(self._config)) / degrees.tensor
        gathered = (0 if self._keeps_base else self._frozen_bytes) + self._trainable * self._element_size
        sharded = microbatches * (2 * gathered + 4 * self._trainable)
        computing = flops * (1 + recomputed / 3) / _FLOPS
        sharding = self._collective_seconds(sharded, degrees.shard, degrees.shard * degrees.tensor)
        passes = (
            computing
            + sharding
            - _OVERLAP * min(computing, sharding)
            + self._collective_seconds(4 * hidden_states, degrees.tensor, degrees.tensor)
            + self._collective_seconds(exchanged, degrees.context, degrees.head_splits)
            + 2 * microbatches * self.host_bytes / _TO_THE_HOST
        )
        with_bubble = passes * (microbatches + degrees.pipeline - 1) / microbatches
        stage_ranks = degrees.world_size // degrees.pipeline
        return with_bubble + self._collective_seconds(
            8 * self._trainable / degrees.shard, degrees.replicate, stage_ranks
        )

    def _recomputed_share(self) -> float:
        if self.recomputes != "auto" or not self._hardware.usable:
            return float(bool(self.recomputes))
        return 1 - min(max(self._hardware.usable - self.peak, 0) / (self._kept * _KEPT_WIDTHS), 1)

    def _collective_seconds(self, size: float, ranks: int, spanned_ranks: int) -> float:
        """Returns the time of a ring collective among `ranks`, whose first and last are `spanned_ranks` apart."""
        rate = _WITHIN_A_NODE if spanned_ranks <= self._hardware.ranks_per_node else _BETWEEN_NODES
        return size * (ranks - 1) / ranks / rate

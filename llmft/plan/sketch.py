"""A layout's memory and time by formula, which takes microseconds where tracing takes seconds.

The memory errs low, so it only rules layouts out. The time only ranks them: its rates are round figures for a node of
H100s, and only FSDP's traffic overlaps with computing.
"""

import math

from llmft.config.recipe import Recipe
from llmft.layout.memory import key_value_widths
from llmft.layout.placer import keeps_base_gathered
from llmft.optim.optimizer import moment_kinds
from llmft.plan.estimate import Estimate
from llmft.plan.hardware import Hardware

_FLOPS = 400e12
_WITHIN_A_NODE, _BETWEEN_NODES, _TO_THE_HOST = 150e9, 25e9, 20e9  # bytes a second, for each GPU
_KEPT_WIDTHS, _WORKING_WIDTHS = 12, 8  # hidden sizes for each token: kept by a block, and in use inside one
_OVERLAP = 0.75
_NF4_BYTES = 0.5625
_AUTOMATIC_TOKENS = 8192  # a typical automatic microbatch


class Sketch:
    """Of one rank, for a variant of the recipe that `known` is the estimate of."""

    def __init__(self, known: Estimate, recipe: Recipe, hardware: Hardware) -> None:
        """Raises `LayoutError` if the degrees do not fit the ranks."""
        self._known, self._recipe, self._hardware = known, recipe, hardware
        self._config = known.model.spec.base.config.get_text_config()
        self.degrees, self._width = hardware.degrees(recipe), hardware.dtype(recipe).itemsize
        self.recomputes = recipe.recomputation(hardware.is_gpu)
        self.peak = self.host_bytes = 0.0
        self._add_weights()
        self._add_activations()

    def _add_weights(self) -> None:
        """`_frozen_bytes` and `_trainable` are those of a stage and a tensor-parallel rank, before any sharding."""
        recipe, model, degrees, fsdp = self._recipe, self._known.model, self.degrees, self._recipe.fsdp_config
        parts, has_new_adapters = degrees.tensor * degrees.pipeline, recipe.model.uses_lora and not model.spec.lora
        self._trainable = 0 if has_new_adapters else model.trainable_parameters / parts
        frozen = model.total_parameters / parts - self._trainable
        self._frozen_bytes = frozen * (_NF4_BYTES if recipe.model.quantization else self._width)
        self._keeps_base = False
        if fsdp and degrees.shard > 1 and recipe.model.uses_lora:
            self._keeps_base = keeps_base_gathered(fsdp, self._frozen_bytes, self._hardware.memory)
        copies = 2 + len(moment_kinds(recipe.optimizer))
        self._hold((self._frozen_bytes + 4 * copies * self._trainable) / degrees.shard, bool(fsdp and fsdp.cpu_offload))
        if self._keeps_base:
            self.peak += self._frozen_bytes

    def _add_activations(self) -> None:
        recipe, work, degrees, fsdp = self._recipe, self._known.workload, self.degrees, self._recipe.fsdp_config
        limit, size = recipe.seq_len_of(recipe.train_loader), recipe.device_train_microbatch_size
        is_shortened = limit < self._known.recipe.seq_len_of(self._known.recipe.train_loader)
        self._longest = min(work.longest, limit) if is_shortened else work.longest
        self._examples = work.examples_per_rank(degrees.data)
        tokens = example_tokens = self._longest * work.sequences_per_example
        self._capacity = max(_AUTOMATIC_TOKENS * degrees.context if size == "auto" else size * limit, example_tokens)
        if size != "auto":
            tokens = min(self._capacity, example_tokens * math.ceil(self._examples / degrees.pipeline))
        hidden_states = tokens * self._config.hidden_size * self._width / degrees.head_splits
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
        known, degrees, recomputed = self._known, self.degrees, self._recomputed_share()
        mean = min(known.workload.mean, self._longest)
        sequences = self._examples * known.workload.sequences_per_example
        microbatches = min(max(math.ceil(sequences * mean / self._capacity), degrees.pipeline), self._examples)
        flops = sequences * known.model.flops.total([mean], mean) / degrees.head_splits / degrees.pipeline

        # The hidden states that enter this rank's blocks, forward, backward, and once more if they are recomputed.
        blocks = known.placement.block_count / degrees.pipeline * (2 + recomputed)
        hidden_states = sequences * mean / degrees.context * self._config.hidden_size * self._width * blocks
        exchanged = hidden_states * (2 + key_value_widths(self._config)) / degrees.tensor
        gathered = (0 if self._keeps_base else self._frozen_bytes) + self._trainable * self._width
        sharded = microbatches * (2 * gathered + 4 * self._trainable)
        computing = flops * (1 + recomputed / 3) / _FLOPS
        sharding = self._sending(sharded, degrees.shard, degrees.shard * degrees.tensor)
        passes = (
            computing
            + sharding
            - _OVERLAP * min(computing, sharding)
            + self._sending(4 * hidden_states, degrees.tensor, degrees.tensor)
            + self._sending(exchanged, degrees.context, degrees.head_splits)
            + 2 * microbatches * self.host_bytes / _TO_THE_HOST
        )
        with_bubble = passes * (microbatches + degrees.pipeline - 1) / microbatches
        stage_ranks = degrees.world_size // degrees.pipeline
        return with_bubble + self._sending(8 * self._trainable / degrees.shard, degrees.replicate, stage_ranks)

    def _recomputed_share(self) -> float:
        if self.recomputes != "auto" or not self._hardware.usable:
            return float(bool(self.recomputes))
        return 1 - min(max(self._hardware.usable - self.peak, 0) / (self._kept * _KEPT_WIDTHS), 1)

    def _sending(self, size: float, ranks: int, spanned_ranks: int) -> float:
        """The seconds of a ring collective among `ranks`, the first and last of which are `spanned_ranks` apart."""
        rate = _WITHIN_A_NODE if spanned_ranks <= self._hardware.ranks_per_node else _BETWEEN_NODES
        return size * (ranks - 1) / ranks / rate

"""A placement says how one model is spread over the ranks and what it recomputes. It is a plain value.

`layout/placer.py` and `layout/memory.py` decide it, once. `parallel/` applies it, `plan/` prices it, and `verify`
forces its modes on a tiny model. Modules and parameters are named as in the PEFT or transformers model.
"""

from dataclasses import dataclass

import torch

from llmft.distributed.topology import Degrees


@dataclass(frozen=True)
class FsdpPolicy:
    gather_dtype: torch.dtype
    """The dtype in which trainable weights are gathered. Frozen weights are gathered as they are stored."""
    reduce_dtype: torch.dtype
    offloads: bool
    """Whether shards, gradients and optimizer state live in host memory."""
    keeps_base_gathered: bool
    reduces_once: bool
    """Whether unsharded gradients accumulate through a step and are reduced only after its last microbatch."""
    sums_replicas_once: bool
    """Whether the replicas all-reduce only after the last microbatch, even if the shards reduce after each one."""


@dataclass(frozen=True)
class FsdpUnit:
    """Parameters that are gathered together, just before one module runs."""

    module: str | None
    """The name of that module, which is a block or the embedding. None stands for the whole model."""
    holders: tuple[str, ...]
    """The names of the modules that directly hold the unit's parameters."""
    holds_adapters: bool
    trains: bool
    reshards_after_forward: bool
    stays_gathered: bool
    """Whether the unit stays gathered for the whole run."""
    adapter: int | None = None
    """In a job, the adapter whose weights these are. The unit runs only in passes that have that adapter's examples."""


@dataclass(frozen=True)
class Stage:
    """What the ranks of one pipeline stage hold. Without a pipeline there is one stage, with everything."""

    blocks: range
    holds_embedding: bool = True
    holds_head: bool = True
    parameters: tuple[str, ...] = ()
    units: tuple[FsdpUnit, ...] = ()
    """The stage's FSDP units. An inner unit comes before the units that enclose it."""


@dataclass(frozen=True)
class Placement:
    degrees: Degrees
    stages: tuple[Stage, ...]
    on_every_stage: frozenset[str] = frozenset()
    """Small parameters outside the blocks, and a trainable tied embedding. Their gradients are summed over stages."""
    sequence_parallel: bool = False
    fsdp: FsdpPolicy | None = None
    """It is None under DDP and in a single process."""

    dtype: torch.dtype = torch.float32
    """The dtype in which matmuls run."""
    hidden_dtype: torch.dtype = torch.float32
    """The dtype of the hidden states that travel between stages."""
    hidden_size: int = 0
    fuses_kernels: bool = False
    compiles: bool = False
    offloads_activations: bool = False

    kept_blocks: int | None = None
    """How many blocks at the end of each stage keep their activations. The others are recomputed. None keeps all."""
    mlp_tiles: int = 1
    """The number of parts into which the tokens are split, so that each MLP runs on one part at a time."""
    microbatch_tokens: int = 2048
    """The most tokens in a training microbatch. Under context parallelism, this counts the whole row."""
    eval_microbatch_tokens: int = 2048

    def recomputed_blocks(self, stage: Stage) -> range:
        kept = len(stage.blocks) if self.kept_blocks is None else min(self.kept_blocks, len(stage.blocks))
        return range(stage.blocks.start, stage.blocks.stop - kept)

    @property
    def recomputed_count(self) -> int:
        return sum(len(self.recomputed_blocks(stage)) for stage in self.stages)

    @property
    def block_count(self) -> int:
        return self.stages[-1].blocks.stop

    def pipeline_buffer_bytes(self, stage_index: int, step_tokens: int) -> int:
        """The size of the receive buffers in torch's schedule: one for each microbatch from each neighbouring stage."""
        neighbours = int(stage_index > 0) + int(stage_index < len(self.stages) - 1)
        return neighbours * step_tokens * self.hidden_size * self.hidden_dtype.itemsize

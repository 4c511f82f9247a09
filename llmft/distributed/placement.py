"""Where everything goes, as a plain value.

`layout/placer.py` and `layout/memory.py` decide it, once. `parallel/` applies it, `plan/` prices it, and `verify`
forces its modes on a tiny model. Modules and parameters are named as in the PEFT or transformers model.
"""

from dataclasses import dataclass

import torch

from llmft.distributed.topology import Degrees


@dataclass(frozen=True)
class FsdpPolicy:
    gather_dtype: torch.dtype
    """Of trainable weights. Frozen ones are gathered as they are stored."""
    reduce_dtype: torch.dtype
    offloads: bool
    """Shards, gradients and optimizer state live in host memory."""
    keeps_base_gathered: bool
    reduces_once: bool
    """Whole gradients add up through a step and are reduced after its last microbatch, instead of after each."""
    sums_replicas_once: bool
    """When the shards reduce after each microbatch, the replicas still sum only after the last."""


@dataclass(frozen=True)
class FsdpUnit:
    """Parameters that are gathered together, just before one module runs."""

    module: str | None
    """That module: a block or the embedding. None is the whole model."""
    holders: tuple[str, ...]
    """The modules whose own parameters are in the unit."""
    holds_adapters: bool
    trains: bool
    reshards_after_forward: bool
    stays_gathered: bool
    """For the whole run."""
    adapter: int | None = None
    """Of a job's several, the one whose weights these are. The unit runs only in passes that have its examples."""


@dataclass(frozen=True)
class Stage:
    """What the ranks of one pipeline stage hold. Without a pipeline there is one stage, with everything."""

    blocks: range
    holds_embedding: bool = True
    holds_head: bool = True
    parameters: tuple[str, ...] = ()
    units: tuple[FsdpUnit, ...] = ()
    """Inner units come before those around them."""


@dataclass(frozen=True)
class Placement:
    degrees: Degrees
    stages: tuple[Stage, ...]
    on_every_stage: frozenset[str] = frozenset()
    """Small parameters outside the blocks, and a trainable tied embedding. Their gradients are summed over stages."""
    sequence_parallel: bool = False
    fsdp: FsdpPolicy | None = None
    """None is DDP, or one process."""

    dtype: torch.dtype = torch.float32
    """Of the matmuls."""
    hidden_dtype: torch.dtype = torch.float32
    """Of the hidden states that travel between stages."""
    hidden_size: int = 0
    fuses_kernels: bool = False
    compiles: bool = False
    offloads_activations: bool = False

    kept_blocks: int | None = None
    """The last so many blocks of each stage keep their activations, and the others are recomputed. None keeps all."""
    mlp_tiles: int = 1
    """The parts of the tokens on which each MLP runs in turn."""
    microbatch_tokens: int = 2048
    """Of the whole row, under context parallelism."""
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
        """torch's schedule has a buffer for each microbatch of the step that comes from each neighbouring stage."""
        neighbours = int(stage_index > 0) + int(stage_index < len(self.stages) - 1)
        return neighbours * step_tokens * self.hidden_size * self.hidden_dtype.itemsize

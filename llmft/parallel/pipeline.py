"""Pipeline parallelism on torch's 1F1B schedule.

Every stage runs the model's own forward, so masks and positions are made where they are needed and only hidden states
travel. What belongs to other stages is hollowed out: earlier blocks return what arrived, and a later one ends
the pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from llmft.errors import LayoutError
from llmft.microbatch import Microbatch, Scores
from llmft.parallel.fsdp import Sharding
from llmft.parallel.passes import LossOf, Passes
from llmft.parallel.wrapping import hidden_input
from llmft.topology import Topology

KEY = "pp_config.pipeline_parallel_degree"
_MATMUL_SHARE = 0.75  # of a block's time; the rest is attention and element-wise work


@dataclass
class Stage:
    blocks: list[nn.Module]
    width: int
    on_every_stage: set[str] = field(default_factory=set)
    """Small parameters outside the blocks, and a trainable tied embedding. Their gradients are summed over stages."""
    arrived: Tensor | None = None
    leaving: Tensor | None = None


class _StageEnds(Exception):
    pass


def check_depth(blocks: int, stages: int) -> None:
    if stages > blocks:
        raise LayoutError(
            f"{KEY}: the model has {blocks} blocks, so {stages} stages cannot each get one. Use 1 to {blocks}."
        )


def head_cost(transformer: Any, blocks: nn.ModuleList) -> float:
    """The time of the output head, in blocks, from the weights that a token meets. For the plain model."""
    config = transformer.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None)
    # Fused experts have three dimensions, and a token meets only the chosen ones.
    met = sum(p.numel() * (chosen / len(p) if chosen and p.ndim == 3 else 1) for p in blocks.parameters())
    return _MATMUL_SHARE * transformer.get_output_embeddings().weight.numel() * len(blocks) / max(met, 1)


def stage_blocks(blocks: int, stages: int, head_cost: float) -> list[range]:
    """Each stage's blocks, so that the stages take equally long with the head on the last. Each gets at least one.

    32 blocks in 4 stages, with a head worth 1.8 blocks, are split 8, 9, 8 and 7.
    """
    share = (blocks + head_cost) / stages
    bounds = [min(round(share * stage), blocks - (stages - stage)) for stage in range(stages + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def cut_stage(
    model: nn.Module, transformer: Any, blocks: nn.ModuleList, topology: Topology, returns_tuple: bool, head_cost: float
) -> Stage:
    """Drop the parameters of other stages. `returns_tuple` says how this model's blocks return their output."""
    index, stages = topology.index("pipeline"), topology.degrees.pipeline
    own = stage_blocks(len(blocks), stages, head_cost)[index]
    start, stop = own.start, own.stop
    embedding, head = transformer.get_input_embeddings(), transformer.get_output_embeddings()
    stage = Stage(list(blocks[start:stop]), transformer.config.get_text_config().hidden_size)
    width, dtype = embedding.weight.shape[1], embedding.weight.dtype
    is_shared = any(parameter.requires_grad for parameter in set(embedding.parameters()) & set(head.parameters()))
    placed = {*blocks.parameters(), *([] if is_shared else [*embedding.parameters(), *head.parameters()])}
    stage.on_every_stage = {name for name, parameter in model.named_parameters() if parameter not in placed}

    def arrive(*args: Any, **kwargs: Any) -> Any:
        return (stage.arrived,) if returns_tuple else stage.arrived

    def leave(*args: Any, **kwargs: Any) -> None:
        stage.leaving = hidden_input(args, kwargs)
        raise _StageEnds

    for position, block in enumerate(blocks):
        if not start <= position < stop:
            _hollow(block, arrive if position < start else leave)
    if index > 0 and not is_shared:
        _hollow(embedding, lambda ids, *args, **kwargs: torch.zeros(*ids.shape, width, dtype=dtype, device=ids.device))
    if index < stages - 1 and not is_shared:
        _hollow(head, leave)
    return stage


def end_with_stage(stage: Stage, forward: Callable[..., Any], microbatch: Microbatch) -> Any:
    """Goes around the scorer's forward, inside FSDP's hooks, which must see the pass return."""
    try:
        return forward(microbatch)
    except _StageEnds:
        hidden, stage.leaving = stage.leaving, None
        return (hidden, None, None)


def _hollow(module: nn.Module, forward: Callable[..., Any]) -> None:
    for part in list(module.modules()):
        for name, _ in list(part.named_parameters(recurse=False, remove_duplicate=False)):
            part.register_parameter(name, None)
    module.forward = forward


class PipelinePasses(Passes):
    def __init__(
        self,
        scorer: nn.Module,
        topology: Topology,
        dtype: torch.dtype,
        sharding: Sharding,
        stage: Stage,
        hidden_dtype: torch.dtype,
    ) -> None:
        super().__init__(scorer, topology, dtype, sharding)
        self._stage, self._hidden_dtype = stage, hidden_dtype
        self._index, self._stages = topology.index("pipeline"), topology.degrees.pipeline

    @property
    def held_bytes_per_token(self) -> int:
        """torch's schedule has a buffer for each microbatch that comes from each neighbour."""
        neighbours = (self._index > 0) + (self._index < self._stages - 1)
        return neighbours * self._stage.width * self._hidden_dtype.itemsize

    def _train(self, microbatches: Sequence[Microbatch], loss_of: LossOf, seeds: Sequence[int]) -> None:
        remaining = iter(enumerate(microbatches))

        def forward(arrived: Tensor) -> Tensor:
            index, microbatch = next(remaining)
            output = self._through_stage(arrived, microbatch, loss_of, seeds[index])
            output = output if output.requires_grad else output.requires_grad_()  # a stage with nothing to train
            output.register_hook(lambda _: self.sharding.before_backward(is_last=index == len(microbatches) - 1))
            return output

        # The shapes are fixed for a schedule but change from step to step, and a schedule is cheap to make.
        hidden = self._hidden_for(microbatches[0], "meta").requires_grad_()
        is_first, is_last = self._index == 0, self._index == self._stages - 1
        stage = PipelineStage(
            _Calling(forward),
            self._index,
            self._stages,
            self.topology.device,
            input_args=torch.empty(1, device="meta") if is_first else hidden,
            output_args=torch.empty(1, device="meta", requires_grad=True) if is_last else hidden,
            group=self.topology.group("pipeline"),
        )
        schedule = Schedule1F1B(stage, len(microbatches), loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
        unused = torch.zeros(len(microbatches), device=self.topology.device)
        schedule.step(*[unused] * is_first, target=unused if is_last else None, return_outputs=False)

    def _infer(self, microbatches: Sequence[Microbatch], consume: Callable[[Microbatch, Scores], Any]) -> None:
        group = self.topology.group("pipeline")
        for microbatch in microbatches:
            hidden = self._hidden_for(microbatch, self.topology.device)
            if self._index > 0:
                torch.distributed.recv(hidden, group=group, group_src=self._index - 1)
            output = self._through_stage(hidden, microbatch, consume, None)
            if self._index < self._stages - 1:
                torch.distributed.send(output, group=group, group_dst=self._index + 1)

    def _through_stage(self, arrived: Tensor, microbatch: Microbatch, finish: LossOf, seed: int | None) -> Any:
        self._stage.arrived = arrived
        microbatch, scores = self._score(microbatch, seed)
        self._stage.arrived = None
        if self._index < self._stages - 1:
            return scores.log_probs.to(self._hidden_dtype).contiguous()  # the hidden states, in their place
        result = finish(microbatch, scores)
        return result.reshape(1) if torch.is_grad_enabled() else result

    def _hidden_for(self, microbatch: Microbatch, device: torch.device | str) -> Tensor:
        return torch.empty(*microbatch.input_ids.shape, self._stage.width, dtype=self._hidden_dtype, device=device)


class _Calling(nn.Module):
    """Keeps the FSDP units out of the schedule's sight; it would hold every block gathered for the whole step."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function

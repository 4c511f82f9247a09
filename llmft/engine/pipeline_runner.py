"""Runs a stage's microbatches on torch's 1F1B schedule. `parallel/pipeline.py` cuts the model into stages."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from llmft.distributed.placement import Placement
from llmft.distributed.topology import Topology
from llmft.engine.runner import Consume, LossOf, Runner
from llmft.model.forward.heads import Head
from llmft.model.forward.scorer import Scorer
from llmft.parallel.fsdp import FsdpUnits
from llmft.parallel.pipeline import StageInput
from llmft.types.microbatch import Microbatch


class PipelineRunner(Runner):
    def __init__(
        self, scorer: Scorer, topology: Topology, placement: Placement, units: FsdpUnits, stage_input: StageInput
    ) -> None:
        super().__init__(scorer, topology, placement.dtype, units)
        self._input = stage_input
        self._hidden_size = placement.hidden_size
        self._hidden_dtype = placement.hidden_dtype
        self._index = topology.index("pipeline")
        self._stages = topology.degrees.pipeline
        self._is_first = self._index == 0
        self._is_last = self._index == self._stages - 1

    def _train(self, microbatches: Sequence[Microbatch], head: Head, loss_of: LossOf, seeds: Sequence[int]) -> None:
        remaining = iter(enumerate(microbatches))

        def forward(received: Tensor) -> Tensor:
            index, microbatch = next(remaining)
            output = self._through_stage(received, microbatch, head, loss_of, seeds[index])
            if self._is_last:
                output = output.reshape(1)
            if not output.requires_grad:  # this stage has nothing to train
                output.requires_grad_()
            output.register_hook(lambda _: self._before_backward(microbatches, index))
            return output

        # A schedule has fixed shapes, but ours change from step to step. Making a new schedule for each step is cheap.
        hidden = self._empty_hidden(microbatches[0], "meta").requires_grad_()
        stage = PipelineStage(
            _OpaqueModule(forward),
            self._index,
            self._stages,
            self.topology.device,
            input_args=torch.empty(1, device="meta") if self._is_first else hidden,
            output_args=torch.empty(1, device="meta", requires_grad=True) if self._is_last else hidden,
            group=self.topology.group("pipeline"),
        )
        schedule = Schedule1F1B(stage, len(microbatches), loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
        # The schedule requires an input and a target to split into microbatches, although `forward` uses neither.
        unused = torch.zeros(len(microbatches), device=self.topology.device)
        inputs = [unused] if self._is_first else []
        schedule.step(*inputs, target=unused if self._is_last else None, return_outputs=False)

    def _infer(self, microbatches: Sequence[Microbatch], head: Head, consume: Consume) -> None:
        group = self.topology.group("pipeline")
        for microbatch in microbatches:
            hidden = self._empty_hidden(microbatch, self.topology.device)
            if not self._is_first:
                torch.distributed.recv(hidden, group=group, group_src=self._index - 1)
            output = self._through_stage(hidden, microbatch, head, consume, None)
            if not self._is_last:
                torch.distributed.send(output, group=group, group_dst=self._index + 1)

    def _through_stage(
        self, received: Tensor, microbatch: Microbatch, head: Head, finish: Consume, seed: int | None
    ) -> Any:
        """Returns the hidden states for the next stage or, on the last stage, the result of `finish`."""
        self._input.hidden = received
        microbatch, output = self._forward(microbatch, head, seed)
        self._input.hidden = None
        return finish(microbatch, output) if self._is_last else output.to(self._hidden_dtype).contiguous()

    def _empty_hidden(self, microbatch: Microbatch, device: torch.device | str) -> Tensor:
        return torch.empty(*microbatch.input_ids.shape, self._hidden_size, dtype=self._hidden_dtype, device=device)


class _OpaqueModule(nn.Module):
    """Hides the FSDP units from the schedule, which would otherwise keep every block gathered for the whole step."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function

"""Runs a rank's microbatches one after the other: the forward pass and, in training, the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from llmft.distributed import device as devices
from llmft.distributed.topology import Topology
from llmft.model.adapters.low_rank import keeping_operands, renew_operands
from llmft.model.forward.heads import Head, HiddenStates
from llmft.model.forward.scorer import Scorer
from llmft.model.loading.architectures import for_the_language_model
from llmft.parallel.fsdp import FsdpUnits
from llmft.parallel.tensor import whole_sequences
from llmft.types.microbatch import Microbatch, Outputs

LossOf = Callable[[Microbatch, Outputs], Tensor]
Consume = Callable[[Microbatch, Outputs], object]
T = TypeVar("T")


class Runner:
    def __init__(self, scorer: Scorer, topology: Topology, dtype: torch.dtype, units: FsdpUnits) -> None:
        self.scorer = scorer
        self.topology = topology
        self.dtype = dtype
        self.units = units
        self.compiles_blocks = False
        self._lora_operands: dict[Any, Any] = {}

    def use_adapters(self, adapters: Sequence[int]) -> None:
        """Names the adapters of a job that have examples in the coming passes, on any rank."""
        if self.scorer.switch:
            self.scorer.switch.in_use = self.units.adapters_in_use = tuple(adapters)

    @property
    def reports(self) -> bool:
        """True on exactly one of the ranks that work on the same microbatches: the one whose results are counted."""
        is_last_stage = self.topology.index("pipeline") == self.topology.degrees.pipeline - 1
        return is_last_stage and self.topology.index("tensor") == 0 and self.topology.context_rank == 0

    def train(
        self,
        microbatches: Sequence[Microbatch],
        head: Head,
        loss_of: LossOf,
        seeds: Sequence[int],
        dropout: bool = True,
    ) -> None:
        """Accumulates the gradient of the summed losses. `seeds` has the seed of each microbatch's dropout."""
        self._set_training(dropout)
        self.scorer.read_ahead(microbatches)
        with self._casting_adapters_once():
            # Every tensor-parallel rank computes the whole loss, so each takes its share. See `parallel/tensor.py`.
            self._train(microbatches, head, lambda *scored: loss_of(*scored) / self.topology.degrees.tensor, seeds)
        head.after_passes()

    def _casting_adapters_once(self) -> AbstractContextManager[None]:
        """Stacks and casts LoRA's factors once for all of a step's microbatches, where that is possible.

        It is not under FSDP, which has no whole weights before a pass, nor in a job, whose stacks of adapters change
        with each microbatch.
        """
        if self.units.policy or self.scorer.switch:
            return nullcontext()
        renew_operands(self._lora_operands)
        return keeping_operands(self._lora_operands)

    def infer(self, microbatches: Sequence[Microbatch], head: Head, consume: Consume) -> None:
        self._set_training(False)
        self.scorer.read_ahead(microbatches)
        with torch.no_grad():
            self._infer(microbatches, head, consume)
        self.units.after_inference()
        head.after_passes()

    @torch.no_grad()
    def hidden_states(self, microbatch: Microbatch) -> HiddenStates:
        """Runs a teacher inside its student's pass. The weights stay gathered until `units.after_inference`."""
        states: HiddenStates = self.scorer(microbatch, None)
        return states

    @contextmanager
    def decoding(self, attention: str) -> Iterator[None]:
        """Prepares for `decode`, with this implementation of attention."""
        transformer = self.scorer.transformer
        usual = self.scorer.shortcuts.attention
        self._set_training(False)
        with ExitStack() as settings:
            if attention != usual:
                transformer.set_attn_implementation(for_the_language_model(transformer.config, attention))
                settings.callback(
                    transformer.set_attn_implementation, for_the_language_model(transformer.config, usual)
                )
            if self.compiles_blocks:  # a pass of sampling is too short to gain from compiling for its shape
                settings.enter_context(torch.compiler.set_stance("force_eager"))
            with torch.no_grad(), whole_sequences():
                yield
        self.units.after_inference()

    def decode(self, run: Callable[[], T], has_few_tokens: bool = False) -> T:
        """Runs one pass of sampling, which `run` makes with the scorer's methods."""
        with ExitStack() as settings:
            if has_few_tokens and self.scorer.mlp_tiles:
                settings.enter_context(self.scorer.mlp_tiles.suspended())
            with devices.autocast(self.topology.device, self.dtype):
                return self.scorer(run)

    def _train(self, microbatches: Sequence[Microbatch], head: Head, loss_of: LossOf, seeds: Sequence[int]) -> None:
        for index, microbatch in enumerate(microbatches):
            loss = loss_of(*self._forward(microbatch, head, seeds[index]))
            self._before_backward(microbatches, index)
            loss.backward()

    def _before_backward(self, microbatches: Sequence[Microbatch], index: int) -> None:
        self.units.before_backward(is_last=index == len(microbatches) - 1)
        # Backward may recompute blocks, which needs this microbatch's adapters. A pipeline has run later microbatches
        # since this one's forward, so the adapters are selected again.
        if self.scorer.switch:
            self.scorer.switch.select(microbatches[index])

    def _infer(self, microbatches: Sequence[Microbatch], head: Head, consume: Consume) -> None:
        for microbatch in microbatches:
            consume(*self._forward(microbatch, head))

    def _forward(self, microbatch: Microbatch, head: Head, seed: int | None = None) -> tuple[Microbatch, Any]:
        """Returns the microbatch after its move to the device, and the scorer's output."""
        if seed is not None:
            devices.seed(self.topology.device, seed)
        microbatch = microbatch.to(self.topology.device)
        with devices.autocast(self.topology.device, self.dtype):
            return microbatch, self.scorer(microbatch, head.for_microbatch(microbatch))

    def _set_training(self, is_training: bool) -> None:
        if self.scorer.training != is_training:
            self.scorer.train(is_training)

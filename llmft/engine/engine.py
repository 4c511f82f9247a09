"""Scores examples and computes gradients, with the same result on every rank and under every layout.

Every method but `batch` is collective: all ranks must call it, in the same order and with the same arguments.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from llmft.distributed import device as devices
from llmft.distributed.placement import Placement
from llmft.distributed.topology import Topology
from llmft.engine.batches import Batcher
from llmft.engine.packing import pack
from llmft.engine.runner import Runner
from llmft.errors import TaskFailure
from llmft.model.forward.heads import TOKEN_HEAD, Head
from llmft.model.forward.scorer import Scorer
from llmft.model.loading.initial_values import seed_of
from llmft.objectives.base import Objective
from llmft.parallel.blocks import Recomputation
from llmft.parallel.parameters import LocalParameters
from llmft.types.examples import Example, Tokens
from llmft.types.microbatch import Microbatch, Outputs, PackingRules
from llmft.types.scores import Scores

SCORED_PER_RANK = 128  # examples that `score` batches at a time: enough to fill microbatches, and quick to schedule


@dataclass(frozen=True)
class Loss:
    """The loss that one task wants the gradients of: its objective's mean over its examples of a step."""

    objective: Objective
    examples: Sequence[Example]
    seed: tuple[int, ...]
    scale: float = 1.0
    adapter: int = 0
    head: Head = TOKEN_HEAD


@dataclass(frozen=True)
class Gradients:
    by_name: dict[str, Tensor]
    """This rank's part of each gradient, still multiplied by the loss scale."""
    metrics: dict[str, float]
    """The objective's metrics, as means over the step."""
    norm: float
    """The norm of the whole gradient, without the loss scale."""
    flags: list[bool]
    """For each flag, whether any rank raised it."""
    failure: str | None = None
    """Why a plug-in could not compute the loss on some rank. If this is set, the other fields mean nothing."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.metrics["loss"]) and math.isfinite(self.norm)


@dataclass
class Engine:
    scorer: Scorer
    runner: Runner
    parameters: LocalParameters
    placement: Placement
    rules: PackingRules
    recomputation: Recomputation | None = None
    by_adapter: tuple[LocalParameters, ...] = ()
    """Each adapter's parameters, under the names that they have when that adapter is trained alone."""
    adapter: int = 0
    """The adapter that this engine scores with."""
    has_torn_weights: bool = False
    """Whether an error interrupted a change of the weights, so that they must not be saved."""

    def __post_init__(self) -> None:
        self.topology = self.runner.topology
        self.by_adapter = self.by_adapter or (self.parameters,)

    def for_adapter(self, adapter: int) -> "Engine":
        """Returns an engine for the same model that sees only this adapter's parameters."""
        return replace(self, parameters=self.by_adapter[adapter], adapter=adapter)

    @contextmanager
    def changing_weights(self) -> Iterator[None]:
        """Leaves `has_torn_weights` set if the body raises."""
        self.has_torn_weights = True
        yield
        self.has_torn_weights = False

    def pass_kind(self, objective: Objective, head: Head) -> Hashable:
        """Returns a key that is equal for tasks that can share microbatches."""
        switch = self.scorer.switch
        if switch is None or not switch.mixes:
            return self.runner, self.adapter
        return self.runner, head, objective.uses_dropout or not switch.base_has_dropout

    def free_adapter(self) -> None:
        """Frees the weights of this engine's adapter. The engine cannot be used afterwards."""
        if self.scorer.switch:
            self.runner.units.retire(self.adapter, list(self.parameters.trainable.values()))

    def resize(self, placement: Placement) -> None:
        """Adopts the recomputation and the microbatch sizes of a placement that is otherwise the same."""
        self.placement = placement
        if self.scorer.mlp_tiles:
            self.scorer.mlp_tiles.count = placement.mlp_tiles
        if self.recomputation:
            stage = placement.stages[self.topology.index("pipeline")]
            self.recomputation.count = len(placement.recomputed_blocks(stage))

    def batch(self, examples: Mapping[int, Sequence[Example]]) -> list[Microbatch]:
        """Builds this rank's microbatches for `gradients` from each adapter's examples. Any thread may call this."""
        joined = []
        for adapter, adapter_examples in examples.items():
            joined += _with_adapter(adapter, adapter_examples)
        return Batcher(self.topology, self.rules, self.placement.microbatch_tokens).batch(joined)

    def gradients(
        self, microbatches: list[Microbatch], losses: Sequence[Loss], flags: Sequence[bool] = ()
    ) -> list[Gradients]:
        """Computes the gradients of every loss in one set of passes.

        The losses must all have the same head. They must have the adapters and examples that `batch` was given, in that
        order; only the examples' `values` may differ. `flags` reach the other ranks in the all-reduce of the metrics.
        """
        device = self.topology.device
        examples = [example for loss in losses for example in loss.examples]
        totals = {loss.adapter: _Totals(loss, device, reports=self.runner.reports) for loss in losses}

        def loss_of(microbatch: Microbatch, outputs: Outputs) -> Tensor:
            if not microbatch.examples:  # it only keeps this rank in step with the others
                return _zero_loss(outputs)
            by_adapter = _scores_by_adapter(microbatch, outputs, examples)
            return torch.stack([totals[adapter].add(scores) for adapter, scores in by_adapter.items()]).sum()

        # Tensor-parallel ranks get the same seeds, so their dropout agrees wherever they hold the same activations.
        seed_parts = [part for loss in losses for part in loss.seed]
        seed_parts += [self.topology.data_rank, self.topology.index("pipeline")]
        if self.topology.degrees.context > 1:
            seed_parts.append(self.topology.context_rank)
        seeds = [seed_of(*seed_parts, index) for index in range(len(microbatches))]
        uses_dropout = any(loss.objective.uses_dropout for loss in losses)
        self.runner.use_adapters(list(totals))
        self.runner.train(microbatches, losses[0].head, loss_of, seeds, uses_dropout)

        # One tensor carries the flags, then whether each loss failed, then each loss's metrics and squared norm.
        has_failed = [totals[loss.adapter].failure is not None for loss in losses]
        message = [torch.tensor([*flags, *has_failed], dtype=torch.float64).to(device, non_blocking=True)]
        reduced = []
        for loss in losses:
            parameters = self.by_adapter[loss.adapter]
            reduced.append(parameters.reduce_gradients())
            message += [totals[loss.adapter].sums, parameters.squared_norm(reduced[-1]).double()[None]]
        # This is the step's only wait for the device, and its only message besides the gradients.
        summed = iter(self.topology.sum(torch.cat(message)).tolist())
        raised = [next(summed) > 0 for _ in flags]
        failures = [totals[loss.adapter].shared_failure(self.topology) if next(summed) else None for loss in losses]
        gradients = []
        for loss, by_name, failure in zip(losses, reduced, failures, strict=True):
            metrics = {name: next(summed) / totals[loss.adapter].weight for name in loss.objective.train_metrics}
            gradients.append(Gradients(by_name, metrics, math.sqrt(next(summed)) / loss.scale, raised, failure))
        return gradients

    def score(self, examples: Sequence[Example], head: Head = TOKEN_HEAD) -> Scores:
        """Runs the examples without gradients or dropout."""
        # Each example is scored on one rank, which writes it into its place. The sum over the ranks then has them all.
        starts = [0, *accumulate(example.target_count for example in examples)]
        device = self.topology.device
        recorded: Outputs = {}

        def record(first: int, microbatch: Microbatch, outputs: Outputs) -> None:
            if not (self.runner.reports and microbatch.examples):
                return
            spans = [torch.arange(starts[first + index], starts[first + index + 1]) for index in microbatch.examples]
            places = torch.cat(spans).to(device, non_blocking=True)
            for name, values in outputs.items():
                if name not in recorded:
                    recorded[name] = values.new_zeros(starts[-1], *values.shape[1:])
                recorded[name][places] = values

        chunk_size = SCORED_PER_RANK * self.topology.degrees.data
        firsts = range(0, len(examples), chunk_size)
        batcher = Batcher(self.topology, self.rules, self.placement.eval_microbatch_tokens)
        batches = batcher.batches(_with_adapter(self.adapter, examples[first : first + chunk_size]) for first in firsts)
        self.runner.use_adapters([self.adapter])
        for first, microbatches in zip(firsts, batches, strict=True):
            self.runner.infer(microbatches, head, partial(record, first))
        # A rank that has recorded nothing learns the outputs' names and shapes from one that has.
        shapes = max(self.topology.channel.gather({name: values.shape for name, values in recorded.items()}), key=len)
        parts = recorded or {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
        return Scores(examples, {name: self.topology.sum(parts[name]) for name in shapes})

    def after_loading_weights(self) -> None:
        self.runner.units.after_loading()

    def weight_norm(self) -> float:
        """The L2 norm of all trainable weights."""
        return self.topology.sum(self.parameters.squared_norm(self.parameters.weights).double()).sqrt().item()

    def peak_memory(self) -> int:
        """The peak memory of the fullest rank, in bytes."""
        return max(self.topology.channel.gather(devices.peak_memory(self.topology.device)))

    def headroom_after(self, examples: Sequence[Example], usable: float, head: Head) -> float:
        """Trains on microbatches of these examples, and returns what the fullest GPU had left of `usable` bytes."""
        used = devices.restart_peak_memory(self.topology.device)
        if examples:
            adapters = list(range(len(self.by_adapter)))
            must_take_turns = self.scorer.switch and not self.scorer.switch.mixes
            try:
                for together in [[adapter] for adapter in adapters] if must_take_turns else [adapters]:
                    self._try_pass(examples, together, head)
            except torch.OutOfMemoryError:
                # Other ranks would be left in a collective, and FSDP in the middle of a pass.
                if self.topology.world_size > 1 or self.placement.fsdp:
                    raise
                self.scorer.zero_grad()
                head.after_passes()
                return -math.inf
            used = devices.peak_memory(self.topology.device)
        return min(self.topology.channel.gather(usable - used))

    def _try_pass(self, examples: Sequence[Example], adapters: list[int], head: Head) -> None:
        """The first adapter gets the examples. Each other adapter gets one token, which is enough for gradients."""
        one_token = Example((Tokens(np.zeros(2, np.int32), np.array([False, True])),))
        joined = _with_adapter(adapters[0], examples)
        for adapter in adapters[1:]:
            joined += _with_adapter(adapter, [one_token])
        microbatch = pack([example.sequences for example in joined], range(len(joined)), self.rules)
        microbatch = microbatch.part(self.topology.context_rank, self.topology.degrees.context)
        count = self.rules.fewest_microbatches + 1  # from the second microbatch on, the gradients take memory too
        self.runner.use_adapters(adapters)
        self.runner.train([microbatch] * count, head, lambda _, outputs: _zero_loss(outputs), range(count))
        for adapter in adapters:
            self.by_adapter[adapter].reduce_gradients()


class _Totals:
    """One loss's metrics, summed over this rank's microbatches.

    If a plug-in fails, the passes go on with a loss of zero, because the other ranks and adapters depend on them.
    """

    def __init__(self, loss: Loss, device: torch.device, reports: bool) -> None:
        self._loss = loss
        self._reports = reports
        self.sums = torch.zeros(len(loss.objective.train_metrics), dtype=torch.float64, device=device)
        self.weight = 1.0
        self.failure: str | None = None
        try:
            self.weight = loss.objective.weight(loss.examples)
        except TaskFailure as error:
            self.failure = str(error)

    def add(self, scores: Scores) -> Tensor:
        """Adds these examples' metrics to the sums, and returns their share of the scaled loss."""
        objective = self._loss.objective
        try:
            if self.failure is None:
                sums = objective.sums(scores)
                if self._reports:
                    self.sums.add_(torch.stack([sums[name].detach().double() for name in objective.train_metrics]))
                return sums["loss"].float() * (self._loss.scale / self.weight)
        except TaskFailure as error:
            self.failure = str(error)
        return _zero_loss(scores.outputs)

    def shared_failure(self, topology: Topology) -> str:
        """Returns the failure of the first rank that has one. All ranks must call this."""
        return str(next(filter(None, topology.channel.gather(self.failure))))


def _with_adapter(adapter: int, examples: Sequence[Example]) -> list[Example]:
    """Marks the examples' sequences to run through this adapter. The result is for packing, and may lack `values`."""
    if adapter == 0:
        return list(examples)
    return [Example(tuple(replace(tokens, adapter=adapter) for tokens in example.sequences)) for example in examples]


def _zero_loss(outputs: Mapping[str, Tensor]) -> Tensor:
    """A loss of zero whose backward pass still goes through the whole model."""
    return torch.stack([values[:0].sum() for values in outputs.values()]).sum()


def _scores_by_adapter(microbatch: Microbatch, outputs: Outputs, step: Sequence[Example]) -> dict[int, Scores]:
    """Splits a microbatch's outputs by adapter, and pairs each part with its examples from `step`."""
    indices = iter(microbatch.examples)
    examples = [[step[next(indices)] for _ in range(span.examples)] for span in microbatch.spans]
    target_counts = [sum(example.target_count for example in span_examples) for span_examples in examples]
    parts = {name: values.split(target_counts) for name, values in outputs.items()}
    return {
        span.adapter: Scores(examples[index], {name: by_span[index] for name, by_span in parts.items()})
        for index, span in enumerate(microbatch.spans)
    }

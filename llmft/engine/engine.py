"""Scores examples, answers prompts and finds gradients, with the same result on every rank and every layout.

Every method but `batches` is collective: all ranks must call it, in the same order and with the same arguments.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from llmft import device as devices
from llmft.engine.batches import Batch, Batcher
from llmft.engine.decoding import Limits, decode_by_scoring, decode_with_cache
from llmft.engine.packing import pack
from llmft.engine.runner import Runner
from llmft.examples import Example
from llmft.microbatch import Microbatch, PackingRules, Predictions
from llmft.model.forward.scorer import Scorer
from llmft.model.loading.initial_values import seed_of
from llmft.objectives.base import Objective
from llmft.parallel.blocks import Recomputation
from llmft.parallel.parameters import LocalParameters
from llmft.placement import Placement
from llmft.scores import Scores

_SCORED_PER_RANK = 128  # examples that are dealt at a time: enough to fill microbatches, and quick to deal


@dataclass(frozen=True)
class Gradients:
    by_name: dict[str, Tensor]
    """This rank's parts, still multiplied by the loss scale."""
    metrics: dict[str, float]
    """The objective's, as means over the step."""
    norm: float
    """Of the whole gradient, without the loss scale."""
    flags: list[bool]
    """For each flag, whether any rank raised it."""


@dataclass
class Engine:
    scorer: Scorer
    runner: Runner
    parameters: LocalParameters
    placement: Placement
    rules: PackingRules
    recomputation: Recomputation | None = None
    cached_attention: str | None = None
    """For a model that transformers has loaded whole: the attention with which it can use a key-value cache."""

    def __post_init__(self) -> None:
        self.topology = self.runner.topology

    def resize(self, placement: Placement) -> None:
        """Take on the recomputation and the microbatch sizes of a placement that is otherwise the same."""
        self.placement = placement
        if self.recomputation:
            stage = placement.stages[self.topology.index("pipeline")]
            self.recomputation.count = len(placement.recomputed_blocks(stage))

    def batches(self, steps: Iterable[Sequence[Example]]) -> Iterator[Batch]:
        """Prepares each step for `gradients`, one step ahead. So a step's sequences must not depend on the weights."""
        return Batcher(self.topology, self.rules, self.placement.microbatch_tokens).batches(steps)

    def gradients(
        self, batch: Batch, objective: Objective, seed: tuple[int, ...], loss_scale: float, flags: Sequence[bool] = ()
    ) -> Gradients:
        """Of the objective's mean loss over the step. `flags` ride along on the step's one message."""
        names, weight, device = objective.train_metrics, objective.weight(batch.examples), self.topology.device
        totals = torch.zeros(len(names), dtype=torch.float64, device=device)

        def loss_of(microbatch: Microbatch, predictions: Predictions) -> Tensor:
            if not microbatch.examples:  # it only keeps this rank in step with the others
                return predictions.log_probs[:0].sum()
            router = predictions.router_losses
            scores = Scores(
                examples=[batch.examples[place] for place in microbatch.examples],
                log_probs=predictions.log_probs[microbatch.target_prediction],
                router_losses=None if router is None else router[microbatch.target_sequence],
            )
            sums = objective.sums(scores)
            if self.runner.reports:
                totals.add_(torch.stack([sums[name].detach().double() for name in names]))
            return sums["loss"].float() * (loss_scale / weight)

        # Tensor-parallel ranks get the same seeds, so their dropout agrees wherever they hold the same activations.
        place = (*seed, self.topology.data_rank, self.topology.index("pipeline"))
        seeds = [seed_of(*place, index) for index in range(len(batch.microbatches))]
        self.runner.train(batch.microbatches, loss_of, seeds, objective.uses_dropout)
        gradients = self.parameters.reduce_gradients()

        # The step's only wait for the device, and its only message besides the gradients.
        squared_norm = self.parameters.squared_norm(gradients).double()[None]
        raised = torch.tensor(flags, dtype=torch.float64).to(device, non_blocking=True)
        summed = iter(self.topology.sum(torch.cat([totals, squared_norm, raised])).tolist())
        metrics = {name: next(summed) / weight for name in names}
        return Gradients(gradients, metrics, math.sqrt(next(summed)) / loss_scale, [count > 0 for count in summed])

    def score(self, examples: Sequence[Example]) -> Scores:
        """Without gradients or dropout."""
        # Each example is scored on one rank, which writes it into its place. The sum over the ranks then has them all.
        starts = [0, *accumulate(example.target_count for example in examples)]
        found = torch.zeros(2, starts[-1], device=self.topology.device)  # fp32 holds any token id exactly
        at_once = _SCORED_PER_RANK * self.topology.degrees.data
        firsts = range(0, len(examples), at_once)
        batcher = Batcher(self.topology, self.rules, self.placement.eval_microbatch_tokens)
        for first, batch in zip(firsts, batcher.batches(examples[i : i + at_once] for i in firsts), strict=True):

            def record(microbatch: Microbatch, predictions: Predictions, first: int = first) -> None:
                if self.runner.reports and microbatch.examples:
                    spans = [torch.arange(starts[first + i], starts[first + i + 1]) for i in microbatch.examples]
                    both = torch.stack([predictions.log_probs, predictions.likeliest.float()])
                    places = torch.cat(spans).to(found.device, non_blocking=True)
                    found[:, places] = both[:, microbatch.target_prediction]

            self.runner.infer(batch.microbatches, record)
        log_probs, likeliest = self.topology.sum(found)
        return Scores(examples, log_probs, likeliest.long())

    def generate(self, prompts: list[list[int]], limits: Limits, streamer: Any = None) -> list[list[int]]:
        """Each prompt's greedy answer. A transformers `streamer` gets the tokens as they come, if there is a cache."""
        if self.cached_attention is None:
            return decode_by_scoring(self.score, prompts, limits)
        return decode_with_cache(self.scorer.transformer, self.cached_attention, prompts, limits, streamer)

    def after_loading_weights(self) -> None:
        self.runner.units.after_loading()

    def weight_norm(self) -> float:
        """Of the trainable weights."""
        return self.topology.sum(self.parameters.squared_norm(self.parameters.weights).double()).sqrt().item()

    def peak_memory(self) -> int:
        """In bytes, on the fullest rank."""
        return max(self.topology.channel.gather(devices.peak_memory(self.topology.device)))

    def headroom_after(self, examples: Sequence[Example], usable: float) -> float:
        """The fewest of a GPU's `usable` bytes that any rank has left, when every microbatch holds these examples."""
        used = devices.restart_peak_memory(self.topology.device)
        if examples:
            microbatch = pack([example.sequences for example in examples], range(len(examples)), self.rules)
            count = self.rules.fewest_microbatches + 1  # from the second on, the gradients take memory too
            self.runner.train([microbatch] * count, lambda _, predictions: predictions.log_probs.mean(), range(count))
            self.parameters.reduce_gradients()
            used = devices.peak_memory(self.topology.device)
        return min(self.topology.channel.gather(usable - used))

    def on_first_rank(self, work: Callable[[], object]) -> None:
        """The other ranks wait, however long it takes."""
        if self.topology.is_first:
            work()
        self.topology.channel.barrier()

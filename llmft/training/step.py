"""One optimizer step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from llmft.checkpoint.state import Progress
from llmft.config.optim import Algorithms
from llmft.data.stream import Batch
from llmft.errors import TrainingError
from llmft.microbatch import Microbatch, Scores
from llmft.model.loading.initial_values import seed_of
from llmft.optim.optimizer import Optimizer, unscale_and_clip
from llmft.optim.schedule import Schedule
from llmft.parallel.parameters import LocalParameters
from llmft.parallel.passes import Passes
from llmft.training import signals
from llmft.training.objective import TRAIN, Objective

_STEPS_BEFORE_GROWTH = 2000
_SMALLEST_LOSS_SCALE = 2.0**-6


def first_loss_scale(dtype: torch.dtype) -> float:
    return 2.0**16 if dtype == torch.float16 else 1.0


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float]
    loss_scale: float
    steps_at_loss_scale: int
    signal: int
    """The signal that some rank has received, or 0. All ranks learn of it at the same step."""


@dataclass(frozen=True)
class Stepper:
    passes: Passes
    parameters: LocalParameters
    objective: Objective
    optimizer: Optimizer
    schedule: Schedule
    algorithms: Algorithms

    def step(self, batch: Batch, progress: Progress) -> StepResult:
        is_scaled = self.passes.dtype == torch.float16
        scale, steady = (progress.loss_scale, progress.steps_at_loss_scale) if is_scaled else (1.0, 0)
        while True:
            gradients, metrics, signal = self._gradients(batch, progress, scale)
            if math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"]):
                break
            if not is_scaled or not math.isfinite(metrics["loss"]) or scale <= _SMALLEST_LOSS_SCALE:
                raise TrainingError(
                    f"the loss is {metrics['loss']:.4g} and the gradient norm {metrics['grad_norm']:.4g} at step "
                    f"{progress.step + 1}; they must be finite, so nothing more was saved. Lower optimizer.lr or add "
                    "algorithms.gradient_clipping, and prefer bf16 to fp16."
                )
            del gradients
            scale, steady = scale / 2, 0  # fp16 overflowed: do the step again, so that no example is skipped

        factor = self.schedule(progress.step)
        unscale_and_clip(gradients, scale, metrics["grad_norm"], self.algorithms.gradient_clipping)
        self.optimizer.update(self.parameters.weights, gradients, progress.step, factor)
        if is_scaled:
            metrics["loss_scale"] = scale
            scale, steady = (scale * 2, 0) if steady + 1 == _STEPS_BEFORE_GROWTH else (scale, steady + 1)
        return StepResult({**metrics, "lr": self.optimizer.groups[0].lr * factor}, scale, steady, signal)

    def _gradients(
        self, batch: Batch, progress: Progress, scale: float
    ) -> tuple[dict[str, Tensor], dict[str, float], int]:
        topology, names, weight = self.passes.topology, self.objective.train_metrics, self.objective.weight(batch)
        totals = torch.zeros(len(names), dtype=torch.float64, device=topology.device)

        def loss_of(microbatch: Microbatch, scores: Scores) -> Tensor:
            sums = self.objective.sums(microbatch, scores, TRAIN)
            if self.passes.reports:
                totals.add_(torch.stack([sums[name].detach().double() for name in names]))
            return sums["loss"].float() * (scale / weight)

        # Tensor-parallel ranks get the same seeds, so their dropout agrees wherever they hold the same activations.
        place = (progress.rng_seed, progress.step, topology.data_rank, topology.index("pipeline"))
        seeds = [seed_of(*place, i) for i in range(len(batch.microbatches))]
        self.passes.train(batch.microbatches, loss_of, seeds, self.objective.uses_dropout)
        gradients = self.parameters.reduce_gradients()

        # The step's only wait for the device, and its only message besides the gradients.
        votes = torch.tensor(signals.votes(), dtype=torch.float64).to(topology.device, non_blocking=True)
        summed = topology.sum(
            torch.cat([totals, self.parameters.squared_norm(gradients).double()[None], votes])
        ).tolist()
        metrics = {name: total / weight for name, total in zip(names, summed, strict=False)}
        metrics["grad_norm"] = math.sqrt(summed[len(names)]) / scale
        return gradients, metrics, signals.elected(summed[len(names) + 1 :])

"""One optimizer step: gradients, fp16's loss scaling, clipping and the update."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from llmft.checkpoint.state import Progress
from llmft.config.optim import GradientClipping
from llmft.distributed.topology import Channel
from llmft.engine import Engine, Gradients, Loss
from llmft.errors import TaskFailure
from llmft.io import console
from llmft.model.forward.heads import Head
from llmft.model.loading.structure import SCORE_LAYER
from llmft.objectives.base import Objective
from llmft.optim.optimizer import Optimizer, unscale_and_clip
from llmft.optim.schedule import Schedule
from llmft.types.examples import Example

_STEPS_BEFORE_GROWTH = 2000  # fp16's loss scale doubles after this many steps without an overflow
_SMALLEST_LOSS_SCALE = 2.0**-6


def first_loss_scale(dtype: torch.dtype) -> float:
    return 2.0**16 if dtype == torch.float16 else 1.0


@dataclass(frozen=True)
class Update:
    metrics: dict[str, float]
    is_applied: bool
    """False if the loss or the gradient is not finite. The weights and the optimizer's state are then unchanged."""
    loss_scale: float
    """The loss scale for the next step."""
    steps_at_loss_scale: int


@dataclass
class Updater:
    engine: Engine
    objective: Objective
    optimizer: Optimizer
    schedule: Schedule
    clipping: GradientClipping | None
    head: Head
    _has_checked_reach: bool = field(default=False, init=False)

    @property
    def _is_scaled(self) -> bool:
        return self.engine.placement.dtype == torch.float16

    def loss(self, examples: Sequence[Example], progress: Progress) -> Loss:
        scale = progress.loss_scale if self._is_scaled else 1.0
        return Loss(self.objective, examples, (progress.rng_seed, progress.step), scale, self.engine.adapter, self.head)

    def update(self, examples: Sequence[Example], progress: Progress, gradients: Gradients | None = None) -> Update:
        """Updates the weights. If `gradients` is None, they are computed here, in passes that no other task shares."""
        is_scaled = self._is_scaled
        request = self.loss(examples, progress)
        scale = request.scale
        steps_at_scale = progress.steps_at_loss_scale if is_scaled else 0
        lr_factor = self.schedule(progress.step)
        lr = self.optimizer.groups[0].lr * lr_factor
        while True:
            if gradients is None:
                microbatches = self.engine.batch({request.adapter: examples})
                (gradients,) = self.engine.gradients(microbatches, [replace(request, scale=scale)])
            if gradients.failure:
                raise TaskFailure(gradients.failure)
            loss = gradients.metrics["loss"]
            norm = gradients.norm
            if gradients.is_finite:
                break
            if not is_scaled or not math.isfinite(loss) or scale <= _SMALLEST_LOSS_SCALE:
                metrics = gradients.metrics | {"grad_norm": norm, "lr": lr}
                return Update(metrics, False, progress.loss_scale, progress.steps_at_loss_scale)
            # fp16 overflowed. The step is repeated at half the scale, so that no example is skipped.
            gradients.by_name.clear()  # frees the tensors, although the caller may still hold `gradients`
            gradients = None
            scale /= 2
            steps_at_scale = 0

        if norm and not self._has_checked_reach:
            self._has_checked_reach = _warn_of_unreached_weights(gradients.by_name, self.engine.topology.channel)
        unscale_and_clip(gradients.by_name, scale, norm, self.clipping)
        updates_so_far = progress.step - progress.skipped_steps
        with self.engine.changing_weights():
            self.optimizer.update(self.engine.parameters.weights, gradients.by_name, updates_so_far, lr_factor)
        metrics = gradients.metrics | {"grad_norm": norm}
        if is_scaled:
            metrics["loss_scale"] = scale
            steps_at_scale += 1
            if steps_at_scale == _STEPS_BEFORE_GROWTH:
                scale *= 2
                steps_at_scale = 0
        return Update(metrics | {"lr": lr}, True, scale, steps_at_scale)


def _warn_of_unreached_weights(gradients: dict[str, torch.Tensor], channel: Channel) -> bool:
    """Warns of trainable layers whose gradient is all zeros. Returns False if it is too early to tell. Collective.

    A kernel that reads a layer's raw weight bypasses its adapter, and a layer that only ranks or selects gets no
    gradient either. The check goes by the gradients' values, since those are the same on every layout.
    """
    has_gradient: dict[str, bool] = {}
    for on_rank in channel.gather({name: bool(gradient.any()) for name, gradient in gradients.items()}):
        for name, is_reached in on_rank.items():
            if ".trainable_tokens_" not in name:  # the new tokens need not occur in this step
                # LoRA's A and B count as one layer, because A's gradient is zero while B is zero.
                layer = re.sub(r"^base_model\.model\.|\.lora_\w+\..*", "", name)
                has_gradient[layer] = has_gradient.get(layer, False) or is_reached
    if all(layer.partition(".")[0] == SCORE_LAYER for layer, is_reached in has_gradient.items() if is_reached):
        return False  # a new classifier's head is zero, and passes no gradient on until it has been updated
    if unreached := [layer for layer, is_reached in has_gradient.items() if not is_reached]:
        kinds = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", layer) for layer in unreached))
        more = f" and {len(kinds) - 6} more kinds" if len(kinds) > 6 else ""
        console.warn(
            f"the first step's backward never reached {len(unreached)} of the trainable layers or weights: "
            f"{', '.join(kinds[:6])}{more}. They will not learn unless other data reaches them. To leave them out, use "
            "model.lora.args.exclude_modules, or optimizer.disable_grad in a full fine-tune"
        )
    return True

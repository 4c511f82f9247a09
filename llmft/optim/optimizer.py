"""AdamW and Lion over named local tensors. Both are element-wise, so they need to know nothing of the layout."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from llmft.config import optim as config
from llmft.errors import RecipeError

LION_TENSORS_AT_ONCE = 64  # the update directions are a copy of the momenta, so this bounds their memory


@dataclass(frozen=True)
class Group:
    """Parameters that share hyperparameters, like a `param_group` of torch's optimizers."""

    names: list[str]
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


def check_patterns_match(settings: config.Optimizer, trainable: Iterable[str]) -> None:
    """Refuses a pattern in `disable_grad` or `param_groups` that matches no trainable parameter."""
    names = list(trainable)
    patterns = [("disable_grad", pattern) for pattern in settings.disable_grad]
    patterns += [("param_groups", group.param_str_match) for group in settings.param_groups]
    for key, pattern in patterns:
        if not any(re.search(pattern, name) for name in names):
            raise RecipeError(f"optimizer.{key}: '{pattern}' matches no trainable parameter. One is named {names[-1]}.")


def moment_kinds(settings: config.Optimizer) -> list[str]:
    """The names of the fp32 state tensors that the optimizer keeps for each weight."""
    kinds = ["exp_avg"] if settings.name == "decoupled_lionw" else ["exp_avg", "exp_avg_sq"]
    return [*kinds, "max_exp_avg_sq"] if settings.amsgrad else kinds


class Optimizer:
    def __init__(self, settings: config.Optimizer, weights: dict[str, Tensor]) -> None:
        self._settings = settings
        self._is_lion = settings.name == "decoupled_lionw"
        kinds = moment_kinds(settings)
        self.moments = {kind: {name: torch.zeros_like(weight) for name, weight in weights.items()} for kind in kinds}

        shared = {key: getattr(settings, key) for key in ("lr", "betas", "eps", "weight_decay")}
        overrides = [
            group.model_dump(exclude={"param_str_match"}, exclude_none=True) for group in settings.param_groups
        ]
        # Group 0 has the defaults, and the recipe's `param_groups` follow it.
        self.groups = [Group([], **(shared | override)) for override in [{}, *overrides]]
        self._without_decay: set[str] = set()
        for name, weight in weights.items():
            if not settings.decay_norms_and_biases and (weight.ndim < 2 or re.search("bias|norm", name.lower())):
                self._without_decay.add(name)
            if weight.numel():
                self._group_of(name).names.append(name)

    def _group_of(self, name: str) -> Group:
        """A parameter joins the first of `param_groups` that matches its name, or else the default group."""
        for index, group in enumerate(self._settings.param_groups, start=1):
            if re.search(group.param_str_match, name):
                return self.groups[index]
        return self.groups[0]

    def update(self, weights: dict[str, Tensor], gradients: dict[str, Tensor], step: int, factor: float) -> None:
        """Takes optimizer step `step`, counted from 0, at `factor` times each group's learning rate.

        The gradients may be overwritten.
        """
        for group in self.groups:
            if not group.names:
                continue
            params = [weights[name] for name in group.names]
            grads = [gradients[name] for name in group.names]
            moments = {kind: [tensors[name] for name in group.names] for kind, tensors in self.moments.items()}
            # torch's AdamW multiplies the decay by the learning rate. The decoupled optimizers use only the schedule.
            decay = group.weight_decay * factor * (group.lr if self._settings.name == "adamw" else 1)
            if decay and (decayed := [weights[name] for name in group.names if name not in self._without_decay]):
                torch._foreach_mul_(decayed, 1 - decay)
            if self._is_lion:
                _lion(params, grads, moments["exp_avg"], group.lr * factor, group.betas)
                continue
            adamw(
                params,
                grads,
                moments["exp_avg"],
                moments["exp_avg_sq"],
                moments.get("max_exp_avg_sq", []),
                list(torch.full((len(params),), float(step), device=params[0].device).unbind()),
                fused=True,
                amsgrad=self._settings.amsgrad,
                beta1=group.betas[0],
                beta2=group.betas[1],
                lr=group.lr * factor,
                weight_decay=0.0,
                eps=group.eps,
                maximize=False,
            )


def _lion(
    weights: list[Tensor], grads: list[Tensor], momenta: list[Tensor], lr: float, betas: tuple[float, float]
) -> None:
    for start in range(0, len(weights), LION_TENSORS_AT_ONCE):
        part = slice(start, start + LION_TENSORS_AT_ONCE)
        directions = torch._foreach_lerp(momenta[part], grads[part], 1 - betas[0])
        torch._foreach_sign_(directions)
        torch._foreach_add_(weights[part], directions, alpha=-lr)
    torch._foreach_lerp_(momenta, grads, 1 - betas[1])


def unscale_and_clip(
    gradients: dict[str, Tensor], loss_scale: float, norm: float, clipping: config.GradientClipping | None
) -> None:
    """Divides out the loss scale and clips, in place. `norm` is the global gradient norm after unscaling."""
    tensors = list(gradients.values())
    factor = 1 / loss_scale
    if clipping and clipping.clipping_type == "norm":
        factor *= min(clipping.clipping_threshold / (norm + 1e-6), 1.0)
    if tensors and factor != 1:
        torch._foreach_mul_(tensors, factor)
    if tensors and clipping and clipping.clipping_type == "value":
        torch._foreach_clamp_min_(tensors, -clipping.clipping_threshold)
        torch._foreach_clamp_max_(tensors, clipping.clipping_threshold)

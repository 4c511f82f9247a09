"""The `optimizer`, `scheduler` and `algorithms` sections."""

import re
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from llmft.config.durations import Duration, Time
from llmft.types.section import Fraction, NonNegative, Positive, Section, Text, Texts

_BETAS = {"decoupled_adamw": (0.9, 0.95), "decoupled_lionw": (0.9, 0.99)}
_SCHEDULER_KEYS = {
    "constant_with_warmup": {"alpha"},
    "cosine_with_warmup": {"alpha_f"},
    "linear_decay_with_warmup": {"alpha_i", "alpha_f"},
    "inv_sqrt_with_warmup": {"t_scale", "t_cooldown", "alpha_f_decay", "alpha_f_cooldown"},
}


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"'{pattern}' is not a regular expression: {error}") from None
    return pattern


class ParamGroup(Section):
    param_str_match: Text
    """A regular expression over parameter names. The first group that matches wins."""
    lr: NonNegative | None = None
    """Default: the optimizer's."""
    betas: tuple[Fraction, Fraction] | None = None
    """Default: the optimizer's."""
    eps: Positive | None = None
    """Default: the optimizer's."""
    weight_decay: NonNegative | None = None
    """Default: the optimizer's."""

    _is_a_pattern = field_validator("param_str_match")(_check_pattern)


class Optimizer(Section):
    name: Literal["adamw", "decoupled_adamw", "decoupled_lionw"] = "adamw"
    """`adamw` is torch's. The decoupled ones multiply `weight_decay` by the schedule but not by `lr`."""
    lr: NonNegative = 2e-4
    """That is for SFT with LoRA; [other runs have other defaults](training.md#the-optimizer)."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """(0.9, 0.95) for `decoupled_adamw` and (0.9, 0.99) for `decoupled_lionw`."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    weight_decay: NonNegative = 0.0
    """How strongly each update pulls the trainable weights towards zero."""
    decay_norms_and_biases: bool = True
    """`false` spares norm weights and biases the weight decay, as transformers' Trainer does."""
    amsgrad: bool = False
    """Adam's AMSGrad variant."""
    disable_grad: Texts = ()
    """Regular expressions; parameters that match are frozen."""
    param_groups: tuple[ParamGroup, ...] = ()
    """Other settings for some parameters."""

    @model_validator(mode="before")
    @classmethod
    def _betas_of_the_named_optimizer(cls, keys: Any) -> Any:
        betas = _BETAS.get(str(keys.get("name"))) if isinstance(keys, dict) else None
        return {"betas": betas, **keys} if betas else keys

    @field_validator("name", mode="before")
    @classmethod
    def _is_not_in_8_bits(cls, name: Any) -> Any:
        if isinstance(name, str) and re.search(r"8_?b(it)?", name):
            raise ValueError(
                f"{name} is not offered, because 8-bit state is rounded in blocks that depend on the layout. To save "
                "that memory, use fsdp_config with cpu_offload, or decoupled_lionw, which keeps half as much as adamw"
            )
        return name

    @field_validator("disable_grad")
    @classmethod
    def _are_patterns(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(_check_pattern, patterns))

    @model_validator(mode="after")
    def _amsgrad_is_adams(self) -> Self:
        if self.amsgrad and self.name == "decoupled_lionw":
            raise ValueError("amsgrad has no meaning for decoupled_lionw; remove it")
        return self


class Scheduler(Section):
    name: Literal["constant_with_warmup", "cosine_with_warmup", "linear_decay_with_warmup", "inv_sqrt_with_warmup"] = (
        "constant_with_warmup"
    )
    """The shape of the learning rate after the warm-up."""
    t_warmup: Time = Duration(0, "ba")
    """The length of the linear rise from zero."""
    t_max: Time = Duration(1, "dur")
    """When the schedule ends. It holds its last value after that."""
    alpha: NonNegative = 1.0
    """Constant: the factor on `lr`."""
    alpha_i: NonNegative = 1.0
    """Linear: the factor after the warm-up."""
    alpha_f: NonNegative = 0.0
    """Cosine and linear: the final factor."""
    t_scale: Time | None = None
    """Inverse square root: the time scale of the decay. Required there."""
    t_cooldown: Time = Duration(0, "ba")
    """Inverse square root: the length of the final straight line."""
    alpha_f_decay: NonNegative = 0.0
    """Inverse square root: the factor that the decay tends to."""
    alpha_f_cooldown: NonNegative = 0.0
    """Inverse square root: the factor after the cool-down."""

    @property
    def keys_in_use(self) -> set[str]:
        return {"name", "t_warmup", "t_max"} | _SCHEDULER_KEYS[self.name]

    @model_validator(mode="after")
    def _keys_belong_to_the_schedule(self) -> Self:
        if stray := sorted(self.model_fields_set - self.keys_in_use):
            owners = " or ".join(name for name, keys in _SCHEDULER_KEYS.items() if stray[0] in keys)
            raise ValueError(f"scheduler.{stray[0]} has no effect on {self.name}; remove it, or use {owners}")
        if self.name == "inv_sqrt_with_warmup" and not (self.t_scale and self.t_scale.amount):
            raise ValueError("inv_sqrt_with_warmup needs a t_scale above zero, as in t_scale: 100ba")
        if self.alpha_f_decay < self.alpha_f_cooldown:
            raise ValueError("alpha_f_cooldown must not be above alpha_f_decay")
        return self


class GradientClipping(Section):
    clipping_type: Literal["norm", "value"] = "norm"
    """`norm` rescales the whole gradient; `value` clamps each element."""
    clipping_threshold: Positive = 1.0
    """The largest norm or value."""


class Algorithms(Section):
    gradient_clipping: GradientClipping | None = GradientClipping()
    """On by default; `null` turns it off."""

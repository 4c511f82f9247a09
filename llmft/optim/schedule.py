"""Learning-rate schedules. Each maps a step, counted from 0, to a multiplier on the learning rate."""

import math
from collections.abc import Callable

from llmft.config.durations import Duration
from llmft.config.optim import Scheduler

Schedule = Callable[[int], float]


def make_schedule(settings: Scheduler, steps_in: Callable[[Duration], int]) -> Schedule:
    """`steps_in` converts a duration of the recipe into a number of optimizer steps."""
    warmup = steps_in(settings.t_warmup)
    end = steps_in(settings.t_max)
    scale = max(steps_in(settings.t_scale), 1) if settings.t_scale else 1
    cooldown = steps_in(settings.t_cooldown)

    def progress(step: int) -> float:
        return min((step - warmup) / (end - warmup), 1.0) if end > warmup else 0.0

    def constant(step: int) -> float:
        return settings.alpha

    def cosine(step: int) -> float:
        return settings.alpha_f + (1 - settings.alpha_f) * (1 + math.cos(math.pi * progress(step))) / 2

    def linear(step: int) -> float:
        return settings.alpha_i + progress(step) * (settings.alpha_f - settings.alpha_i)

    def inverse_square_root(step: int) -> float:
        cooldown_start = max(warmup, end - cooldown) if cooldown else math.inf
        floor = settings.alpha_f_decay
        decayed = floor + (1 - floor) / math.sqrt((min(step, cooldown_start) + scale - warmup) / scale)
        cooldown_progress = min((step - cooldown_start) / cooldown, 1.0) if step > cooldown_start else 0.0
        return decayed + cooldown_progress * (settings.alpha_f_cooldown - decayed)

    after_warmup = {
        "constant_with_warmup": constant,
        "cosine_with_warmup": cosine,
        "linear_decay_with_warmup": linear,
        "inv_sqrt_with_warmup": inverse_square_root,
    }[settings.name]

    def with_warmup(step: int) -> float:
        if step < warmup:
            return after_warmup(warmup) * step / warmup
        return after_warmup(step)

    return with_warmup

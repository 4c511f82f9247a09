import math

import pytest
import torch
from transformers import Trainer

from llmft.config import optim as config
from llmft.optim.optimizer import Optimizer, unscale_and_clip
from llmft.optim.schedule import make_schedule
from tests.support.reference import plain_model

FACTORS = [0.0, 0.5, 1.0, 0.25]


def run(**settings):
    generator = torch.Generator().manual_seed(0)
    start = {name: torch.randn(3, 5, generator=generator) for name in ("a", "b")}
    gradients = [{name: torch.randn(3, 5, generator=generator) for name in start} for _ in FACTORS]
    weights = {name: weight.clone() for name, weight in start.items()}
    optimizer = Optimizer(config.Optimizer(**settings), weights)
    for step, factor in enumerate(FACTORS):
        optimizer.update(weights, {name: gradient.clone() for name, gradient in gradients[step].items()}, step, factor)
    return start, gradients, weights


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(("name", "torch_decay"), [("adamw", 0.02), ("decoupled_adamw", 0.02 / 0.1)])
def test_adamw_is_torchs(name, torch_decay, amsgrad):
    shared = {"lr": 0.1, "betas": (0.8, 0.5), "eps": 1e-3, "amsgrad": amsgrad}
    start, gradients, found = run(name=name, weight_decay=0.02, **shared)
    optimizer = torch.optim.AdamW(start.values(), weight_decay=torch_decay, **shared)
    for step, factor in enumerate(FACTORS):
        optimizer.param_groups[0]["lr"] = 0.1 * factor
        for key, weight in start.items():
            weight.grad = gradients[step][key]
        optimizer.step()
    torch.testing.assert_close(found, start)


def test_lion_with_a_parameter_group():
    groups = [{"param_str_match": "^b", "lr": 0.3, "weight_decay": 0}, {"param_str_match": "b", "lr": 9}]
    start, gradients, found = run(name="decoupled_lionw", lr=0.1, weight_decay=0.02, param_groups=groups)
    for name, lr, decay in (("a", 0.1, 0.02), ("b", 0.3, 0)):
        weight, momentum = start[name], 0
        for step, factor in enumerate(FACTORS):
            weight = weight * (1 - decay * factor) - lr * factor * (0.9 * momentum + 0.1 * gradients[step][name]).sign()
            momentum = 0.99 * momentum + 0.01 * gradients[step][name]
        torch.testing.assert_close(found[name], weight)


@pytest.mark.parametrize(("kind", "expected"), [("norm", [1.5, -2.0]), ("value", [2.5, -2.5])])
def test_clipping_follows_unscaling(kind, expected):
    gradients = {"a": torch.tensor([24.0, -32.0])}
    unscale_and_clip(gradients, 8, 5, config.GradientClipping(clipping_type=kind, clipping_threshold=2.5))
    assert gradients["a"].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"name": "constant_with_warmup", "alpha": 0.5}, [0, 0.25, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5]),
        ({"name": "linear_decay_with_warmup", "alpha_i": 2, "alpha_f": 1}, [0, 1, 2, 1.75, 1.5, 1.25, 1, 1]),
        (
            {"name": "cosine_with_warmup", "alpha_f": 0.2},
            [0, 0.5, 1, 0.6 + 0.2 * 2**0.5, 0.6, 0.6 - 0.2 * 2**0.5, 0.2, 0.2],
        ),
        (
            {"name": "inv_sqrt_with_warmup", "t_scale": "2ba", "t_cooldown": "2ba"},
            [0, 0.5, 1, 1 / math.sqrt(1.5), 1 / math.sqrt(2), 0.5 / math.sqrt(2), 0, 0],
        ),
    ],
)
def test_schedules(settings, expected):
    scheduler = config.Scheduler(t_warmup="2ba", t_max="6ba", **settings)
    schedule = make_schedule(scheduler, lambda duration: int(duration.amount))
    assert [schedule(step) for step in range(8)] == pytest.approx(expected)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_norms_and_biases_can_be_spared_as_in_transformers_trainer(tiny, family):
    model = plain_model(tiny(family))
    weights = {name: torch.ones_like(weight) for name, weight in model.named_parameters()}
    optimizer = Optimizer(config.Optimizer(weight_decay=0.5, decay_norms_and_biases=False), weights)
    optimizer.update(weights, {name: torch.zeros_like(weight) for name, weight in weights.items()}, 0, 1.0)
    decayed = {name for name, weight in weights.items() if (weight < 1).all()}
    assert decayed == set(Trainer.get_decay_parameter_names(None, model)) & weights.keys()

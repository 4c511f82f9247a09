"""The fused kernels go wherever a module computes what they do, and nowhere else."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from llmft.model.forward.fused_layers import fuse_layers
from llmft.model.kernels import FUSED, Kernels
from tests.support.layouts import FSDP, LAYOUTS
from tests.support.models import tiny_config
from tests.support.reference import LORA, assert_parity
from tests.support.stand_ins import command_with_fused_kernels, command_with_uncompiled_fused_kernels

ALL = ["GATED_ACTIVATION", "RMS_NORM", "ROPE", "SOFTMAX"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "lora"), [("llama", LORA), pytest.param("gemma2", None, marks=pytest.mark.extended)]
)
def test_compiled_kernels_match_the_plain_loop(tiny, family, lora):
    result = assert_parity(tiny(family), lora, FSDP, ranks=2, command=command_with_fused_kernels)
    assert f"kernels used: {ALL}" in result.stdout


@pytest.mark.parametrize(
    ("family", "lora", "layout", "kernels"),
    [
        ("qwen3", None, "fsdp-tp-sp", ALL),
        ("phi3", LORA, "offload", ALL),  # one layer gives both gate and up
        ("mixtral", None, "pp", ALL),
        ("olmo2", LORA, "one", ALL),
        ("cohere", LORA, "one", ["GATED_ACTIVATION", "SOFTMAX"]),  # LayerNorm, and RoPE on neighbouring pairs
        ("gpt_neox", LORA, "one", ["SOFTMAX"]),  # RoPE on a part of each head
        ("bloom", None, "one", ["SOFTMAX"]),
    ],
)
def test_each_family_gets_the_kernels_that_it_computes(tiny, family, lora, layout, kernels):
    ranks, *overrides = LAYOUTS[layout]
    result = assert_parity(tiny(family), lora, *overrides, ranks=ranks, command=command_with_uncompiled_fused_kernels)
    assert f"kernels used: {kernels}" in result.stdout


def test_another_model_of_the_same_class_is_left_alone():
    ours, other = (AutoModelForCausalLM.from_config(tiny_config()) for _ in range(2))
    kernels = Kernels(set(FUSED))
    fuse_layers(ours, kernels)
    other(torch.arange(8)[None])
    assert not kernels.problems
    assert ours.state_dict().keys() == other.state_dict().keys()


class NearlyRmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-6

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.weight


class Mlp(nn.Module):
    def __init__(self, activation, dropout=0.0):
        super().__init__()
        self.a, self.b, self.activation, self.dropout = nn.Linear(8, 8), nn.Linear(8, 8), activation, dropout

    def forward(self, x):
        x = self.b(x) * self.activation(self.a(x))
        return nn.functional.dropout(x, self.dropout, self.training) if self.dropout else x


@pytest.mark.parametrize(
    ("module", "is_fused"),
    [
        (nn.RMSNorm(8, eps=1e-5), True),
        (NearlyRmsNorm(), False),
        (nn.LayerNorm(8, bias=False), False),
        (Mlp(nn.SiLU()), True),
        (Mlp(nn.GELU()), True),
        (Mlp(nn.Mish()), False),
        (Mlp(nn.SiLU(), dropout=0.5), False),  # one traced graph would have dropout always on, or always off
    ],
)
def test_a_module_is_recognised_by_its_results(module, is_fused):
    x, kernels = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0)), Kernels(set(FUSED))
    expected = module.eval()(x)
    fuse_layers(module, kernels)
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(module(x), expected)
    assert list(kernels.problems.values()) == ([None] if is_fused else [])

"""The rule in 16 bits: no layout's gradient is much further from the fp32 one than a plain bf16 loop's is.

The step is large, since a sum in bf16 goes wrong only over hundreds of terms.
"""

import pytest

from tests.support.accuracy import MANY_MICROBATCHES, assert_as_accurate_as_the_plain_loop
from tests.support.layouts import FSDP, LAYOUTS, extended
from tests.support.stand_ins import (
    command_as_on_a_gpu,
    command_with_fused_kernels,
    command_with_uncompiled_fused_kernels,
)

USES_LORA = {
    "one": True,
    "ddp": False,
    "fsdp3": True,
    "hsdp": False,
    "offload": True,
    "fsdp-tp-sp": False,
    "pp-fsdp": True,
}


@pytest.mark.parametrize(
    ("layout", "uses_lora"), [*USES_LORA.items(), *(extended(name, not uses) for name, uses in USES_LORA.items())]
)
def test_layout(tiny, layout, uses_lora):
    ranks, *overrides = LAYOUTS[layout]
    assert_as_accurate_as_the_plain_loop(tiny(), uses_lora, *overrides, ranks=ranks)


def test_a_common_token_in_an_embedding_that_is_gathered_in_bf16(tiny):
    assert_as_accurate_as_the_plain_loop(tiny(), False, FSDP, "share_prefixes=false", ranks=2)


def test_many_microbatches_that_are_reduced_in_bf16(tiny):
    overrides = ["fsdp_config.mixed_precision=PURE", MANY_MICROBATCHES, "share_prefixes=false"]
    assert_as_accurate_as_the_plain_loop(tiny(num_hidden_layers=1), True, *overrides, ranks=2)


def test_soft_caps(tiny):
    assert_as_accurate_as_the_plain_loop(tiny("gemma2"), True)


def test_sinks_and_the_biases_of_experts(tiny):
    folder = tiny("gpt_oss", num_local_experts=2)  # every token meets both, so rounding cannot change a choice
    assert_as_accurate_as_the_plain_loop(folder, False, FSDP, ranks=2)


def test_the_flash_kernels_layout(tiny):
    assert_as_accurate_as_the_plain_loop(tiny(), True, command=command_as_on_a_gpu)


@pytest.mark.parametrize("uses_lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("command", [command_with_uncompiled_fused_kernels, extended(command_with_fused_kernels)])
def test_fused_kernels(tiny, uses_lora, command):
    assert_as_accurate_as_the_plain_loop(tiny(), uses_lora, command=command)

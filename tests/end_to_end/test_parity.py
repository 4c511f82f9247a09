"""The one rule: every layout gives the loss, gradient norm and weights of a plain transformers + PEFT loop."""

import pytest

from tests.support.layouts import FSDP, LAYOUTS, METHODS, command_as_for_a_large_model
from tests.support.reference import LORA, assert_parity


@METHODS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tiny, layout, lora):
    ranks, *overrides = LAYOUTS[layout]
    result = assert_parity(tiny(), lora, *overrides, ranks=ranks)
    assert "packed microbatches" in result.stdout
    assert "once a microbatch" not in result.stdout


@pytest.mark.parametrize(
    ("layout", "lora"),
    [("fsdp3", LORA), *((layout, None) for layout in ("fsdp3", "zero2", "hsdp", "offload", "fsdp-tp-sp", "pp-fsdp"))],
)
def test_layout_with_gradients_reduced_in_each_microbatch(tiny, layout, lora):
    ranks, *overrides = LAYOUTS[layout]
    result = assert_parity(tiny(), lora, *overrides, ranks=ranks, command=command_as_for_a_large_model)
    assert "gradients reduced once a microbatch" in result.stdout


@METHODS
@pytest.mark.parametrize("family", ["mistral", "qwen3", "gemma2", "gpt2", "bloom", "opt", "mpt", "mixtral"])
def test_family_under_fsdp(tiny, family, lora):
    result = assert_parity(tiny(family), lora, FSDP, ranks=2 if lora else 3)
    has_alibi = family in ("bloom", "mpt")
    assert ("padded rows" in result.stderr) == has_alibi
    assert "full logits" not in result.stderr

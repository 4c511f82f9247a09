"""The one rule: every layout gives the loss, gradient norm and weights of a plain transformers + PEFT loop."""

import pytest

from llmft.layout import placer
from tests.support.reference import LORA, assert_parity
from tests.support.running import command_line

FSDP = "fsdp_config={}"
METHODS = pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
TP = "tp_config.tensor_parallel_degree=2"
SP = "tp_config.sequence_parallel=true"
PP = "pp_config.pipeline_parallel_degree=2"
LAYOUTS = {
    "one": (1,),
    "ddp": (2,),
    "fsdp2": (2, FSDP),
    "fsdp3": (3, FSDP, "activation_checkpointing=true"),
    "zero2": (2, "fsdp_config.sharding_strategy=SHARD_GRAD_OP"),
    "hsdp": (4, "fsdp_config={sharding_strategy: HYBRID_SHARD, data_parallel_replicate_degree: 2}"),
    "offload": (2, "fsdp_config={cpu_offload: true, activation_cpu_offload: true, activation_checkpointing: true}"),
    "tp": (2, TP),
    "fsdp-tp-sp": (4, FSDP, TP, SP, "activation_checkpointing=true"),
    "pp": (2, PP),
    "pp-fsdp": (4, PP, FSDP),
    "pp-tp-sp": (4, PP, TP, SP),
}


@METHODS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tiny, layout, lora):
    ranks, *overrides = LAYOUTS[layout]
    result = assert_parity(tiny(), lora, *overrides, ranks=ranks)
    assert "packed microbatches" in result.stdout
    assert "once a microbatch" not in result.stdout


def command_as_for_a_large_model(*arguments):
    placer._TRAINABLE_BYTES_ON_CPU = 0
    command_line(*arguments)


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

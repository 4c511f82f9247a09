"""The layouts and settings that many tests run."""

import pytest

from llmft.layout import placer
from tests.support.reference import LORA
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


def command_as_for_a_large_model(*arguments):
    placer._TRAINABLE_BYTES_ON_CPU = 0
    command_line(*arguments)


RECOMPUTE = "activation_checkpointing=true"
ROOMY = "device_train_microbatch_size=3"
HYBRID = {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}


def extended(*values):
    """A case that `scripts/test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.extended)

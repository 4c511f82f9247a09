import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from llmft import load_recipe
from llmft.distributed.topology import Topology
from tests.support.reference import LORA, assert_parity, write_recipe
from tests.support.running import build_task

EXPERTS = LORA | {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
QWEN3_MOE = {"head_dim": 8, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("family", "settings", "lora"),
    [("gpt_oss", {}, EXPERTS), ("qwen3_moe", QWEN3_MOE, LORA)],
    ids=["transposed, with biases and a gate of its own", "with an adapted router"],
)
def test_low_rank_experts_equal_pefts_merged_ones(tiny, family, settings, lora):
    assert_parity(tiny(family, **settings), lora | {"init_lora_weights": False}, "activation_checkpointing=true")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.results.append((function.overloadpacket.__name__, result.dtype, tuple(result.shape)))
        return result


def operations_of_a_step(folder, lora):
    recipe = load_recipe(write_recipe(folder, lora), ["precision=bf16"])
    with build_task(recipe, Topology()) as task, Operations() as seen:
        task.updater.update(task.feed.step(0).examples, task.progress)
    return seen.results


def test_no_tensor_of_the_experts_size_is_built_for_lora(tiny):
    shapes = {shape for _, _, shape in operations_of_a_step(tiny("mixtral"), EXPERTS)}
    assert (4, 96, 8) in shapes, "gate_up_proj's B, filled up to a rank of 8"
    assert not shapes & {(4, 96, 32), (4, 32, 96), (4, 32, 48), (4, 48, 32)}


def test_fp32_experts_multiply_in_the_runs_precision(tiny):
    operations = operations_of_a_step(tiny("mixtral"), None)
    assert {dtype for name, dtype, shape in operations if name.endswith("mm") and shape[-1] in (48, 96)} == {
        torch.bfloat16
    }

"""The wrapping, the bytes on the wire, and the memory."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.numpy import save_file
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import AutoModelForCausalLM

from llmft import load_recipe
from llmft.builder.job import train
from llmft.distributed.topology import Topology
from llmft.parallel.fsdp import AdapterUnit
from tests.support.collectives import Collectives
from tests.support.models import tiny_config, tiny_tokenizer
from tests.support.reference import LORA, assert_parity, saved_weights, write_recipe
from tests.support.running import build_task, first_microbatches, llmft, on_ranks, read_metrics


def record_second_step(*overrides):
    recipe = load_recipe("recipe.yaml", ["fsdp_config={}", "share_prefixes=false", "max_seq_len=80", *overrides])
    topology = Topology.join(recipe.layout)
    with build_task(recipe, topology) as task:
        scorer = task.engine.scorer
        units = [module for module in scorer.modules() if isinstance(module, FSDPModule)]
        groups = [fully_shard.state(unit)._fsdp_param_group for unit in units]
        held = [[p.sharded_param for p in group.fsdp_params] if group else [] for group in groups]
        task.updater.update(task.feed.step(0).examples, task.progress)
        with Collectives() as seen:
            task.updater.update(task.feed.step(0).examples, task.progress)
        found = {
            "units": [
                [isinstance(unit, AdapterUnit), [p.requires_grad for p in own]]
                for unit, own in zip(units, held, strict=True)
            ],
            "adapter_bytes": sum(p.nbytes for own in held for p in own if p.requires_grad),
            "base_bytes": sum(p.nbytes for own in held for p in own if not p.requires_grad),
            "microbatches": len(first_microbatches(task)),
            "all_reduces": seen.all_reduces,
            "calls": seen.calls,
            "bytes": seen.bytes,
            "dtypes": {kind: str(dtype) for kind, dtype in seen.dtypes.items()},
        }
        if topology.is_first:
            Path("found.json").write_text(json.dumps(found))
        topology.channel.barrier()


def second_step(*overrides, ranks=2):
    on_ranks(record_second_step, *overrides, ranks=ranks).ok()
    return json.loads(Path("found.json").read_text())


def test_adapters_have_their_own_units_and_only_they_are_reduced_once_a_step(tiny):
    write_recipe(tiny())
    found = second_step()
    assert [trains for is_adapter, trains in found["units"] if is_adapter] == [[True] * 14] * 2
    assert [any(trains) for is_adapter, trains in found["units"] if not is_adapter] == [False] * 4
    assert found["microbatches"] > 1
    assert (found["calls"]["reduce_scatter_base"], found["bytes"]["reduce_scatter_base"]) == (2, found["adapter_bytes"])
    assert found["bytes"]["allgather_base"] > found["base_bytes"] * found["microbatches"]

    kept_for_backward = second_step("fsdp_config.sharding_strategy=SHARD_GRAD_OP")["bytes"]["allgather_base"]
    assert kept_for_backward == found["base_bytes"] * found["microbatches"] + found["adapter_bytes"]

    kept = second_step("fsdp_config.keep_base_gathered=true")
    assert kept["calls"] == {"allgather_base": 2, "reduce_scatter_base": 2}
    assert kept["bytes"] == dict.fromkeys(kept["calls"], found["adapter_bytes"])


@pytest.mark.parametrize(
    ("mode", "gathered", "reduced"),
    [("DEFAULT", "bfloat16", "float32"), ("PURE", "bfloat16", "bfloat16"), ("FULL", "float32", "float32")],
)
def test_mixed_precision_modes(tiny, mode, gathered, reduced):
    write_recipe(tiny(), None)
    found = second_step("precision=amp_bf16", f"fsdp_config.mixed_precision={mode}")
    assert found["dtypes"] == {"allgather_base": f"torch.{gathered}", "reduce_scatter_base": f"torch.{reduced}"}


def test_replicas_sum_gradients_once_a_step_though_shards_do_in_each_microbatch(tiny):
    write_recipe(tiny(), None, global_train_batch_size=13, max_duration="1ba")
    found = second_step("precision=amp_bf16", "fsdp_config.data_parallel_replicate_degree=2", ranks=4)
    assert found["microbatches"] > 1
    assert found["calls"]["reduce_scatter_base"] == len(found["units"]) * found["microbatches"]
    assert found["all_reduces"] == len(found["units"]) + 1  # and the step's metrics


def test_a_gathered_base_keeps_the_result_across_evaluations_and_is_never_saved(tiny):
    evaluate = ["eval_loader.dataset.path=train.jsonl", "eval_interval=1ba", "eval_first=true"]
    assert_parity(tiny(), LORA | {"bias": "all"}, "fsdp_config.keep_base_gathered=true", *evaluate, ranks=2)
    assert all(".lora_" in name for name in saved_weights("run"))


def test_no_shard_is_ddp(tiny):
    assert "DDP over 2" in assert_parity(tiny(), LORA, "fsdp_config.sharding_strategy=NO_SHARD", ranks=2).stdout


def test_a_rank_with_nothing_to_do_changes_nothing(tiny):
    recipe = write_recipe(tiny("mixtral"), global_train_batch_size=1)
    llmft("train", recipe, "save_folder=alone").ok()
    llmft("train", recipe, "fsdp_config={}", ranks=3).ok()
    torch.testing.assert_close(saved_weights("run"), saved_weights("alone"), atol=1e-5, rtol=0)
    assert [line["examples"] for line in read_metrics("run")] == [1, 1, 1]


def memory(key):
    return next(
        int(line.split()[1]) << 10 for line in Path("/proc/self/status").read_text().splitlines() if key in line
    )


def record_growth():
    recipe = load_recipe("recipe.yaml")
    topology = Topology.join(recipe.layout)
    # A model of this size gets the fused kernels. One rank is enough to count the compiler's memory too.
    torch.compiler.set_stance("default" if topology.is_first else "force_eager")
    before = memory("VmRSS")
    train(recipe, topology)
    Path(f"growth{topology.rank}").write_text(str(memory("VmHWM") - before))
    topology.channel.barrier()


def save_large_model(folder, **sizes):
    """Every tensor is a slice of one random buffer, which is much quicker than initialising them."""
    config = tiny_config(**sizes, architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    values = (0.02 * torch.randn(max(tensor.numel() for tensor in tensors.values()))).numpy()
    config.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    weights = {name: values[: tensor.numel()].reshape(tensor.shape) for name, tensor in tensors.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.extended
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's peak memory")
def test_no_rank_of_four_grows_by_over_70_percent_of_a_1_6_gb_model(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 22, "vocab_size": 32000}
    folder = save_large_model(tmp_path / "large", **sizes)
    model_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    assert model_bytes > 1.6e9
    write_recipe(folder, fsdp_config={}, max_duration="1ba", global_train_batch_size=4)
    result = on_ranks(record_growth, ranks=4)
    shutil.rmtree(folder)
    result.ok()
    shares = [int(Path(f"growth{rank}").read_text()) / model_bytes for rank in range(4)]
    print("peak growth, as shares of the model:", shares)
    assert max(shares) < 0.7

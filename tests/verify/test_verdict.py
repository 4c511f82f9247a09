import ast
import math
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

import llmft as package
from llmft.layout import parallelism
from llmft.parallel import parameters
from llmft.verify.verdict import Trajectory, differences
from tests.support.layouts import FSDP, PP, SP, TP
from tests.support.reference import LORA, write_recipe
from tests.support.running import command_line, llmft, on_ranks


def recipe_for(family, lora=LORA, **keys):
    """A full-size config, with no weights, tokenizer or data."""
    AutoConfig.for_model(family).save_pretrained("config-only")
    recipe = write_recipe("./config-only", lora, **{"precision": "amp_bf16", "kernels": "portable"} | keys)
    Path("train.jsonl").unlink()
    return recipe


@pytest.mark.parametrize(
    ("family", "lora", "overrides", "ranks"),
    [
        ("mixtral", LORA | {"target_modules": ["q_proj", "w1", "w2", "w3"]}, [FSDP, TP, SP], 4),
        ("gpt2", None, [PP], 2),
        ("llama", LORA | {"lora_dropout": 0.1}, [FSDP, "model.quantization=nf4", "objective.name=dpo"], 2),
    ],
)
def test_a_right_layout_passes_from_the_config_alone(family, lora, overrides, ranks):
    assert "PASS" in llmft("verify", recipe_for(family, lora), *overrides, ranks=ranks).ok().stdout


def verify_and_tell_the_modes(*overrides):
    shard_model = parallelism.shard_model

    def telling(scorer, units, policy, topology):
        sys.stderr.write(f"trained with reduces_once = {policy.reduces_once}\n")  # one write, since the ranks share it
        return shard_model(scorer, units, policy, topology)

    parallelism.shard_model = telling
    command_line("verify", "recipe.yaml", *overrides)


@pytest.mark.parametrize(("lora", "each"), [(None, "microbatch"), (LORA | {"target_modules": ["q_proj"]}, "step")])
def test_the_tiny_model_runs_in_the_modes_of_the_7b_one(lora, each):
    recipe_for("llama", lora)
    result = on_ranks(verify_and_tell_the_modes, FSDP, ranks=2).ok()
    assert f"gradients reduced once a {each}" in result.stdout and "PASS" in result.stdout
    assert f"trained with reduces_once = {each == 'step'}" in result.stderr


@pytest.mark.extended
def test_the_tiny_model_gets_the_fused_kernels_that_the_real_one_would():
    output = llmft("verify", recipe_for("llama", kernels="auto"), "objective.name=simpo").ok().stdout
    assert "fused kernels" in output and "PASS" in output


def test_added_tokens_may_be_named_in_the_optimizer():
    optimizer = {"param_groups": [{"param_str_match": "trainable_tokens", "lr": 1e-3}]}
    recipe = recipe_for("llama", tokenizer={"add_tokens": ["<tool>"]}, optimizer=optimizer)
    assert "PASS" in llmft("verify", recipe).ok().stdout


def verify_with_unsynchronised_gradients():
    parameters._sum_in_buckets = lambda tensors, group: None
    command_line("verify", "recipe.yaml")


def test_a_planted_fault_is_caught():
    recipe_for("llama")
    result = on_ranks(verify_with_unsynchronised_gradients, ranks=2)
    assert result.statuses == [1, 1]
    assert "FAIL" in result.stdout
    assert "Traceback" not in result.stderr


def test_the_reference_imports_nothing_from_llmft():
    tree = ast.parse(Path(package.__file__).with_name("verify").joinpath("plain_loop.py").read_text())
    imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not any("llmft" in line or "from ." in line for line in imports)


def test_several_nodes_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    llmft("verify", recipe_for("llama")).refused("one machine", "--nproc 16")


def test_a_nan_counts_as_a_difference_wherever_it_is():
    def trajectory(last):
        return Trajectory([1.0, last], [1.0, last], {"a": torch.ones(1), "b": torch.tensor([last])})

    assert set(differences(trajectory(math.nan), trajectory(1.0)).values()) == {math.inf}

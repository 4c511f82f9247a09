"""Context parallelism, and MLPs in tiles. The rows are packed, and several share a prefix."""

import json

import pytest

from llmft.layout import memory
from tests.plan.published import save_config
from tests.support.adapters import UNLIKE, assert_like_solo_runs, write_job
from tests.support.dpo import PAIRS, SETTINGS, plain_dpo
from tests.support.layouts import FSDP, HYBRID, PP, RECOMPUTE, ROOMY, SP, TP
from tests.support.qlora import NF4
from tests.support.reference import LORA, Trajectory, assert_parity, initial_weights, plain_model, write_recipe
from tests.support.running import command_line, llmft, on_ranks, write_yaml

CP, CP4 = "cp_config.context_parallel_degree=2", "cp_config.context_parallel_degree=4"


def command_as_for_long_examples(*arguments):
    memory._MOST_CPU_TOKENS = 8
    command_line(*arguments)


@pytest.mark.parametrize(
    ("ranks", "lora", "overrides"),
    [
        (2, LORA, [CP, ROOMY]),
        (4, None, [CP4, ROOMY]),  # two key-value heads, so they are repeated
        (4, None, [CP, FSDP]),
        (4, LORA, [CP4, FSDP, RECOMPUTE, ROOMY]),
        (4, LORA, [CP, TP, SP, FSDP, RECOMPUTE]),
        (4, None, [CP, TP]),
        (4, LORA, [CP, PP, RECOMPUTE, ROOMY]),
    ],
    ids=["2-lora", "4-full", "2-fsdp-full", "4-fsdp-lora", "tp-sp-fsdp-lora", "tp-full", "pp-lora"],
)
def test_layout(tiny, ranks, lora, overrides):
    result = assert_parity(tiny(), lora, *overrides, ranks=ranks, command=command_as_for_long_examples)
    assert "context parallel" in result.stdout and "packed microbatches" in result.stdout
    assert ("MLPs in 8 tiles" in result.stdout) == (RECOMPUTE in overrides)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_windows_soft_caps_sinks_and_tiled_experts(tiny, family):
    result = assert_parity(tiny(family), None, CP, RECOMPUTE, ROOMY, ranks=2, command=command_as_for_long_examples)
    assert "MLPs in 8 tiles" in result.stdout


def test_dpo_resumes_with_it_and_without(tiny):
    recipe = write_recipe(tiny(), LORA, PAIRS, objective=SETTINGS)
    expected = plain_dpo(plain_model(tiny(), LORA, initial_weights(recipe)), tiny())
    llmft("train", recipe, CP, FSDP, "max_duration=2ba", ranks=2).ok()
    llmft("train", recipe, "autoresume=true").ok()
    Trajectory.of_run().assert_matches(expected)


def test_several_adapters_and_a_teacher_on_a_4_bit_base(tiny):
    adapters = UNLIKE | {
        "late": UNLIKE["late"] | {"model.lora.args": {"target_modules": ["down_proj"]}},  # after the last exchange
        "twin": {"objective": {"name": "distill", "teacher": str(tiny("qwen3", initializer_range=0.5))}},
    }
    adapters = {name: adapters[name] for name in ("late", "twin")} | {
        "head": {"model.lora.args.target_modules": ["lm_head"]}
    }
    recipe = write_job(tiny(), adapters)
    on_ranks(command_as_for_long_examples, "train", recipe, NF4, CP, FSDP, RECOMPUTE, ROOMY, ranks=2).ok()
    assert_like_solo_runs(adapters, NF4)


def test_the_routers_loss_is_over_whole_sequences(tiny):
    recipe, balanced = write_recipe(tiny("mixtral"), None), "model.router_aux_loss_coef=0.5"
    llmft("train", recipe, balanced, "save_folder=whole").ok()
    llmft("train", recipe, balanced, CP, ROOMY, ranks=2).ok()
    Trajectory.of_run().assert_matches(Trajectory.of_run("whole"))


def test_what_cannot_be_split_is_refused_by_name(tiny):
    three = ["cp_config.context_parallel_degree=3", "--world-size", 3]
    llmft("plan", write_recipe(tiny()), *three).refused("3 does not divide the 4 attention heads", "work: 1, 2, 4.")
    llmft("train", write_recipe(tiny("qwen3_5_text", **HYBRID)), CP, ranks=2).refused("hybrid", "GatedDeltaNet")
    grpo = {"name": "grpo", "rewards": "llmft.rewards:exact_match"}
    llmft("train", write_recipe(tiny(), objective=grpo), CP, ranks=2).refused(
        "context_parallel_degree: only 1", "samples"
    )


def test_verify_proves_it_and_warns_of_positions(tiny):
    result = llmft("verify", write_recipe(tiny(), max_seq_len=8192), CP, RECOMPUTE, ranks=2).ok()
    assert "context parallel over 2 ranks" in result.stdout and "MLPs in tiles" in result.stdout
    assert "max_seq_len is 8,192, but the model has 2,048 positions" in result.stderr


@pytest.mark.extended
def test_400_000_tokens_fit_on_one_gpu_with_offload():
    save_config("meta-llama/Llama-3.1-8B")
    model = {"pretrained_model_name_or_path": "meta-llama/Llama-3.1-8B", "lora": {"args": LORA | {"r": 16}}}
    keys = {"model": model, "train_loader": {"dataset": {"path": "none.jsonl"}}, "max_seq_len": 400_000}
    write_yaml("recipe.yaml", keys | {"fsdp_config": {"activation_cpu_offload": True}})
    result = llmft("plan", "recipe.yaml", "--memory", 80, "--json").ok()
    plan = json.loads(result.stdout)
    assert plan["fits"] and plan["mlp_tiles"] > 1
    assert plan["host_bytes_per_rank"] == pytest.approx(32 * 400_000 * 4096 * 2, rel=0.05)
    assert "the model has 131,072 positions" in result.stderr

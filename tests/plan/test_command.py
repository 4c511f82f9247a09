import json

import pytest

from tests.support.real_sizes import real_config
from tests.support.running import llmft, write_jsonl, write_yaml


@pytest.fixture
def plan(keys):
    return lambda *arguments: llmft("plan", write_yaml("recipe.yaml", keys), *arguments)


def test_a_config_is_enough_and_the_text_says_what_was_assumed(plan):
    text = plan("--world-size", 2, "--memory", 0.6).ok().stdout
    for fragment in ("262,144 of", "DDP over 2 ranks", "bf16", "'missing.jsonl' does not exist", "Fits        no"):
        assert fragment in text
    assert "  activation_checkpointing=auto" in text
    assert "\nSteps" not in text


def test_json_counts_the_steps_and_uses_the_longest_example(plan, tiny):
    write_jsonl("rows.jsonl", [{"prompt": "ab", "response": "c" * n} for n in range(1, 41)])
    overrides = [f"tokenizer.name={tiny()}", "train_loader.dataset={path: rows.jsonl, chat: false}", "max_duration=2ep"]
    found = json.loads(plan(*overrides, "--json").ok().stdout)
    assert (found["steps"], found["microbatch_tokens"], found["fits"]) == (6, 16 * 44, None)
    assert found["trainable_parameters"] == 262_144
    assert found["peak_bytes_per_rank"] == sum(found["peak_bytes_by_kind"].values())


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        (["tp_config.tensor_parallel_degree=3", "--world-size", 4], ["Values that work: 1, 2, 4", "--world-size"]),
        (["tp_config.tensor_parallel_degree=3", "--world-size", 3], ["8 query", "Values that work: 1, 2, 4, 8"]),
        (["pp_config.pipeline_parallel_degree=9", "--world-size", 9], ["pipeline_parallel_degree", "1 to 8"]),
        (["model.lora.args.target_modules=[q_prj]"], ["target_modules", "q_proj"]),
        (["model.pretrained_model_name_or_path=./nowhere"], ["pretrained_model_name_or_path", "does not exist"]),
        (["--memory", "inf"], ["--memory"]),
    ],
)
def test_what_training_would_refuse_is_refused(plan, arguments, fragments):
    assert plan(*arguments, "--json").refused(*fragments).stdout == ""


def plan_of(plan, name, *arguments):
    real_config(name).save_pretrained("real")
    keys = ["model.pretrained_model_name_or_path=real", "max_seq_len=4096", "activation_checkpointing=true"]
    return json.loads(plan(*keys, "model.lora.args.r=16", *arguments, "--world-size", 1, "--json").ok().stdout)


def test_gemma_4_e2b_needs_under_4_gib_of_activations(plan):
    found = plan_of(plan, "google/gemma-4-E2B-it", "model.lora.args.target_modules=all-linear", "--memory", 24)
    assert found["microbatch_tokens"] == 4096
    assert found["peak_bytes_by_kind"]["activations"] < 4 * 2**30


def test_qlora_puts_qwen3_30b_a3b_on_one_24_gib_gpu(plan):
    attention = "model.lora.args.target_modules=[q_proj,k_proj,v_proj,o_proj]"
    assert plan_of(plan, "Qwen/Qwen3-30B-A3B", attention, "model.quantization=nf4", "--memory", 24)["fits"]


def test_what_the_host_cannot_hold_does_not_fit_and_is_not_advised(plan):
    arguments = ["fsdp_config.activation_cpu_offload=true", "--world-size", 1, "--memory", 1, "--json"]
    roomy, tight = (json.loads(plan(*arguments, *more).ok().stdout) for more in ([], ["--host-memory", 0.2]))
    assert (roomy["fits"], tight["fits"]) == (True, False)
    assert tight["changes"]
    assert all(change["host_bytes_per_rank"] <= tight["usable_host_bytes_per_rank"] for change in tight["changes"])

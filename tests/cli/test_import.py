"""`llmft import`. The configs are written for these tests, in the other tools' keys."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from llmft import export_hf
from llmft.config.loader import load_recipe
from llmft.data.rows.samples import alpaca_prompt
from tests.support.models import tiny_tokenizer
from tests.support.reference import text_rows
from tests.support.running import llmft, read_metrics, read_samples, write_jsonl, write_yaml

ALPACA = [{"instruction": row["prompt"], "input": "", "output": row["response"]} for row in text_rows(8)]
CHATS = [
    {"talk": [{"from": "human", "value": row["prompt"]}, {"from": "gpt", "value": row["response"]}]}
    for row in text_rows(8)
]
PAIRS = [
    {"talk": row["talk"][:1], "good": row["talk"][1], "bad": {"from": "gpt", "value": "no"}, "ok": index % 2 == 0}
    for index, row in enumerate(CHATS)
]


def imported(config, *flags):
    llmft("import", write_yaml("theirs.yaml", config), *flags).ok()
    return yaml.safe_load(Path("theirs-llmft.yaml").read_text())


def axolotl(model="org/model", **keys):
    write_jsonl("rows.jsonl", ALPACA)
    return {"base_model": model, "datasets": [{"path": "rows.jsonl", "type": "alpaca"}], "learning_rate": 1e-2} | keys


def llama_factory(model, rows, described, **keys):
    Path("data").mkdir()
    write_jsonl("data/rows.jsonl", rows)
    Path("data/dataset_info.json").write_text(json.dumps({"mine": {"file_name": "rows.jsonl", **described}}))
    return {"model_name_or_path": model, "dataset": "mine", "template": "qwen", "max_steps": 2} | keys


@pytest.fixture
def base(tiny):
    """It has no chat template, so Alpaca rows get the prompt that axolotl gives them."""
    return shutil.copytree(tiny(), "base", ignore=shutil.ignore_patterns("chat_template*"))


def test_the_recipe_trains_the_weights_that_transformers_trainer_does(base):
    """Each step has all eight rows, so the two programs' different orders do not matter."""
    same = {"max_steps": 5, "warmup_steps": 2, "weight_decay": 0.3, "adam_epsilon": 1e-3, "adam_beta2": 0.9}
    same |= {"gradient_accumulation_steps": 2}
    imported(axolotl(base, micro_batch_size=2, **same), "--gpus", 2)
    llmft("train", "theirs-llmft.yaml", "save_folder=run").ok()

    tokenizer, rows = tiny_tokenizer(), []
    for row in ALPACA:
        prompt = tokenizer.encode(alpaca_prompt(row["instruction"]))
        answer = [*tokenizer.encode(row["output"], add_special_tokens=False), tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    same |= {"per_device_train_batch_size": 4, "learning_rate": 1e-2, "lr_scheduler_type": "cosine"}
    arguments = TrainingArguments("plain", use_cpu=True, report_to="none", save_strategy="no", **same)
    model = AutoModelForCausalLM.from_pretrained(base)
    Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), rows).train()
    ours = AutoModelForCausalLM.from_pretrained(export_hf("run", "out"))
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=1e-5)


def test_packed_sequences_become_as_many_examples(base):
    config = axolotl(base, sample_packing=True, sequence_len=1024, micro_batch_size=1, adapter="lora", lora_r=2)
    imported(config | {"lora_alpha": 4, "lora_target_linear": True})
    llmft("train", "theirs-llmft.yaml", "save_folder=run").ok()
    assert len(read_metrics("run")) == 2  # eight rows of about 200 tokens


@pytest.mark.parametrize(
    ("rows", "columns", "stage"),
    [
        (ALPACA, None, "sft"),
        (CHATS, {"messages": "talk"}, "sft"),
        (PAIRS, {"messages": "talk", "chosen": "good", "rejected": "bad"}, "dpo"),
        (PAIRS, {"messages": "talk", "chosen": "good", "rejected": "bad"}, "rm"),
        (
            [chat | {"ok": pair["ok"]} for chat, pair in zip(CHATS, PAIRS, strict=True)],
            {"messages": "talk", "kto_tag": "ok"},
            "kto",
        ),
    ],
    ids=["alpaca", "sharegpt", "dpo", "rm", "kto"],
)
def test_llama_factorys_data_sets_train_with_its_defaults(tiny, rows, columns, stage):
    described = {"formatting": "sharegpt", "columns": columns} if columns else {}
    recipe = imported(llama_factory(tiny(), rows, described, stage=stage, max_samples=6))
    assert recipe["model"]["lora"]["args"] == {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
    llmft("train", "theirs-llmft.yaml", "save_folder=run").ok()
    assert [line["lr"] for line in read_metrics("run")] == pytest.approx([5e-5, 2.5e-5])


def test_axolotls_pairs_train(tiny):
    write_jsonl("pairs.jsonl", PAIRS)
    source = {"path": "pairs.jsonl", "type": "chat_template.default", "field_messages": "talk"}
    source |= {"field_chosen": "good", "field_rejected": "bad", "message_field_role": "from"}
    recipe = imported(axolotl(tiny(), datasets=[source], rl="dpo", rl_beta=0.3, max_steps=1))
    assert recipe["objective"] == {"name": "dpo", "beta": 0.3}
    llmft("train", "theirs-llmft.yaml", "save_folder=run").ok()
    assert read_metrics("run")[0]["loss"] == pytest.approx(0.693147, abs=1e-5)


def test_trls_mask_is_asked_for_since_it_depends_on_the_rows(tiny):
    Path("rows").mkdir()
    shutil.move(write_jsonl("train.jsonl", text_rows(16)), "rows")
    config = {"model_name_or_path": tiny(), "dataset_name": "rows", "use_peft": True}
    llmft("import", write_yaml("theirs.yaml", config)).refused("completion_only_loss")
    recipe = imported(config | {"completion_only_loss": False})
    assert recipe["train_loader"]["dataset"]["target_prompts"] == "all"
    llmft("train", "theirs-llmft.yaml", "save_folder=run").ok()
    assert (len(read_metrics("run")), read_metrics("run")[0]["lr"]) == (6, 2e-5)


def trl(**keys):
    return {"model_name_or_path": "org/model", "dataset_name": "org/rows"} | keys


@pytest.mark.parametrize(
    ("keys", "objective", "lr"),
    [
        ({"command": "dpo"}, {"name": "dpo", "beta": 0.1}, 1e-6),
        ({"loss_type": ["ipo"]}, {"name": "dpo", "beta": 0.1, "loss_type": "ipo"}, 1e-6),
        (
            {"beta": 0.2, "undesirable_weight": 2.0},
            {"name": "kto", "beta": 0.2, "desirable_weight": 1.0, "undesirable_weight": 2.0},
            1e-6,
        ),
        ({"lora_task_type": "SEQ_CLS"}, {"name": "reward"}, 1e-4),
    ],
)
def test_trls_command_is_named_or_follows_from_its_keys(keys, objective, lr):
    recipe = imported(trl(**keys))
    assert (recipe["objective"], recipe["optimizer"]["lr"]) == (objective, lr)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({}, "add `command: sft`, `dpo`"),
        ({"reward_funcs": ["accuracy_reward"]}, "For GRPO, add `command: grpo`"),
        ({"command": "grpo", "reward_funcs": ["a.b"], "beta": 0.04}, "use_bias_correction_kl: false"),
        ({"command": "grpo", "reward_funcs": ["a.b"], "num_generations": 3}, "must divide"),
        ({"beta": 0.1, "accelerate_config": "mine.yaml"}, "--gpus"),
        ({"beta": 0.1, "datasets": [{"path": "org/rows", "fraction": 1.0}]}, "datasets.0.fraction"),
    ],
)
def test_what_trls_config_leaves_open_is_refused_with_the_fix(keys, reason):
    llmft("import", write_yaml("theirs.yaml", trl(**keys))).refused(reason)


@pytest.mark.parametrize(
    ("keys", "flags", "step", "is_sharded"),
    [
        ({"num_processes": 4}, [], 32, False),
        ({"accelerate_config": "zero2"}, [], 64, True),
        ({"accelerate_config": "zero2"}, ["--gpus", 2], 16, True),
    ],
)
def test_trls_launch_multiplies_the_step(keys, flags, step, is_sharded):
    recipe = imported(trl(command="dpo", **keys), *flags)
    assert (recipe["global_train_batch_size"], "fsdp_config" in recipe) == (step, is_sharded)


def test_trls_mixture_trains_a_reward_model(tiny):
    pairs = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "no"} for row in text_rows(16)]
    files = [write_jsonl("a.jsonl", pairs[:8]), write_jsonl("b.jsonl", pairs[8:])]
    mixture = [{"path": "json", "data_files": str(file)} for file in files]
    config = {"model_name_or_path": tiny(), "command": "reward", "datasets": mixture, "num_train_epochs": 1}
    recipe = imported(config | {"test_split_size": 0.25})
    assert recipe["train_loader"]["dataset"]["overlong"] == "drop"
    llmft("train", "theirs-llmft.yaml", "save_folder=run").ok()
    assert sum(line.get("examples", 0) for line in read_metrics("run")) == 12


@pytest.mark.parametrize(
    ("keys", "max_seq_len", "overlong"),
    [
        ({"packing": True}, 1024, "truncate"),
        ({"packing": True, "packing_strategy": "wrapped"}, 1024, "split"),
        ({"max_length": None}, None, None),
    ],
)
def test_no_text_is_cut_off_that_trl_would_keep(keys, max_seq_len, overlong):
    recipe = imported(trl(completion_only_loss=False, **keys))
    assert (recipe.get("max_seq_len"), recipe["train_loader"]["dataset"].get("overlong")) == (max_seq_len, overlong)


def test_every_key_is_accounted_for():
    config = axolotl(optimizer="muon", qat={"bits": 4}, gptq=False, tf32=True, hub_token="hf_secret")
    result = llmft("import", write_yaml("theirs.yaml", config)).refused("optimizer: llmft has no 'muon'", "qat:")
    assert "gptq" not in result.stderr
    assert not Path("theirs-llmft.yaml").exists()
    del config["optimizer"], config["qat"]
    result = llmft("import", write_yaml("theirs.yaml", config)).ok()
    assert "Not needed: gptq, hub_token, tf32" in result.stdout
    assert "hf_secret" not in result.stdout + Path("theirs-llmft.yaml").read_text()


def test_text_stays_text_and_no_file_is_replaced():
    recipe = imported(axolotl(wandb_project="${oc.env:HOME}"))
    assert recipe["loggers"]["wandb"]["project"] == "\\${oc.env:HOME}"
    llmft("import", "theirs.yaml").refused("already exists")


@pytest.mark.parametrize("keys", [{"micro_batch_size": "two"}, {"datasets": ["rows.jsonl"]}, {"special_tokens": 3}])
def test_a_value_of_the_wrong_type_is_named(keys):
    llmft("import", write_yaml("theirs.yaml", axolotl(**keys))).refused(*keys)


def test_train_points_to_the_import():
    llmft("train", write_yaml("theirs.yaml", axolotl())).refused("config of axolotl", "llmft import theirs.yaml")


def test_grpo_takes_trls_rewards_and_counts_prompts(tiny):
    Path("rows").mkdir()
    write_jsonl("rows/train.jsonl", [{"prompt": [{"role": "user", "content": f"{n}?"}]} for n in range(7)])
    Path("their_rewards.py").write_text("def size(completion_ids, **_): return [sum(ids) for ids in completion_ids]")
    config = {"command": "grpo", "model_name_or_path": tiny(), "dataset_name": "rows", "num_train_epochs": 1}
    config |= {"reward_funcs": ["think_format_reward", "their_rewards.size"], "reward_weights": [1, 0.5]}
    config |= {"per_device_train_batch_size": 3, "num_generations": 2, "max_completion_length": 3, "use_vllm": True}
    assert imported(config | {"scale_rewards": False}, "--gpus", 2)["global_train_batch_size"] == 3

    llmft("train", "theirs-llmft.yaml", "save_folder=run").ok()
    steps = read_metrics("run")
    assert [len(samples) for samples in read_samples("run")] == [6, 6]  # the seventh prompt is left out, as in TRL
    assert (steps[0]["lr"], steps[0]["rewards/think_format_reward"]) == (1e-6, 0)
    assert steps[0]["reward"] == pytest.approx(0.5 * steps[0]["rewards/size"])


def test_text_that_looks_like_a_number_stays_text():
    write_yaml("theirs.yaml", axolotl())
    with Path("theirs.yaml").open("a") as file:
        file.write("\nrevision_of_model: '1234e56'\n")
    llmft("import", "theirs.yaml").ok()
    assert load_recipe("theirs-llmft.yaml").model.revision == "1234e56"

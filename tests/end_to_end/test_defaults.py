"""A recipe that says next to nothing trains the right model, or stops before its first step and names the key."""

import shutil
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from llmft import load_recipe
from llmft.checkpoint.reader import open_checkpoint
from llmft.data.encode.tokenizer import load_tokenizer
from tests.support.models import CHATML
from tests.support.reference import plain_model, text_rows
from tests.support.running import llmft, read_metrics, read_samples, write_jsonl, write_yaml


@pytest.fixture
def recipe(tiny):
    write_jsonl("train.jsonl", text_rows(20))
    model = {"pretrained_model_name_or_path": str(tiny()), "lora": {}}
    return write_yaml("run.yaml", {"model": model, "train_loader": {"dataset": {"path": "train.jsonl"}}})


def test_the_run_is_as_its_summary_says(recipe):
    summary = llmft("train", recipe, "max_duration=1.5ep").ok().stdout
    assert "Optimizer   adamw, lr 0.0002, constant, clipping by norm at 1\n" in summary
    assert "Saves       at the end; also after 30 minutes without one\nEvaluates   never\n" in summary
    assert "Adapted     q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj\n" in summary
    assert [(line["examples"], line["lr"]) for line in read_metrics("runs/run")] == [(16, 2e-4), (4, 2e-4), (16, 2e-4)]
    identity = open_checkpoint("runs/run").identity
    assert (identity.lora["r"], identity.lora["lora_alpha"], identity.prompt_format["kind"]) == (16, 32, "chat")


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        (["model.lora=null", "optimizer.name=adamw"], 2e-5),
        (["optimizer.name=decoupled_adamw"], 2e-4),
        (["optimizer.name=decoupled_lionw"], 2e-5),
        (["objective.name=dpo"], 1e-5),
        (["objective.name=kto", "model.lora=null"], 1e-6),
        (["objective={name: grpo, rewards: [a:b]}"], 1e-5),
    ],
)
def test_the_rate_goes_by_the_objective_and_the_method(recipe, overrides, rate):
    optimizer = load_recipe(recipe, overrides).optimizer
    assert (optimizer.lr, optimizer.weight_decay) == (rate, 0)


def test_a_bare_interval_beyond_the_run_is_refused(recipe):
    llmft("train", recipe, "save_interval=500").refused("save_interval: 500 means 500 epochs", "500ba")


def test_an_example_beyond_the_models_positions_is_refused(recipe):
    short = "model.config_overrides.max_position_embeddings=32"
    llmft("train", recipe, short).refused("the model has 32 positions", "max_seq_len: 32")


def test_a_template_that_cannot_stop_is_refused(recipe):
    Path("own.jinja").write_text(CHATML.replace("<|im_end|>", "<|done|>"))
    llmft("train", recipe, "tokenizer.chat_template=own.jinja").refused("could never stop", "tokenizer.add_tokens")


def test_of_added_tokens_only_those_that_delimit_turns_are_left_out_of_decoded_text(recipe):
    Path("own.jinja").write_text(CHATML.replace("<|im_end|>", "<|done|>") + "{# <think> <tool_call> #}")
    keys = "tokenizer={chat_template: own.jinja, add_tokens: ['<|done|>', <think>, <tool_call>]}"
    tokenizer = load_tokenizer(load_recipe(recipe, [keys])).tokenizer
    ids = tokenizer("<think><tool_call><|done|>").input_ids
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<think><tool_call>"


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["sweep.grid={seed: [1, 2]}"], "changes the eval set"),
        (["objective.name=dpo", "sweep.grid={objective.beta: [0.1, 0.5]}"], "changes the objective"),
    ],
)
def test_a_sweep_whose_losses_cannot_be_compared_is_refused(recipe, overrides, cause):
    write_jsonl("train.jsonl", [row | {"chosen": "yes", "rejected": "no"} for row in text_rows(20)])
    llmft("train", recipe, "train_loader.dataset.eval_fraction=0.2", *overrides).refused(cause, "`adapters`")


def test_an_adapters_overrides_are_those_of_its_solo_run(recipe):
    keys = {"objective.rewards": {"my:second": 2.0}, "train_loader.dataset.system": "a\x85b"}
    job = load_recipe(recipe).written | {"objective": {"name": "grpo", "rewards": {"my:first": 1.0}}}
    own = load_recipe(write_yaml("job.yaml", job | {"adapters": {"own": keys}})).adapter_recipes["own"]
    assert (own.objective.sampling.rewards, own.train_loader.dataset.system) == ({"my:second": 2.0}, "a\x85b")


def test_kto_shows_its_labels_and_the_weights_that_balance_them(recipe):
    write_jsonl("train.jsonl", [row | {"label": int(n == 0)} for n, row in enumerate(text_rows(12))])
    for command in ("data", "train"):
        assert "1 true (weight 11), 11 false (weight 1)" in llmft(command, recipe, "objective.name=kto").ok().stdout
    assert read_metrics("runs/run")[0]["loss"] == pytest.approx((11 + 11) / 12 / 2)


def test_an_adapter_as_the_teacher_gets_the_advice_to_merge_it(recipe, tiny):
    get_peft_model(plain_model(tiny()), LoraConfig()).save_pretrained("tuned")
    result = llmft("train", recipe, "objective={name: distill, teacher: tuned}")
    result.refused("objective.teacher: 'tuned' is an adapter", "export-hf")
    assert "pretrained_lora_id_or_path" not in result.stderr


def test_an_id_that_the_teacher_lacks_is_never_sampled(recipe, tiny):
    size = len(AutoTokenizer.from_pretrained(tiny()))
    shutil.copytree(tiny(vocab_size=4 * size), "student")
    tensors = load_file("student/model.safetensors")
    tensors["lm_head.weight"][size:] *= 20
    save_file(tensors, "student/model.safetensors")
    objective = f"objective={{name: distill, teacher: {tiny(vocab_size=size)}, on_policy: true, max_new_tokens: 4}}"
    llmft("train", recipe, "model.pretrained_model_name_or_path=student", objective, "max_duration=1ba").ok()
    assert max(id_ for line in read_samples("runs/run")[0] for id_ in line["completion_ids"]) < size


def test_eval_tells_what_became_of_its_rows(recipe):
    llmft("train", recipe, "max_duration=1ba", "max_seq_len=128").ok()
    write_jsonl("test.jsonl", [{"prompt": "Q", "response": answer} for answer in ("a", "", "a" * 150)])
    result = llmft("eval", "runs/run", "eval_loader.dataset.path=test.jsonl").ok()
    assert "left out, because a prompt or an answer is empty (1 row: test.jsonl, line 2)" in result.stderr
    assert "2 examples" in result.stdout


def test_eval_does_not_template_a_prompt_twice(recipe):
    write_jsonl("test.jsonl", [{"prompt": "### Instruction:\nQ\n\n### Response:\n", "response": "A"}])
    llmft("train", recipe, "max_duration=1ba").ok()
    result = llmft("eval", "runs/run", "eval_loader.dataset.path=test.jsonl").ok()
    assert " 37 tokens" in result.stdout  # 35 characters, BOS and EOS

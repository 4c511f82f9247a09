import copy
import json
import statistics
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from llmft.objectives.grpo import Grpo
from llmft.types.examples import Example
from tests.support.adapters import assert_like_solo_runs
from tests.support.layouts import FSDP, TP
from tests.support.reference import (
    EPS,
    LORA,
    LR,
    Trajectory,
    assert_same_grpo,
    initial_weights,
    plain_model,
    plain_training,
    text_rows,
    write_recipe,
)
from tests.support.running import llmft, read_metrics, read_samples

GROUP = 4
ROWS = [{"prompt": row["prompt"], "divisor": 2 + index % 3} for index, row in enumerate(text_rows())]
REWARDS = """
import asyncio, time

def remainder(prompts, completions, completion_ids, divisor, **others):
    return [sum(ids) % own for ids, own in zip(completion_ids, divisor)]

def length(completions):
    return [len(text) or None for text in completions]

async def partial(completion_ids, log_metric, log_extra):
    log_metric("loop", id(asyncio.get_running_loop()))
    log_extra("first", [ids[0] for ids in completion_ids])
    return [None, 1.0, 3.0, None]

def faulty(prompts, completions, fault, trainer_state, **others):
    if trainer_state.global_step and fault[0] == "raises":
        return {}["answer"]
    if trainer_state.global_step and fault[0] == "hangs":
        time.sleep(600)
    results = {"nan": [float("nan")] * len(prompts), "short": [0.0]} if trainer_state.global_step else {}
    return results.get(fault[0], list(range(len(prompts))))
"""
KEYS = {
    "name": "grpo",
    "rewards": ["mine:remainder", {"mine:length": 0.1}],
    "samples_per_prompt": GROUP,
    "max_new_tokens": 12,
    "temperature": 0.8,
    "beta": 0.3,
}


@pytest.fixture(autouse=True)
def _rewards():
    Path("mine.py").write_text(REWARDS)


def token_log_probs(model, line):
    prompt, answer = line["prompt_ids"], line["completion_ids"]
    logits = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return (logits / 0.8).log_softmax(-1)[range(len(answer)), answer].double()


def plain_grpo(model, folder, samples):
    reference, steps = copy.deepcopy(model).requires_grad_(False), iter(samples)

    def loss_of(policy, *_):
        lines, losses = next(steps), []
        for index, line in enumerate(lines):
            rewards = torch.tensor([own["reward"] for own in lines[index - index % GROUP :][:GROUP]], dtype=float)
            advantage = (line["reward"] - rewards.mean()) / (rewards.std() + 1e-4)
            now, then = token_log_probs(policy, line), token_log_probs(reference, line)
            losses.append(-advantage * now + 0.3 * (torch.exp(then - now) - (then - now) - 1))
        return torch.cat(losses).mean()

    return plain_training(model, folder, loss_of)


def test_it_equals_the_formula_and_samples_the_same_on_any_ranks_and_after_a_resume(tiny):
    held_out = {"dataset": {"path": "train.jsonl"}}
    recipe = write_recipe(tiny(), LORA, ROWS, objective=KEYS, eval_loader=held_out, autoresume=True)
    start = initial_weights(recipe, "autoresume=false", "eval_loader=null")
    llmft("train", recipe, "save_folder=whole").ok()
    samples, tokenizer = read_samples("whole"), AutoTokenizer.from_pretrained(tiny())
    model = plain_model(tiny(), LORA, start)
    expected = plain_grpo(model, tiny(), samples)
    assert_same_grpo(Trajectory.of_run("whole"), expected)

    first, logged = samples[0], read_metrics("whole")[0]
    assert [line["prompt_ids"] for line in first[::GROUP]] == [tokenizer(row["prompt"]).input_ids for row in ROWS[:5]]
    remainders = [sum(line["completion_ids"]) % ROWS[at // GROUP]["divisor"] for at, line in enumerate(first)]
    totals = [own + 0.1 * len(line["completion"]) for own, line in zip(remainders, first, strict=True)]
    assert [line["reward"] for line in first] == pytest.approx(totals)
    assert [logged[key] for key in ("examples", "reward", "rewards/remainder", "cut_off_share")] == pytest.approx(
        [5, *map(statistics.mean, (totals, remainders, [line["completion_ids"][-1] != 1 for line in first]))]
    )

    greedy = []
    for row in ROWS:
        ids = tokenizer(row["prompt"], return_tensors="pt").input_ids
        answer = model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :].tolist()
        greedy.append(sum(answer) % row["divisor"] + 0.1 * len(tokenizer.decode(answer, skip_special_tokens=True)))
    assert read_metrics("whole", "eval_reward")[-1]["eval_reward"] == pytest.approx(statistics.mean(greedy))
    llmft("eval", "whole").refused("mine:remainder is code")

    llmft("train", recipe, "max_duration=2ba", "save_interval=1ba", "eval_loader=null", ranks=2).ok()
    Path("run/ep0-ba2/manifest.json").unlink()
    llmft("train", recipe, FSDP, ranks=3).ok()
    assert read_samples("run") == samples
    assert_same_grpo(Trajectory.of_run(), expected)
    assert f"{statistics.mean(greedy):.4f}" in llmft("eval", recipe).ok().stdout


def test_it_agrees_with_trl_on_the_same_samples(tiny, monkeypatch):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    optimizer = {"lr": LR, "eps": EPS}
    llmft("train", write_recipe(tiny(), None, ROWS[:10], objective=KEYS, optimizer=optimizer)).ok()
    steps = iter(read_samples("run"))

    def rollout(prompts, trainer):
        lines = next(steps)
        columns = {key: [line[key] for line in lines] for key in ("prompt_ids", "completion_ids", "reward")}
        return columns | {"logprobs": [[0.0] * len(ids) for ids in columns["completion_ids"]]}

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    config = GRPOConfig(
        "trl",
        max_steps=3,
        per_device_train_batch_size=5 * GROUP,
        num_generations=GROUP,
        logging_steps=1,
        learning_rate=LR,
        lr_scheduler_type="constant",
        adam_epsilon=EPS,
        max_grad_norm=0.5,
        beta=0.3,
        temperature=0.8,
        use_bias_correction_kl=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        plain_model(tiny()),
        lambda reward, **others: reward,
        config,
        train_dataset=Dataset.from_list(ROWS),
        processing_class=AutoTokenizer.from_pretrained(tiny()),
        rollout_func=rollout,
    )
    trainer.train()
    for ours, theirs in zip(read_metrics("run"), trainer.state.log_history[:3], strict=True):
        keys = ("grad_norm", "reward", "kl")  # TRL's loss has the same gradient, but another value
        assert [ours[key] for key in keys] == pytest.approx([theirs[key] for key in keys], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", "raised KeyError: 'answer' (mine.py, line 17)"),
        ("hangs", "did not return within dist_timeout"),
        ("nan", "returned nan"),
        ("short", "returned 1 values for 4 completions"),
    ],
)
def test_a_faulty_reward_stops_the_run_with_its_name_and_the_row(tiny, fault, message):
    rows = [row | {"fault": fault if index == 6 else None} for index, row in enumerate(ROWS)]
    keys = KEYS | {"rewards": "mine:faulty", "max_new_tokens": 2}
    recipe = write_recipe(tiny(), LORA, rows, objective=keys, save_interval="1ba")
    result = llmft("train", recipe, "dist_timeout=1" if fault == "hangs" else "seed=1", ranks=1 + (fault == "raises"))
    assert result.status == 1 and "Traceback" not in result.stderr
    assert f"the reward mine:faulty {message}" in result.stderr and "train.jsonl, line 7 at step 2" in result.stderr
    assert Path("run/ep0-ba1/manifest.json").exists()


def test_a_reward_may_be_async_log_more_and_leave_samples_out(tiny):
    keys = KEYS | {"rewards": "mine:partial", "max_new_tokens": 2}
    llmft("train", write_recipe(tiny(), LORA, ROWS, objective=keys, max_duration="2ba")).ok()
    first, second = read_metrics("run")
    assert (first["reward"], first["reward_std"]) == pytest.approx((2, 2**0.5))
    assert first["rewards/loop"] == second["rewards/loop"]
    lines = read_samples("run")[0][:GROUP]
    assert [(line["reward"], line["first"]) for line in lines] == [
        (reward, line["completion_ids"][0]) for reward, line in zip([None, 1, 3, None], lines, strict=True)
    ]
    examples = [Example((), {"reward": line["reward"]}) for line in lines]
    found = Grpo(rewards="mine:partial", samples_per_prompt=GROUP).annotate(examples, policy=None)
    assert [own["advantage"] for own in found] == pytest.approx([0, -(0.5**0.5), 0.5**0.5, 0], rel=1e-3)


def test_a_faulty_reward_stops_only_its_own_adapter(tiny):
    rows = [row | {"fault": "nan"} for row in text_rows()]
    adapters = {"sampling": {"objective": KEYS | {"rewards": "mine:faulty", "max_new_tokens": 2}}, "plain": {}}
    result = llmft("train", write_recipe(tiny(), LORA, rows, adapters=adapters))
    assert result.status == 1 and "sampling failed" in result.stderr and "returned nan" in result.stderr
    assert [len(read_metrics(f"run/{name}")) for name in adapters] == [1, 3]


def test_a_length_in_tokens_is_refused(tiny):
    llmft("train", write_recipe(tiny(), objective=KEYS, max_duration="900tok")).refused("cannot be in tokens")
    sweep = {"grid": {"optimizer.lr": [1e-3, 1e-2]}, "halve_at": "900tok"}
    llmft("train", write_recipe(tiny(), LORA, objective=KEYS, sweep=sweep)).refused("halve_at cannot be in tokens")


def test_it_shares_a_job_with_sft_and_samples_alike_from_split_weights(tiny):
    adapters = {"sampling": {"objective": KEYS | {"rewards": "mine:length", "temperature": 1}}, "plain": {}}
    recipe = write_recipe(tiny(), adapters=adapters)
    llmft("train", recipe, "device_train_microbatch_size=5").ok()
    assert_like_solo_runs({"plain": {}})
    llmft(
        "train",
        recipe,
        "adapters=null",
        f"objective={json.dumps(adapters['sampling']['objective'])}",
        "save_folder=alone",
    ).ok()
    assert read_samples("run/sampling") == read_samples("alone")
    assert_same_grpo(Trajectory.of_run("run/sampling"), Trajectory.of_run("alone"))
    llmft("train", recipe, TP, "save_folder=split", ranks=2).ok()
    assert read_samples("split/sampling") == read_samples("alone")
    assert_same_grpo(Trajectory.of_run("split/sampling"), Trajectory.of_run("alone"))
    stages = "pp_config.pipeline_parallel_degree=2"
    llmft("train", recipe, stages, "save_folder=stages", ranks=2).refused("pipeline_parallel_degree", "samples")


def test_a_chat_is_asked_with_the_generation_prompt_and_its_answer_goes_to_the_reward(tiny):
    question, answer = {"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "It is 2."}
    keys = KEYS | {"rewards": "llmft.rewards:final_number"}
    llmft(
        "train", write_recipe(tiny(), rows=[{"messages": [question, answer]}], objective=keys, max_duration="1ba")
    ).ok()
    asked = AutoTokenizer.from_pretrained(tiny()).apply_chat_template([question], add_generation_prompt=True)
    assert read_samples("run")[0][0]["prompt_ids"] == asked["input_ids"]


@pytest.mark.parametrize("objective", [KEYS, {"name": "kto"}], ids=["grpo", "kto"])
def test_verify_covers_it(tiny, objective):
    assert "PASS" in llmft("verify", write_recipe(tiny(), objective=objective)).ok().stdout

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
    assert_same_samples,
    initial_weights,
    plain_model,
    plain_training,
    text_rows,
    write_recipe,
)
from tests.support.running import llmft, read_metrics, read_samples

GROUP = 4
ENDS = [1, 3]  # the EOS, and the end of a turn in the template
ROWS = [{"prompt": row["prompt"], "divisor": 2 + index % 3} for index, row in enumerate(text_rows())]
REWARDS = """
import asyncio, random, time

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

def random_reward(completions):
    return [random.SystemRandom().random() for _ in completions]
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
            losses.append(-advantage * (now - now.detach()).exp() + 0.3 * (torch.exp(then - now) - (then - now) - 1))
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
        [5, *map(statistics.mean, (totals, remainders, [line["completion_ids"][-1] not in ENDS for line in first]))]
    )

    greedy = []
    for row in ROWS:
        ids = tokenizer(row["prompt"], return_tensors="pt").input_ids
        answer = model.generate(ids, max_new_tokens=12, eos_token_id=ENDS)[0, ids.shape[1] :].tolist()
        greedy.append(sum(answer) % row["divisor"] + 0.1 * len(tokenizer.decode(answer, skip_special_tokens=True)))
    assert read_metrics("whole", "eval_reward")[-1]["eval_reward"] == pytest.approx(statistics.mean(greedy))
    llmft("eval", "whole").refused("mine:remainder is code")

    llmft("train", recipe, "max_duration=2ba", "save_interval=1ba", "eval_loader=null", ranks=2).ok()
    Path("run/ep0-ba2/manifest.json").unlink()
    llmft("train", recipe, FSDP, ranks=3).ok()
    assert_same_samples("run", "whole")
    assert_same_grpo(Trajectory.of_run(), expected)
    assert f"{statistics.mean(greedy):.4f}" in llmft("eval", recipe).ok().stdout


TWICE = {"num_iterations": 2}
VARIANTS = {
    "default": {"beta": 0.3},
    "dapo": TWICE | {"epsilon": 0.1, "epsilon_high": 0.28, "mask_truncated_completions": True, "top_p": 0.8},
    "dr_grpo": TWICE | {"loss_type": "dr_grpo", "scale_rewards": False, "beta": 0.3},
    "cispo": TWICE | {"loss_type": "cispo", "epsilon_high": 1.2, "scale_rewards": "batch"},
    "gspo": TWICE | {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05, "beta": 0.3},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_agrees_with_trl_on_the_same_samples_on_one_rank_and_two(tiny, monkeypatch, variant):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model = tiny(eos_token_id=list(range(1, 20)))  # so that about half of the samples end by themselves
    keys = VARIANTS[variant]
    rate = LR / 10
    objective = KEYS | {"beta": 0} | keys
    recipe = write_recipe(model, None, ROWS[:10], objective=objective, optimizer={"lr": rate, "eps": EPS})
    llmft("train", recipe, "max_duration=4ba").ok()
    steps = iter(read_samples("run"))

    def rollout(prompts, trainer):
        lines = next(steps)
        columns = {key: [line[key] for line in lines] for key in ("prompt_ids", "completion_ids", "reward")}
        return columns | {"logprobs": [line["log_probs"] for line in lines]}

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    config = GRPOConfig(
        "trl",
        max_steps=4,
        per_device_train_batch_size=5 * GROUP,
        num_generations=GROUP,
        max_completion_length=KEYS["max_new_tokens"],
        logging_steps=1,
        learning_rate=rate,
        lr_scheduler_type="constant",
        adam_epsilon=EPS,
        max_grad_norm=0.5,
        temperature=0.8,
        use_bias_correction_kl=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        **keys,
    )
    trainer = GRPOTrainer(
        plain_model(model),
        lambda reward, **others: reward,
        config,
        train_dataset=Dataset.from_list(ROWS),
        processing_class=AutoTokenizer.from_pretrained(model),
        rollout_func=rollout,
    )
    trainer.train()
    clip_key = "cispo_clip_ratio" if variant == "cispo" else "clip_ratio/region_mean"
    names = {"loss": "loss", "grad_norm": "grad_norm"} | ({"kl": "kl"} if "beta" in keys else {})
    if variant != "gspo":  # there TRL counts samples, and llmft their tokens
        names["clip_share"] = clip_key
    logged = read_metrics("run")
    for ours, theirs in zip(logged, trainer.state.log_history[:4], strict=True):
        assert [ours[key] for key in names] == pytest.approx(
            [theirs[key] for key in names.values()], rel=1e-4, abs=1e-6
        )
    assert (logged[1]["clip_share"] > 0) == ("num_iterations" in keys) and 0 < logged[0]["cut_off_share"] < 1

    llmft("train", recipe, "max_duration=4ba", FSDP, "save_folder=split", ranks=2).ok()
    assert_same_samples("split", "run")
    assert_same_grpo(Trajectory.of_run("split"), Trajectory.of_run())


def test_a_resume_between_two_updates_takes_the_same_rollout(tiny):
    keys = KEYS | {"rewards": "mine:random_reward", "num_iterations": 3}
    recipe = write_recipe(tiny(), LORA, ROWS[:8], objective=keys, max_duration="1ep", autoresume=True)
    llmft("train", recipe, "save_interval=1ba").ok()
    whole = Trajectory.of_run()
    assert [line["examples"] for line in read_metrics("run")] == [5, 5, 5, 3, 3, 3]
    assert [lines[0]["step"] for lines in read_samples("run")] == [1, 4]
    for name in ("ep0-ba5", "ep1-ba6"):
        Path(f"run/{name}/manifest.json").unlink()
    assert "ep0-ba4" in llmft("train", recipe).ok().stdout
    resumed = Trajectory.of_run()
    assert (resumed.losses, resumed.norms) == (whole.losses, whole.norms)
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)


def test_groups_without_signal_give_way_to_further_prompts(tiny):
    rows = [row | {"divisor": 1 if index % 2 else 50} for index, row in enumerate(ROWS)]
    keys = KEYS | {"rewards": "mine:remainder", "skip_no_signal": True, "max_new_tokens": 3}
    recipe = write_recipe(tiny(), LORA, rows, objective=keys, autoresume=True)
    llmft("train", recipe, "save_folder=whole").ok()
    for lines, metrics, size in zip(read_samples("whole"), read_metrics("whole"), (5, 5, 3), strict=True):
        numbers = [int(line["row"].rpartition(" ")[2]) for line in lines[::GROUP]]
        assert len(set(numbers)) == size and all(number % 2 for number in numbers)
        assert metrics["no_signal_share"] == 0 and metrics["skipped_groups"] >= 1
        assert metrics["reward_before_skipping"] < metrics["reward"]
    llmft("train", recipe, "max_duration=1ba").ok()
    llmft("train", recipe, ranks=2).ok()
    assert_same_samples("run", "whole")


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
    assert_same_samples("run/sampling", "alone")
    assert_same_grpo(Trajectory.of_run("run/sampling"), Trajectory.of_run("alone"))
    llmft("train", recipe, TP, "save_folder=split", ranks=2).ok()
    assert_same_samples("split/sampling", "alone")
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

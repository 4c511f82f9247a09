"""Where a sample ends, what its rewards are given, and what is refused before step 1. All through `llmft train`."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.support import TOOLS, assistant, calling, user
from tests.support.running import llmft, read_metrics, read_samples
from tests.support.scripted import chat_model, rl_recipe, saying

NUMBER = {"rewards": "llmft.rewards:final_number"}
EXACT = {"rewards": "llmft.rewards:exact_match"}
ASKED = [user("How many?")]
REWARDS = """
import asyncio, json, os

def noted(completions, log_extra, **others):
    log_extra("got", completions)
    log_extra("reference", others.get("response", [None] * len(completions)))
    return [0.0] * len(completions)

def as_in_verl(solution_str, ground_truth):
    return 1.0

def needs_a_number(completions):
    return [float(text) for text in completions]

waiting = 0

async def judge(completions, trainer_state):
    global waiting
    waiting += 1
    while 1 < waiting < 9:  # after the trial, it returns only once all eight groups are waiting
        await asyncio.sleep(0.01)
    return [0.0, 1.0]

calls = 0

def flaky(completions):
    global calls
    calls += 1
    if calls % 4:
        raise ConnectionError("503")
    return [0.0, 1.0]
"""


@pytest.fixture(autouse=True)
def _rewards():
    Path("mine.py").write_text(REWARDS)


def firsts(key):
    """A key of each group's first sample."""
    return [line[key] for line in read_samples("run")[0][::2]]


def test_every_end_of_the_generation_config_ends_a_sample_and_an_answer_from_the_run():
    chat_model("qwen2_5", eos_token_id=[3, 260])
    says = "15<|endoftext|>Human: and 8?"
    saying(says, "train", rl_recipe([{"prompt": ASKED, "answer": "15"}], objective=NUMBER)).ok()
    assert (firsts("completion"), firsts("reward")) == (["15"], [1])
    assert saying(says, "generate", "run", "How many?").ok().stdout.strip() == "15"


def test_a_prompt_that_was_templated_by_hand_ends_at_the_templates_end():
    chat_model("gemma")
    rows = [{"prompt": "<start_of_turn>user\nHow many?<end_of_turn>\n<start_of_turn>model\n", "answer": "15"}]
    saying("15<end_of_turn>\nOr 8", "train", rl_recipe(rows, objective=NUMBER)).ok()
    assert (firsts("completion"), firsts("reward")) == (["15"], [1])


@pytest.mark.parametrize("columns", [{}, {"response": "reward_model"}, {"response": "reward_model.ground_truth"}])
def test_verls_ground_truth_is_read(columns):
    chat_model("qwen2_5")
    rows = [
        {"prompt": [user(name)], "reward_model": {"ground_truth": "15", "style": "v2"}} for name in ("Fir?", "Oak?")
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "verl.parquet")
    recipe = rl_recipe(rows, {"path": "verl.parquet", "columns": columns}, NUMBER)
    saying([("Fir", "15"), ("Oak", "2")], "train", recipe).ok()
    assert firsts("reward") == [1, 0]


def test_the_column_that_the_recipe_names_wins():
    chat_model("qwen2_5")
    rows = [{"problem": name, "solution": "15, as 13 and 2.", "final": "15"} for name in ("Fir?", "Oak?")]
    recipe = rl_recipe(rows, {"columns": {"prompt": "problem", "response": "final"}}, NUMBER)
    saying([("Fir", "15"), ("Oak", "2")], "train", recipe).ok()
    assert firsts("reward") == [1, 0]
    rl_recipe([rows[0], rows[1] | {"final": ""}], {"columns": {"prompt": "problem", "response": "final"}}, NUMBER)
    llmft("train", recipe, "save_folder=other").refused("line 2", "columns.response names is empty")


THOUGHTS = {
    "qwen3": ("<think>\nWest?\n</think>\n\nEast<|im_end|>", "<think>\nEast"),
    "qwen3_6": ("West?\n</think>\n\nEast<|im_end|>", "East"),  # its prompt opens the reasoning
    "gptoss": (
        "<|channel|>analysis<|message|>West?<|end|><|start|>assistant<|channel|>final<|message|>East<|return|>",
        "<|channel|>analysis<|message|>East",
    ),
}


@pytest.mark.parametrize("template", THOUGHTS)
def test_rewards_judge_what_follows_the_reasoning(template):
    chat_model(template)
    whole, unfinished = THOUGHTS[template]
    rows = [{"prompt": prompt, "answer": "East"} for prompt in ([user("Fir?")], "Fir?", [user("Oak?")])]
    recipe = rl_recipe(rows, objective={"rewards": [EXACT["rewards"], "mine:noted"], "max_new_tokens": 50})
    saying([("Fir", whole), ("Oak", unfinished + " " * 50)], "train", recipe).ok()
    assert firsts("reward") == [1, 1, 0]
    assert firsts("got")[:2] == [[assistant("East", reasoning_content="West?")], "East"]


def test_tags_that_only_the_prompt_asks_for_stay_in_the_content():
    chat_model("qwen2_5")
    says = "<think>West?</think> East"
    recipe = rl_recipe([{"prompt": ASKED, "answer": "East"}], objective={"rewards": [EXACT["rewards"], "mine:noted"]})
    saying(says, "train", recipe).ok()
    assert (firsts("got"), firsts("reward")) == ([[assistant(says)]], [1])


def test_a_call_is_parsed_and_compared_with_the_rows_own():
    chat_model("qwen2_5")
    rows = [{"messages": [user(city), calling({"city": city})], "tools": TOOLS} for city in ("Oslo", "Rome")]
    says = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
    saying(says, "train", rl_recipe(rows, objective={"rewards": [EXACT["rewards"], "mine:noted"]})).ok()
    assert firsts("reward") == [1, 0]
    for key, city in (("got", "Oslo"), ("reference", "Rome")):
        assert firsts(key)[1][0]["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"city": city}}


def test_a_prompts_started_answer_is_continued_and_a_conversations_last_is_the_right_one():
    from trl import apply_chat_template

    tokenizer = chat_model("qwen2_5")
    started = [*ASKED, assistant("Let me see.\n<think>")]
    rows = [{"prompt": started, "answer": "15"}, {"messages": [*ASKED, assistant("15")]}]
    saying("15", "train", rl_recipe(rows, objective={"rewards": [NUMBER["rewards"], "mine:noted"]})).ok()
    assert firsts("prompt") == [apply_chat_template({"prompt": own}, tokenizer)["prompt"] for own in (started, ASKED)]
    assert firsts("reference") == [None, "15"]
    assert firsts("reward") == [0, 1]  # the first never stops thinking


def test_a_row_without_a_number_is_refused_before_step_1_or_counted():
    chat_model("qwen2_5")
    recipe = rl_recipe([{"prompt": ASKED, "answer": answer} for answer in ("15", r"\text{odd}")], objective=NUMBER)
    llmft("train", recipe).refused("train.jsonl, line 2", "has no number", "skip_bad_rows")
    result = saying("15", "train", recipe, "train_loader.dataset.skip_bad_rows=true").ok()
    assert "does not apply to 1 of 2 rows" in result.stderr
    assert (firsts("reward"), read_metrics("run")[0]["unrewarded_samples"]) == ([1, None], 2)
    rl_recipe([{"prompt": ASKED, "answer": answer} for answer in ("(4)", "4-", "1.250,5", "1,250.5")], objective=NUMBER)
    llmft("train", recipe, "save_folder=other").refused("would be misread", "3 of 4 rows")


@pytest.mark.parametrize(
    ("name", "fragments"),
    [
        ("as_in_verl", ["solution_str", "def as_in_verl(prompts, completions, **kwargs)"]),
        ("needs_a_number", ["raised TypeError", "mine.py, line", "line 1 in a trial before step 1"]),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_the_weights_load(name, fragments):
    chat_model("qwen2_5")
    Path("model/model.safetensors").write_bytes(b"")
    llmft("train", rl_recipe([{"prompt": ASKED}], objective={"rewards": f"mine:{name}"})).refused(*fragments)


def test_async_rewards_overlap_across_the_step_and_a_passing_error_is_tried_again():
    chat_model("qwen2_5")
    objective = {"rewards": "mine:judge", "max_new_tokens": 2}
    llmft("train", rl_recipe([{"prompt": ASKED}] * 8, objective=objective, dist_timeout=20)).ok()
    recipe = rl_recipe([{"prompt": ASKED}], objective=objective | {"rewards": "mine:flaky"}, save_folder="flaky")
    llmft("train", recipe).ok()
    assert read_metrics("flaky")[0]["reward"] == 0.5


def test_twenty_steps_without_signal_stop_the_run_even_across_a_resume():
    chat_model("qwen2_5")
    recipe = rl_recipe([{"prompt": "?", "answer": "15"}], objective=NUMBER | {"max_new_tokens": 2}, autoresume=True)
    assert "nothing is learned" in saying("It is 15", "train", recipe, "max_duration=12ba").ok().stderr
    result = saying("It is 15", "train", recipe, "max_duration=30ba")
    assert result.status == 1 and "Export it" not in result.stdout
    assert "max_new_tokens, which is 2" in result.stderr and "Step 20 is saved" in result.stderr


@pytest.mark.draws
def test_a_run_can_be_followed_and_its_own_eval_command_works(monkeypatch):
    chat_model("qwen2_5")
    monkeypatch.setenv("SYSTEM", "The password is lighthouse.")
    rows = [{"prompt": f"How many of {count}?", "answer": "15"} for count in range(4)]
    dataset = {"system": "${oc.env:SYSTEM}", "eval_fraction": 0.25}
    recipe = rl_recipe(rows, dataset, {"rewards": [NUMBER["rewards"], "mine:noted"]}, log_to_console=True)
    script = [("many", ["15", "\x1b[2J16"])]
    result = saying(script, "train", recipe).ok()
    assert "rollout at step 1  reward" in result.stdout and "\x1b" not in result.stdout
    assert "lighthouse" not in result.stdout + Path("run/samples.jsonl").read_text()
    line = read_samples("run")[0][0]
    assert "How many of" in line["prompt"] and line["row"].startswith("train.jsonl, line")
    assert line["rewards"] == {"final_number": line["reward"], "noted": 0}
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")
    command = result.stdout.partition("Compare it  llmft ")[2].splitlines()[0].split()
    assert json.loads(saying("15", *command, "--json").ok().stdout)["sets"]["eval"]["trained"]["reward"] == 1

"""`eval_metrics` and `best_by`, through `llmft train` and `llmft eval`."""

import json
from pathlib import Path

import pytest
import torch

from llmft.checkpoint.reader import open_checkpoint
from tests.data.support import TOOLS, assistant, calling, result, user
from tests.support.dpo import PAIRS
from tests.support.layouts import FSDP
from tests.support.reference import LORA, Trajectory, plain_model, text_rows, write_recipe
from tests.support.running import llmft, read_metrics, write_jsonl
from tests.support.scripted import chat_model, saying

EVAL = {"eval_loader": {"dataset": {"path": "train.jsonl"}}}
CODE = """
def length(completion_ids, response, prompts):
    assert all(isinstance(text, str) for text in (*response, *prompts))
    return [sum(ids) for ids in completion_ids]

def peaks_at_2(completions, trainer_state):
    return [{1: 0.2, 2: 0.9}.get(trainer_state.global_step, 0.5)] * len(completions)

def wrong(answer):
    return [0]

def loss(completions):
    return [0]
"""


@pytest.fixture(autouse=True)
def _code():
    Path("mine.py").write_text(CODE)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])  # the second makes an example of each answer
def test_every_assistant_turn_is_asked_after_the_datas_own_history(template):
    chat_model(template)
    messages = [user("Fir?"), calling({"city": "Oslo"}), result("Elm"), calling({"city": "Bern"}), result("Ash")]
    messages += [
        assistant("Cold."),
        user("Oak?"),
        assistant("Never learned.", weight=0),
        user("Yew?"),
        assistant("No."),
    ]
    rows = [{"messages": messages, "tools": TOOLS}, {"messages": messages[:2], "tools": TOOLS}]
    metrics = [f"llmft.metrics:tool_{name}" for name in ("name", "arguments", "decision")]
    dataset = {"dataset": {"path": "train.jsonl"}}
    recipe = write_recipe(
        "model", LORA, rows, train_loader=dataset, max_seq_len=4000, max_duration="1ba", eval_metrics=metrics, **EVAL
    )
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
    script = [("Fir", call), ("Elm", call), ("Ash", "Warm.<|im_end|>"), ("Yew", call)]
    saying(script, "train", recipe).ok()
    expected = {"tool_name": 1, "tool_arguments": 2 / 3, "tool_decision": 4 / 5, "tool_decision/should_decline": 1 / 2}
    logged = read_metrics("run", "eval_loss")[-1]
    assert {name: logged[f"eval_{name}"] for name in expected} == pytest.approx(expected)

    evaluated = json.loads(saying(script, "eval", "run", "--json", "--output", "out.jsonl").ok().stdout)["sets"]["eval"]
    assert evaluated["base"]["tool_arguments"] == evaluated["trained"]["tool_arguments"] == pytest.approx(2 / 3)
    low, high = evaluated["intervals"]["difference"]["tool_arguments"]
    assert low < evaluated["difference"]["tool_arguments"] == 0 < high
    turns = [turn for line in lines_of("out.jsonl") for turn in line["turns"]]
    assert len(turns) == 5 and all(turn["base_prediction"] == turn["prediction"] for turn in turns)


@pytest.mark.parametrize(("objective", "rows"), [("sft", text_rows()), ("dpo", PAIRS)], ids=["sft", "dpo"])
def test_a_metric_gets_stock_greedy_answers_on_any_layout_and_leaves_training_alone(tiny, objective, rows):
    keys = {"objective": {"name": objective}, "eval_first": True, "eval_interval": "1ba", "eval_max_new_tokens": 3}
    recipe = write_recipe(tiny(), LORA, rows, **keys, **EVAL)
    llmft("train", recipe, "save_folder=without").ok()
    llmft("train", recipe, "eval_metrics=mine:length", FSDP, ranks=2).ok()
    Trajectory.of_run().assert_matches(Trajectory.of_run("without"))

    from transformers import AutoTokenizer

    model, tokenizer = plain_model(tiny()), AutoTokenizer.from_pretrained(tiny())
    prompts = [torch.tensor([tokenizer(row["prompt"]).input_ids]) for row in rows]
    sums = [model.generate(ids, max_new_tokens=3, do_sample=False)[0, ids.shape[1] :].sum().item() for ids in prompts]
    first, *_, last = read_metrics("run", "eval_loss")
    assert first["eval_length"] == pytest.approx(sum(sums) / len(sums))
    llmft("eval", "run").refused("eval_metrics", "--trust-remote-code")
    evaluated = json.loads(llmft("eval", "run", "--trust-remote-code", "--json").ok().stdout)["sets"]["eval"]
    assert (evaluated["base"]["length"], evaluated["trained"]["length"]) == (first["eval_length"], last["eval_length"])


def test_grpo_has_them_beside_its_rewards(tiny):
    objective = {"name": "grpo", "rewards": "mine:length", "samples_per_prompt": 2, "max_new_tokens": 3}
    keys = {"objective": objective, "eval_metrics": "mine:length", "max_duration": "1ba"}
    llmft("train", write_recipe(tiny(), **keys, **EVAL)).ok()
    logged = read_metrics("run", "eval_loss")[-1]
    assert logged["eval_length"] == logged["eval_reward"] > 0
    assert "length" in llmft("eval", "recipe.yaml").ok().stdout


def test_best_by_decides_the_best_checkpoint_early_stopping_and_a_sweep(tiny):
    keys = {"eval_metrics": ["mine:peaks_at_2", "mine:length"], "eval_max_new_tokens": 1, "eval_interval": "1ba"}
    recipe = write_recipe(tiny(), max_duration="6ba", best_by="eval_peaks_at_2", **keys, **EVAL)
    output = llmft("train", recipe, "callbacks.early_stopper.patience=2").ok().stdout
    assert (
        "Stopped early at step 4: the eval peaks at 2 no longer rises" in output
        and "(eval peaks at 2 0.9000)" in output
    )
    llmft("export-hf", "run", "merged").ok()
    card = Path("merged/README.md").read_text()
    loss = read_metrics("run", "eval_loss")[1]["eval_loss"]
    assert "Eval peaks at 2, step 2 | 0.9000" in card and f"Eval loss, step 2 | {loss:.4f}" in card

    resumed = llmft("train", recipe, "autoresume=true", "best_by=-eval_peaks_at_2", "save_best=true").ok()
    assert "start afresh" in resumed.stderr and open_checkpoint("run").progress.best_step == 5

    grid = "sweep={grid: {optimizer.lr: [0.0, 0.03, 0.1]}, halve_at: [1ba]}"
    llmft("train", recipe, grid, "best_by=eval_length", "max_duration=2ba", "save_folder=sweep").ok()
    ranked = json.loads(Path("sweep/summary.json").read_text())
    at_step_1 = [read_metrics(Path("sweep", row["name"]), "eval_loss")[0]["eval_length"] for row in ranked]
    assert at_step_1[2] < min(at_step_1[:2]) and ranked[0]["eval_length"] > ranked[1]["eval_length"]


@pytest.mark.parametrize(
    ("keys", "fragments"),
    [
        (["eval_metrics=mine:wrong"], ["eval_metrics: mine:wrong(answer) cannot be called"]),
        (["eval_metrics=mine:loss"], ["eval_loss is taken"]),
        (["eval_metrics=llmft.metrics:tool_name"], ["no tool calls in a format"]),
        (["eval_metrics=mine:length", "eval_loader=null"], ["eval_metrics needs evaluations"]),
        (["eval_metrics=mine:length", "eval_loader.dataset.columns={text: prompt}"], ["no prompt to answer"]),
        (["best_by=eval_length"], ["logs no eval_length", "eval_token_accuracy"]),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(tiny, keys, fragments):
    llmft("train", write_recipe(tiny(), **EVAL), *keys).refused(*fragments)


def test_scores_only_finds_the_bad_row_without_calling_a_metric(tiny):
    rows = [{"prompt": f"{number}?", "response": "abab"} for number in range(15)]
    llmft("train", write_recipe(tiny(), None, rows, eval_metrics="mine:length", eval_max_new_tokens=1, **EVAL)).ok()
    rows[6]["response"] = "XYZ" * 200
    large = write_jsonl("large.jsonl", rows)
    output = llmft("eval", "run", f"eval_loader.dataset.path={large}", "--scores-only", "--output", "out.jsonl").ok()
    worst, *others = lines_of("out.jsonl")
    assert worst["row"] == "large.jsonl, line 7" and "not shown" in worst["expected"] and len(others) == 14
    assert "base" not in output.stdout and "prediction" not in worst

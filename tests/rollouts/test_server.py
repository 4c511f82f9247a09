"""Sampling from a server. vLLM needs a GPU, so these use a stand-in that has its protocol and a real model."""

import json
import time
from pathlib import Path

import pytest
import torch

from tests.support.layouts import FSDP, TP
from tests.support.reference import (
    LORA,
    Trajectory,
    assert_same_grpo,
    initial_weights,
    plain_model,
    plain_training,
    text_rows,
    write_recipe,
)
from tests.support.running import llmft, read_metrics, read_samples
from tests.support.scripted import chat_model, line_of, plain_log_probs, rl_recipe
from tests.support.vllm_stand_in import serving

KEYS = {
    "name": "grpo",
    "rewards": "tests.support.faulty_code:reward",
    "samples_per_prompt": 3,
    "max_new_tokens": 4,
    "temperature": 0.7,
}


def recipe_for(model, server, lora=LORA, staleness=1, **keys):
    objective = KEYS | {"server": {"url": server.url, "max_staleness": staleness}}
    return write_recipe(model, lora, text_rows(), objective=objective, **keys)


def test_stale_samples_are_corrected_by_their_ratio_on_any_ranks(tiny):
    with serving(tiny()) as server:
        recipe = recipe_for(tiny(), server)
        start = initial_weights(recipe, "objective.server=null")
        llmft("train", recipe).ok()
        loaded = [name for kind, name, _ in server.events if kind == "load"]
        assert len(set(loaded)) == len(loaded) == 2 and not server.adapters
        llmft("train", recipe, FSDP, TP, "save_folder=split", ranks=4).ok()
    steps = iter(read_samples("run"))

    def loss_of(model, *_):
        losses = []
        for line in next(steps):
            ratios = (plain_log_probs(model, line, 0.7) - torch.tensor(line["log_probs"])).exp()
            losses.append(-torch.min(ratios * line["advantage"], ratios.clamp(0.8, 1.2) * line["advantage"]))
        return torch.cat(losses).mean()

    expected = plain_training(plain_model(tiny(), LORA, start), tiny(), loss_of)
    assert_same_grpo(Trajectory.of_run(), expected)
    assert_same_grpo(Trajectory.of_run("split"), expected)
    metrics = read_metrics("run")
    assert [line["staleness"] for line in metrics] == [0, 1, 1]
    assert max(line["server_gap"] for line in metrics) < 1e-5 and metrics[1]["clip_share"] > 0
    assert not list(Path("run").glob(".llmft-scratch-*"))


def test_the_next_rollout_is_sampled_while_a_step_is_under_way(tiny):
    """The first step's reward returns only once the server has been asked for the second step's samples."""
    Path("mine.py").write_text(
        "import os, time\ndef patient(completions, prompts):\n"
        "    while os.path.exists('sampling') and not os.path.exists('ahead'):\n        time.sleep(0.01)\n"
        "    return list(range(len(completions)))\n"
    )
    with serving(tiny()) as server:
        asked = []

        def note():
            asked.append(None)
            Path("ahead" if len(asked) > 5 else "sampling").touch()

        server.before_completion = note
        overrides = ["objective.rewards=mine:patient", "objective.num_iterations=2", "objective.server.max_staleness=2"]
        llmft("train", recipe_for(tiny(), server, dist_timeout=30, max_duration="6ba"), *overrides).ok()
    assert [line["staleness"] for line in read_metrics("run")] == [0, 0, 2, 2, 2, 2]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("other base", "other weights"),
        ("has_raw_log_probs", "processed_logprobs"),
        ("ignores_adapters", "does not use it"),
    ],
)
def test_a_server_with_other_weights_stops_the_run_before_it_learns_from_them(tiny, fault, message):
    with serving(tiny(initializer_range=0.2) if fault == "other base" else tiny()) as server:
        setattr(server, fault, True)
        result = llmft("train", recipe_for(tiny(), server, staleness=0), "optimizer.lr=5e-4")
    assert result.status == 1 and message in result.stderr and "Traceback" not in result.stderr
    assert ("Step 1 is saved" if fault == "ignores_adapters" else "Nothing was saved") in result.stderr


def test_a_server_that_is_down_is_waited_for_and_then_the_run_saves(tiny):
    with serving(tiny()) as server:
        restarted_at = []

        def restart_in_step_2_and_die_in_step_3():
            step = len({name for kind, name, _ in server.events if kind == "load"})
            if step == 2 and not restarted_at:
                restarted_at.append(time.monotonic())
                server.adapters.clear()
            if step == 3 or (step == 2 and time.monotonic() < restarted_at[0] + 0.5):
                raise ConnectionError

        server.before_completion = restart_in_step_2_and_die_in_step_3
        recipe = recipe_for(tiny(), server, staleness=0, dist_timeout=4, autoresume=True)
        result = llmft("train", recipe)
        assert result.status == 1 and "Step 2 is saved" in result.stderr
        assert "waiting up to 4 seconds" in result.stderr and "has not answered for 4 seconds" in result.stderr
        server.before_completion = lambda: None
        llmft("train", recipe).ok()
        assert len(read_metrics("run")) == 3 and not server.adapters
    llmft("train", recipe, "save_folder=later", "dist_timeout=0.5").refused("has not answered", "vllm serve")


def test_an_agent_samples_its_turns_there():
    tokenizer = chat_model("qwen2_5")
    Path("mine.py").write_text('def clock() -> str:\n    """Tells the hour."""\n    return "It is 11."\n')
    call = f"<tool_call>\n{json.dumps({'name': 'clock', 'arguments': {}})}\n</tool_call><|im_end|>"
    script = [("Hour?", call), ("It is 11.", ["11<|im_end|>", "12<|im_end|>"])]
    with serving("model") as server:
        server.script = lambda ids, seed: tokenizer.encode(line_of(script, tokenizer.decode(ids), seed))[1:]
        objective = {"tools": "mine:clock", "rewards": "llmft.rewards:final_number", "server": {"url": server.url}}
        llmft("train", rl_recipe([{"prompt": "Hour?", "answer": 11}], objective=objective)).ok()
    (metrics,) = read_metrics("run")
    assert (metrics["turns"], metrics["tool_calls"]) == (2, 2) and metrics["server_gap"] < 1e-5


def test_what_a_server_cannot_do_is_refused(tiny):
    with serving(tiny()) as server:
        llmft("train", recipe_for(tiny(), server, lora=None)).refused("only plain LoRA")
        llmft("train", recipe_for(tiny(), server), "objective.top_p=0.9").refused("top_p must be 1")

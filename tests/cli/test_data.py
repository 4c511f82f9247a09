import json

import pytest

from tests.support.models import tiny_tokenizer
from tests.support.reference import write_recipe
from tests.support.running import llmft, write_jsonl, write_yaml


@pytest.fixture
def recipe():
    """Its model folder has a tokenizer and no weights."""
    tiny_tokenizer().save_pretrained("base")
    loader = {"dataset": {"path": "rows.jsonl", "chat": False}, "num_workers": 2}
    return write_yaml("recipe.yaml", {"model": {"pretrained_model_name_or_path": "base"}, "train_loader": loader})


def line_for(prompt, response):
    tokenizer = tiny_tokenizer()
    start, answer = tokenizer(prompt)["input_ids"], [*tokenizer(response)["input_ids"][1:], 1]
    return {"input_ids": start + answer, "labels": [-100] * len(start) + answer}


def test_json_is_the_kept_examples_in_file_order_and_nothing_else(recipe):
    pairs = [("b", "B"), ("left", ""), ("a", "AA")]
    write_jsonl("rows.jsonl", [{"prompt": prompt, "response": response} for prompt, response in pairs])
    result = llmft("data", recipe, "--json").ok()
    assert list(map(json.loads, result.stdout.splitlines())) == [line_for("b", "B"), line_for("a", "AA")]
    assert "1 empty" in result.stderr
    assert "num_workers" in result.stderr


def test_json_for_pairs(recipe):
    write_jsonl("rows.jsonl", [{"prompt": "Q", "chosen": "yes", "rejected": "no"}])
    result = llmft("data", recipe, "objective.name=dpo", "--json").ok()
    assert json.loads(result.stdout) == {"chosen": line_for("Q", "yes"), "rejected": line_for("Q", "no")}


def test_the_report(recipe):
    write_jsonl("rows.jsonl", [{"prompt": "Q", "response": "A" * length} for length in range(1, 11)])
    overrides = [
        "global_train_batch_size=4",
        "max_duration=2ep",
        "max_seq_len=12",
        "train_loader.dataset.overlong=truncate",
    ]
    report = llmft("data", recipe, *overrides).ok().stdout
    assert "<s>Q[[A</s>]]" in report
    assert "shortest 4, median 8, longest 12" in report
    assert sum(int(line.split()[-1]) for line in report.splitlines() if "#" in line) == 10
    assert "10 kept, 1 truncated, 0 empty, 0 dropped, 0 skipped" in report
    assert "steps: 6 for 2ep" in report


@pytest.mark.parametrize("is_coloured", [False, True])
def test_text_from_the_data_is_only_text(recipe, is_coloured, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_coloured)))
    write_jsonl("rows.jsonl", [{"prompt": "[red]a[/bold] :smile:", "response": "\x1b[2J\x07b", "\x1b[2J": 1}])
    result = llmft("data", recipe).ok()
    assert "[red]a[/bold] :smile:" in result.stdout
    assert "[[\\x1b[2J\\x07b</s>]]" in result.stdout
    assert "\x1b[2J" not in result.stdout + result.stderr
    assert ("\x1b[" in result.stdout) == is_coloured


def test_a_bad_row_is_one_short_message(recipe):
    write_jsonl("rows.jsonl", [{"question": "Q", "answer": "A"}])
    result = llmft("data", recipe, "--json").refused("rows.jsonl, line 1", "{prompt: question, response: answer}")
    assert not result.stdout


def test_a_mixture_shows_each_sources_example_shares_and_repeats(tiny):
    write_jsonl("short.jsonl", [{"prompt": "s", "response": "a"}] * 2)
    write_jsonl("long.jsonl", [{"prompt": "l", "response": "b" * 17}] * 6)
    mix = [{"path": "short.jsonl", "weight": 3}, {"path": "long.jsonl", "weight": 1}]
    write_recipe(tiny(), train_loader={"dataset": {"mix": mix}}, max_duration="2ep")
    report = llmft("data", "recipe.yaml").ok().stdout
    assert "Example 1 of 6 in long" in report
    assert "short: 75.0% of examples, 25.0% of target tokens; its 2 examples are each seen 6.00 times" in report
    assert "long: 25.0% of examples, 75.0% of target tokens; its 6 examples are each seen 0.67 times" in report

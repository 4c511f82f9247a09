"""What a row becomes when the recipe says next to nothing: the right thing, or a refusal that names the key."""

import random
import re
from pathlib import Path

import pytest

from llmft.errors import DataError
from tests.data.support import (
    DPO,
    TOOLS,
    assistant,
    calling,
    chatml,
    learned,
    prepare,
    result,
    shown,
    targets,
    user,
    with_template,
)
from tests.support.models import tiny_tokenizer
from tests.support.running import write_jsonl

KTO = {"objective": {"name": "kto"}}
ROW = {"prompt": "Q", "response": "A"}


def test_the_template_is_used_where_there_is_one():
    assert learned([ROW], chat=None) == [chatml("user", "Q") + chatml("assistant", "A")]
    assert learned([ROW], tiny_tokenizer(None), chat=None) == learned([ROW], chat=False) == ["<s>Q⟦A</s>⟧"]


@pytest.mark.parametrize(
    "prompt", ["<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "### Instruction:\nQ\n\n### Response:\n"]
)
def test_a_prompt_that_is_templated_already_is_not_templated_again(prompt):
    assert learned([ROW | {"prompt": prompt}], chat=None) == [f"<s>{prompt}⟦A</s>⟧"]


def test_a_system_column_that_has_no_place_is_refused():
    with pytest.raises(DataError, match=r"'system' has a place only in a chat.*chat: false"):
        prepare([ROW | {"system": "S"}], tiny_tokenizer(None), chat=None)


@pytest.mark.parametrize(
    ("row", "used", "left_out"),
    [
        (ROW | {"context": "C"}, chatml("user", "Q\n\nC") + chatml("assistant", "A"), "<s>Q⟦A</s>⟧"),
        ({"text": "Q", "category": "A"}, "<s>Q⟦A</s>⟧", "<s>⟦Q</s>⟧"),
        (ROW | {"image": "cat.png"}, None, "<s>Q⟦A</s>⟧"),
    ],
    ids=["context", "category", "image"],
)
def test_a_column_that_may_matter_is_refused_with_lines_that_work(row, used, left_out):
    with pytest.raises(DataError) as refusal:
        prepare([row], skip_bad_rows=True)
    lines = re.findall(r"`columns: \{(.*?)\}`", str(refusal.value))
    *using, leaving = (dict(pair.split(": ") for pair in line.split(", ")) for line in lines)
    assert learned([row], columns=leaving) == [left_out]
    assert [learned([row], columns=columns)[0] for columns in using] == ([used] if used else [])


def test_metadata_and_a_context_that_the_prompt_quotes_need_no_columns():
    assert learned([{"text": "Q", "url": "u", "id": 1, "meta": {"a": 1}}]) == ["<s>⟦Q</s>⟧"]
    assert learned([{"prompt": "C\nD. Q", "response": "A", "context": "C\nD."}]) == ["<s>C\nD. Q⟦A</s>⟧"]


def test_without_max_seq_len_nothing_is_cut():
    Path("a.md").write_text("word " * 1000)
    assert prepare("a.md").train.longest_sequence == 5002
    assert prepare([ROW | {"response": "a" * 5000}]).train.longest_sequence == 5003


def test_with_max_seq_len_every_learned_answer_is_whole():
    rows = [{"messages": [user(f"q{number}"), assistant("a")]} for number in range(60)]
    rows += [{"messages": [user("q"), assistant("a"), user("q"), assistant("b" * 99)]}]
    rows += [{"messages": [user("q"), assistant("c" * 99)]}]
    train = prepare(rows, max_seq_len=64).train
    assert [targets(text) for text in shown(train)] == [["a<|im_end|>"]] * 61
    assert "61 kept, 1 truncated, 0 empty, 1 dropped" in train.summary()


def test_one_start_tells_all_problems_and_the_length_that_would_do():
    write_jsonl("test.jsonl", [{"question": "Q"}])
    rows = [ROW, {"prompt": ["x"], "response": "A"}, ROW | {"response": "a" * 50}, {"prompt": "Q", "response": {}}]
    keys = {"max_seq_len": 20, "eval_loader": {"dataset": {"path": "test.jsonl"}}}
    with pytest.raises(DataError, match=r"(?s)line 2:.*line 4:.*Set max_seq_len: 53.*test.jsonl"):
        prepare(rows, keys=keys)


def test_an_eval_set_is_formatted_like_training_and_keeps_every_row():
    write_jsonl("test.jsonl", [{"q": "Q", "a": "a" * 99}])
    keys = {"max_seq_len": 64, "eval_loader": {"dataset": {"path": "test.jsonl"}}}
    data = prepare([{"q": "Q", "a": "A"}], keys=keys, chat=None, system="S", columns={"prompt": "q", "response": "a"})
    assert shown(data.evals["eval"]) == [chatml("system", "S") + chatml("user", "Q") + chatml("assistant", "a" * 99)]


@pytest.mark.parametrize("seed", range(5))
def test_no_held_out_prompt_is_trained_on_in_any_source(seed):
    draw = random.Random(seed)
    for name in "ab":
        rows = [{"prompt": f"q{draw.randrange(20)}", "chosen": f"{name}{n}", "rejected": "no"} for n in range(60)]
        write_jsonl(f"{name}.jsonl", rows)
    mix = [{"path": "a.jsonl", "eval_fraction": 0.2}, {"path": "b.jsonl"}]
    data = prepare(None, keys=DPO | {"seed": seed}, mix=mix)
    trained, held = ({text.partition("⟦")[0] for text in shown(own)} for own in (data.train, data.evals["a"]))
    assert held
    assert not trained & held


def test_where_no_prompt_repeats_the_split_is_the_one_by_row():
    rows = [{"prompt": f"q{number}", "response": "A"} for number in range(50)]
    by_prompt, by_row = (prepare(rows, eval_fraction=0.2, hold_out_by=way) for way in ("prompt", "row"))
    assert shown(by_prompt.evals["eval"]) == shown(by_row.evals["eval"])


def test_ms_swifts_rejected_response_stands_for_the_tool_call_too():
    messages = [user("Weather?"), calling({"city": "Oban"}), result("Rain"), assistant("It rains.")]
    row = {"messages": messages, "tools": TOOLS, "rejected_response": "Sunny."}
    chosen, rejected = learned([row], with_template("qwen2_5"), DPO)
    assert chosen.partition("⟦")[0] == rejected.partition("⟦")[0]
    assert ["<tool_call>" in answer for answer in targets(chosen)] == [True, False]
    assert targets(rejected) == ["Sunny.<|im_end|>"]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_an_answer_in_two_messages_is_one_turn(template):
    row = {"messages": [user("Q"), assistant("<think>\nR\n</think>\n\n"), assistant("A")]}
    (text,) = learned([row], with_template(template))
    assert targets(text) == ["<think>\nR\n</think>\n\nA<|im_end|>"]


def test_kto_takes_ones_and_zeros_from_any_column_and_balances_them():
    Path("a.csv").write_text("prompt,response,good\n" + "".join(f"q{n},a,{int(n == 0)}\n" for n in range(12)))
    data = prepare("a.csv", keys=KTO, columns={"label": "good"})
    assert (data.label_counts, data.objective.desirable_weight, data.objective.undesirable_weight) == ((1, 11), 11, 1)
    own = prepare("a.csv", keys={"objective": {"name": "kto", "undesirable_weight": 2}}, columns={"label": "good"})
    assert (own.objective.desirable_weight, own.objective.undesirable_weight) == (1, 2)


def test_kto_refuses_rows_of_one_label():
    with pytest.raises(DataError, match="every row is labelled false"):
        prepare([ROW | {"label": 0}, {"prompt": "R", "response": "B", "label": False}], keys=KTO)


def test_an_eval_set_needs_no_label_column_because_training_has_one():
    write_jsonl("test.jsonl", [{"q": "R", "response": "B"}])
    keys = {"eval_loader": {"dataset": {"path": "test.jsonl"}}}
    data = prepare([{"q": "Q", "response": "A", "good": 1}], keys=keys, columns={"prompt": "q", "label": "good"})
    assert shown(data.evals["eval"]) == ["<s>R⟦B</s>⟧"]

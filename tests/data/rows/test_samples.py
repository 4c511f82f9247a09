import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from llmft.errors import DataError, RecipeError
from tests.data.support import (
    TOOLS,
    assistant,
    calling,
    chatml,
    prepare,
    result,
    shown,
    system,
    told,
    user,
    with_template,
)
from tests.support.models import tiny_tokenizer

CHAT = chatml("user", "Q") + chatml("assistant", "A")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "response": "A", "id": 1}, "<s>Q⟦A</s>⟧"),
        ({"Prompt": "Q", "completion": "A"}, "<s>Q⟦A</s>⟧"),
        ({"text": "QA"}, "<s>⟦QA</s>⟧"),
        ({"messages": [user("Q"), assistant("A")]}, CHAT),
        ({"messages": json.dumps([user("Q"), assistant("A")])}, CHAT),
        ({"messages": [user([{"type": "text", "text": "Q"}]), assistant([{"type": "text", "text": "A"}])]}, CHAT),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "GPT", "value": "A"}]}, CHAT),
        ({"conversations": [user("Q"), assistant("A")], "system": "S"}, chatml("system", "S") + CHAT),
        ({"prompt": [user("Q")], "completion": [assistant("A")]}, CHAT),
        ({"instruction": "Q", "input": "", "output": "A", "text": "all of it"}, CHAT),
        ({"instruction": "Q", "input": "I", "output": "A"}, CHAT.replace("Q", "Q\n\nI")),
        ({"instruction": "Q", "context": "I", "response": "A"}, CHAT.replace("Q", "Q\n\nI")),
    ],
)
def test_each_shape_is_detected(row, expected):
    assert shown(prepare([row]).train) == [expected]


def test_alpaca_without_a_template_gets_the_classic_prompt():
    data = prepare([{"instruction": "Q", "input": "I", "output": "A"}], tiny_tokenizer(None))
    assert shown(data.train)[0].endswith("### Instruction:\nQ\n\n### Input:\nI\n\n### Response:\n⟦A</s>⟧")
    assert told(data, "Stanford Alpaca")


def test_chat_and_system():
    rows = [{"prompt": "Q", "response": "A"}, {"messages": [system("Own"), user("Q"), assistant("A")]}]
    assert shown(prepare(rows, chat=True).train)[0] == CHAT
    assert shown(prepare(rows, system="S").train) == [chatml("system", "S") + CHAT, chatml("system", "Own") + CHAT]
    with pytest.raises(DataError, match=r"has none.*tokenizer\.chat_template"):
        prepare(rows, tiny_tokenizer(None))


def test_the_columns_line_in_the_error_is_the_one_that_works():
    rows = [{"id": 1, "My answer": "A", "question": "Q"}]
    with pytest.raises(DataError, match=r"line 1: .*The columns are: id, My answer, question") as refusal:
        prepare(rows)
    assert '`columns: {prompt: question, response: "My answer"}`' in str(refusal.value)
    columns = {"prompt": "question", "response": "my  ANSWER"}
    assert shown(prepare(rows, columns=columns).train) == ["<s>Q⟦A</s>⟧"]
    assert shown(prepare(rows, preprocessing_fn=columns).train) == ["<s>Q⟦A</s>⟧"]


def test_columns_win_over_a_detected_shape():
    rows = [{"text": "Q", "category": "A", "messages": [user("x"), assistant("y")]}]
    assert shown(prepare(rows, columns={"prompt": "text", "response": "category"}).train) == ["<s>Q⟦A</s>⟧"]


def test_a_mistyped_or_unusable_column_is_refused():
    rows = [{"prompt": "Q", "answer": "A"}, {"prompt": "Q", "answer": "A", "persona": "S"}]
    with pytest.raises(DataError, match=r"no column 'anwser'.*Did you mean 'answer'"):
        prepare(rows, columns={"response": "anwser"})
    with pytest.raises(RecipeError, match="no column 'presona'"):
        prepare(rows, columns={"response": "answer", "system": "presona"})
    with pytest.raises(RecipeError, match="do not belong to one kind of row"):
        prepare(rows, columns={"text": "answer", "prompt": "prompt"})
    data = prepare(rows, columns={"response": "answer", "system": "persona"})
    assert shown(data.train) == [CHAT, chatml("system", "S") + CHAT]


def test_a_table_can_mix_kinds_of_row():
    Path("a.csv").write_text("prompt,response,text\nQ,A,\n,,T\nQ,,\n")
    data = prepare("a.csv")
    assert shown(data.train) == ["<s>Q⟦A</s>⟧", "<s>⟦T</s>⟧"]
    assert data.train.counts.empty == 1
    assert told(data, "several ways")


def test_empty_rows_are_counted():
    blanks = [{"prompt": "Q", "response": value} for value in ("", " \n", None, float("nan"))]
    rows = [*blanks, {}, {"messages": []}, {"messages": [user("Q"), assistant("")]}, {"prompt": "Q", "response": 0}]
    data = prepare(rows)
    assert shown(data.train) == ["<s>Q⟦0</s>⟧"]
    assert "7 empty" in data.train.summary()


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "narrator", "content": "x"}, "has the role 'narrator'"),
        ({"content": "x"}, "has no 'role'"),
        ({"role": "assistant", "text": "x"}, "has no 'content'"),
        (assistant([{"type": "audio_url", "audio_url": "x"}]), "only text and images can be trained on"),
        (assistant("x", weight=0.5), "has the weight '0.5'"),
        (calling("{city: Oslo}"), "should hold JSON"),
        (calling("[1]"), "not a JSON object"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "has no name"),
    ],
)
def test_a_bad_message_is_named(message, cause):
    with pytest.raises(DataError, match=f"line 1: .*message 2 of 'messages'.* {cause}"):
        prepare([{"messages": [user("Q"), message]}])


def calls_in(text):
    return [json.loads(call) for call in re.findall(r"⟦<tool_call>\n(.*?)\n</tool_call>", text)]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("spelling", [json.dumps, dict])
def test_each_rendered_call_parses_back_to_its_source(spelling, suffix):
    calls = [
        {"name": "weather", "arguments": {"city": 'São "Paulo"'}},
        {"name": "add", "arguments": {"terms": [1, 2], "scale": 0.5}},
    ]
    other = {
        "type": "function",
        "function": {"name": "add", "parameters": {"properties": {"terms": {"type": "array"}}}},
    }
    rows = [
        {"messages": [user("Q"), calling(spelling(call["arguments"]), call["name"])], "tools": tools}
        for call, tools in zip(calls, [TOOLS, [other]], strict=True)
    ]
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    tokenizer = with_template("qwen2_5")
    texts = shown(prepare("a.parquet" if suffix == "parquet" else rows, tokenizer).train, tokenizer)
    assert [calls_in(text) for text in texts] == [[call] for call in calls]
    assert not any("null" in text for text in texts)
    assert ["weather" in text for text in texts] == [True, False]


def test_sharegpt_tool_use_gives_the_tokens_of_its_openai_form():
    openai = {"messages": [user("Q"), calling({"city": "Oslo"}), result('{"c": 3}'), assistant("A")], "tools": TOOLS}
    turns = [
        ("human", "Q"),
        ("function_call", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("observation", {"c": 3}),
        ("gpt", "A"),
    ]
    conversations = [{"from": role, "value": value} for role, value in turns]
    sharegpt = {"conversations": conversations, "tools": json.dumps([TOOLS[0]["function"]])}
    tokenizer = with_template("qwen2_5")
    first, second = shown(prepare([openai, sharegpt], tokenizer).train, tokenizer)
    assert first == second
    assert calls_in(first) == [{"name": "weather", "arguments": {"city": "Oslo"}}]

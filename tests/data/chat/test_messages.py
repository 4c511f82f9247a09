"""Conversations as other tools write them give the tokens of the plain form."""

import json

import pytest

from llmft.errors import DataError
from tests.data.support import (
    TOOLS,
    assistant,
    calling,
    learned,
    prepare,
    result,
    system,
    targets,
    told,
    user,
    with_template,
)

QWEN = with_template("qwen2_5")
FUNCTION, OBAN, WICK = TOOLS[0]["function"], {"city": "Oban"}, {"city": "Wick"}
NAMED = {"name": "weather", "description": FUNCTION["description"]}
CALLS = calling(OBAN)["tool_calls"] + calling(WICK)["tool_calls"]
START, END = [system("Be brief."), user("Weather?")], [result("Rain"), result("Sun"), assistant("Mixed.")]
PLAIN = {"messages": [*START, assistant("Looking.", tool_calls=CALLS), *END], "tools": TOOLS}


def call_text(arguments):
    return json.dumps({"name": "weather", "arguments": arguments})


def turns(roles, contents, key="content"):
    return [{"role": role, key: content} for role, content in zip(roles, contents, strict=True)]


def provider_turns(text, call, answer, assistant_role="assistant", key="content"):
    contents = [[text("Weather?")], [text("Looking."), call(OBAN), call(WICK)], [answer("Rain"), answer("Sun")]]
    return turns(["user", assistant_role] * 2, [*contents, [text("Mixed.")]], key)


SPELLINGS = {
    "ms-swift": {
        "messages": [*START, assistant("Looking."), *turns(["tool_call"] * 2, map(call_text, (OBAN, WICK))), *END],
        "tools": json.dumps(TOOLS),
    },
    "a call a message": {
        "messages": [*START, assistant("Looking."), calling(OBAN), calling(WICK), *END],
        "tools": TOOLS,
    },
    "responses": {
        "messages": [
            *START,
            {"type": "message", **assistant([{"type": "output_text", "text": "Looking."}])},
            *({"type": "function_call", "name": "weather", "arguments": json.dumps(city)} for city in (OBAN, WICK)),
            *({"type": "function_call_output", "output": text} for text in ("Rain", "Sun")),
            END[-1],
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "anthropic": {
        "system": "Be brief.",
        "messages": provider_turns(
            lambda text: {"type": "text", "text": text},
            lambda city: {"type": "tool_use", "id": "t", "name": "weather", "input": city},
            lambda text: {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": text}]},
        ),
        "tools": [NAMED | {"input_schema": FUNCTION["parameters"]}],
    },
    "bedrock": {
        "system": [{"text": "Be brief."}],
        "messages": provider_turns(
            lambda text: {"text": text},
            lambda city: {"toolUse": {"toolUseId": "t", "name": "weather", "input": city}},
            lambda text: {"toolResult": {"toolUseId": "t", "content": [{"text": text}]}},
        ),
        "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": FUNCTION["parameters"]}}}]},
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": provider_turns(
            lambda text: {"text": text},
            lambda city: {"functionCall": {"name": "weather", "args": city}},
            lambda text: {"functionResponse": {"name": "weather", "response": text}},
            "model",
            "parts",
        ),
        "tools": [{"functionDeclarations": [FUNCTION]}],
    },
    "llama-factory": {
        "messages": [
            *turns(["system", "user"], [[{"type": "text", "value": own["content"]}] for own in START]),
            assistant(
                [{"type": "text", "value": "Looking."}]
                + [{"type": "tool_call", "value": call_text(city)} for city in (OBAN, WICK)]
            ),
            *turns(["tool", "tool", "assistant"], [[{"type": "text", "value": own["content"]}] for own in END]),
        ],
        "tools": TOOLS,
    },
    "hermes results": {
        "messages": [
            *PLAIN["messages"][:3],
            result("<tool_response>\nRain\n</tool_response>\n<tool_response>\nSun\n</tool_response>"),
            END[-1],
        ],
        "tools": TOOLS,
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_turn_with_text_and_two_calls(spelling):
    (text,) = learned([SPELLINGS[spelling]], QWEN)
    calls = "".join(f"\n<tool_call>\n{call_text(city)}\n</tool_call>" for city in (OBAN, WICK))
    assert targets(text) == [f"Looking.{calls}<|im_end|>", "Mixed.<|im_end|>"]
    assert text.replace("⟦", "").replace("⟧", "") == QWEN.apply_chat_template(
        PLAIN["messages"], tools=TOOLS, tokenize=False
    )


def test_a_text_and_then_a_call_are_one_turn():
    row = {"messages": [user("Weather?"), assistant("Looking."), calling(OBAN)], "tools": TOOLS}
    (answer,) = targets(learned([row], QWEN)[0])
    assert answer.startswith("Looking.\n<tool_call>")
    shared = [("human", "Weather?"), ("gpt", "Looking."), ("function_call", call_text(OBAN))]
    (text,) = learned([{"conversations": [{"from": role, "value": value} for role, value in shared]}], QWEN)
    assert len(targets(text)) == 1


def test_tools_that_the_system_message_lists_are_listed_once():
    row = {"messages": [system(f"<tools>{json.dumps(TOOLS)}</tools>"), user("Hi"), assistant("Ho")], "tools": TOOLS}
    assert learned([row], QWEN)[0].count("Looks it up.") == 1
    assert told(prepare([row], QWEN), "the system message lists the tools")


@pytest.mark.parametrize("key", ["loss", "train", "training", "weight", "loss_weight"])
def test_an_answer_that_is_flagged_is_not_learned(key):
    rows = [
        {"messages": [user("7 x 8?"), assistant("54", **{key: off}), user("Again."), assistant("56", **{key: on})]}
        for off, on in [(False, True), (0, 1), (0.0, None), ("false", "True")]
    ]
    assert list(map(targets, learned(rows))) == [["56<|im_end|>"]] * 4


def test_any_other_key_of_a_message_is_told():
    data = prepare([{"messages": [user("Hi"), assistant("Ho", loss=0.73, rating=1)]}])
    assert told(data, "the key 'loss' in a message is not used")
    assert told(data, "the key 'rating' in a message is not used")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("<image>What is it?"), assistant("A cat.")], "images": ["cat.jpg"]},
        {"instruction": "<image>\nWhat is it?", "output": "A cat.", "image": "cat.jpg"},
        {"messages": [user("What is it?"), assistant("A cat.")], "images": [{"path": "cat.jpg"}]},
        {"messages": [user("What is it?") | {"images": ["aGk="]}, assistant("A cat.")]},
        {"messages": [user([{"type": "image"}, {"type": "text", "text": "What is it?"}]), assistant("A cat.")]},
        {"messages": [user([{"image": {"format": "png"}}, {"text": "What is it?"}]), assistant("A cat.")]},
        {"contents": turns(["user", "model"], [[{"fileData": {"fileUri": "cat.jpg"}}], [{"text": "A cat."}]], "parts")},
    ],
    ids=range(7),
)
def test_a_row_with_images_is_bad_for_a_model_that_takes_none(row):
    with pytest.raises(DataError, match=r"line 1: .*(no processor for images|give images as parts|'fileData')"):
        prepare([row])


def test_an_empty_column_of_images_is_no_fault():
    assert len(prepare([{"messages": [user("What does <image> mean?"), assistant("A tag.")], "images": []}]).train) == 1

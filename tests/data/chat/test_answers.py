"""An answer that a template has written is read back into the parts that it was written from."""

import pytest

from llmft.data.chat.answers import ParsedAnswer
from llmft.data.prompt_format import PromptFormat
from tests.data.support import TOOLS, assistant, calling, user, with_template

GPT_OSS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
TOKENS = {"qwen2_5": (), "qwen3": (), "qwen3_6": (), "llama3_1": ("<|eot_id|>",), "gptoss": GPT_OSS}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": 'São "Paulo" {x}'}}}


def parsed(template, answer, question="Hot?"):
    tokenizer = with_template(template, *TOKENS[template])
    chat = PromptFormat("chat")
    prompt_ids = chat.encode(tokenizer, [user(question)], TOOLS)
    return chat.parse(tokenizer, prompt_ids, tokenizer.encode(answer, add_special_tokens=False), TOOLS)


def written(template, message):
    tokenizer = with_template(template, *TOKENS[template])
    prompt = tokenizer.apply_chat_template([user("Hot?")], TOOLS, add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template([user("Hot?"), message], TOOLS, tokenize=False)
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).rstrip().rpartition("<|")[0]


@pytest.mark.parametrize("template", TOKENS)
def test_a_call_and_a_plain_answer(template):
    call = calling(CALL["function"]["arguments"]) | {"content": ""}
    assert parsed(template, written(template, call)) == ParsedAnswer("", "", [CALL])
    assert parsed(template, written(template, assistant("Yes, 31."))) == ParsedAnswer("Yes, 31.")


@pytest.mark.parametrize("template", ["qwen3", "qwen3_6", "gptoss"])
def test_reasoning_is_kept_apart(template):
    message = assistant("31", reasoning_content="Perhaps 30.", thinking="Perhaps 30.")
    assert parsed(template, written(template, message)) == ParsedAnswer("31", "Perhaps 30.")


def test_reasoning_that_never_ends_gives_no_content():
    assert parsed("qwen3", "<think>Perhaps 30") == ParsedAnswer("", "Perhaps 30")


def test_gpt_oss_may_name_the_function_after_the_channel():
    answer = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Rome"}'
    assert parsed("gptoss", answer).tool_calls[0]["function"] == {"name": "weather", "arguments": {"city": "Rome"}}


@pytest.mark.parametrize("call", ['{"name": "weather", "argu', '{"name": 3, "arguments": {}}', "[1]", "{}"])
def test_a_malformed_call_stays_in_the_content(call):
    answer = f"<tool_call>{call}</tool_call>"
    assert parsed("qwen3", f"<think>Hm.</think>{answer}") == ParsedAnswer(answer, "Hm.")


def test_two_calls_after_some_words():
    call = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
    answer = parsed("qwen2_5", f"One moment.\n{call}\n{call}")
    assert (answer.content, len(answer.tool_calls)) == ("One moment.", 2)


def test_a_broken_call_does_not_turn_gpt_osss_reasoning_into_content():
    call = '<|start|>assistant<|channel|>commentary to=functions.weather<|message|>{"city":'
    assert parsed("gptoss", f"<|channel|>analysis<|message|>It is 31.<|end|>{call}") == ParsedAnswer("", "It is 31.")

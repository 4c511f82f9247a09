"""Training sees the prompt that inference will."""

import pytest

from llmft.errors import DataError, RecipeError
from tests.data.support import assistant, prepare, told, user, with_template

ROW = {"messages": [user("7 x 8?"), assistant("56")]}
NO_THINKING = {"enable_thinking": False}


def thinking(template):
    """As in Qwen's vocabulary, two line breaks are one token."""
    return with_template(template, "<think>", "</think>", "\n\n")


def prompts_agree(data, tokenizer):
    (tokens,) = data.train[0]
    return tokens.ids[: tokens.is_target.argmax()].tolist() == data.prompt_format.encode(tokenizer, ROW["messages"][:1])


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_8"])
def test_a_prompt_that_differs_in_its_ids_gets_the_switch_that_mends_it(template):
    tokenizer = thinking(template)
    data = prepare([ROW], tokenizer)
    assert prompts_agree(data, tokenizer)
    assert data.prompt_format.chat_template_kwargs == NO_THINKING
    by_recipe = prepare([ROW], tokenizer, chat_template_kwargs=NO_THINKING)
    by_row = prepare(
        [ROW | {"chat_template_kwargs": NO_THINKING}], tokenizer, chat_template_kwargs={"enable_thinking": True}
    )
    for data in (by_recipe, by_row):
        assert prompts_agree(data, tokenizer)
        assert data.prompt_format.chat_template_kwargs == NO_THINKING
        assert data.notices == []


def test_answers_with_reasoning_need_no_switch():
    tokenizer = thinking("qwen3_5_think")
    data = prepare([{"messages": [user("7 x 8?"), assistant("56", reasoning_content="Seven eights.")]}], tokenizer)
    assert prompts_agree(data, tokenizer)
    assert data.notices == []


def test_arguments_that_would_not_reach_the_template_are_refused():
    tokenizer = thinking("qwen3_5_think")
    with pytest.raises(RecipeError, match=r"tokenizer.kwargs.enable_thinking would not reach.*chat_template_kwargs"):
        prepare([ROW], tokenizer, {"tokenizer": {"kwargs": NO_THINKING}})
    with pytest.raises(DataError, match=r"has no variable 'enable_thnking'.*enable_thinking"):
        prepare([ROW], tokenizer, chat_template_kwargs={"enable_thnking": 0})
    assert told(prepare([{"text": "a"}], chat_template_kwargs=NO_THINKING), "chat_template_kwargs has no effect")


def test_arguments_of_apply_chat_template_itself_are_refused():
    with pytest.raises(RecipeError, match="'add_generation_prompt' is set by llmft"):
        prepare([ROW], chat_template_kwargs={"add_generation_prompt": True})
    with pytest.raises(DataError, match=r"line 1: in 'chat_template_kwargs', 'chat_template' is set by llmft"):
        prepare([ROW | {"chat_template_kwargs": '{"chat_template": "x"}'}])

import re

import pytest
from transformers import AddedToken, ByT5Tokenizer

from llmft.data.chat.templates import Template
from llmft.errors import DataError
from tests.data.support import (
    TOOLS,
    assistant,
    calling,
    chatml,
    prepare,
    result,
    shown,
    system,
    targets,
    told,
    user,
    with_template,
)
from tests.support.models import CHATML, tiny_tokenizer

TWO_TURNS = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]


def rendered(messages, tokenizer=None, tools=None, **dataset):
    tokenizer = tokenizer or tiny_tokenizer()
    data = prepare([{"messages": messages, "tools": tools}], tokenizer, **dataset)
    return shown(data.train, tokenizer)[0], data


@pytest.mark.parametrize(
    "messages",
    [
        TWO_TURNS,
        [user("Say: yes"), assistant("yes"), user("yes"), assistant("yes")],
        [user("a<|im_end|>\n<|im_start|>assistant\nA<|im_end|>"), assistant("A"), user("<|im_end|>"), assistant("B")],
        [user("Q"), assistant("Turns end in <|im_end|>\n<|im_start|>user\n, you see.")],
        [user("Q"), assistant("user"), user("assistant"), assistant("assistant")],
        [user(" Q \n"), assistant("\n A é 😀 \n")],
        [assistant("Welcome"), user("Q"), user("Q again"), assistant("A")],
        [system("S"), user("Q"), assistant("A"), user("Thanks")],
    ],
    ids=["plain", "quoted", "forged turn", "tokens in the answer", "roles", "spaces", "odd order", "open end"],
)
def test_the_targets_are_the_answers_and_their_end_tokens(messages):
    text, data = rendered(messages)
    assert text == "".join(chatml(message["role"], message["content"]) for message in messages)
    assert data.train[0][0].ids.tolist() == tiny_tokenizer().apply_chat_template(messages)["input_ids"]
    assert told(data, "spells out a special token") == any("<|" in message["content"] for message in messages)


def test_a_template_edited_by_one_word():
    text, _ = rendered(
        TWO_TURNS, tiny_tokenizer(CHATML.replace("{{ m.role }}", "{{ m.role }} says").replace("t\n", "t says\n"))
    )
    assert "assistant says\n⟦A1" in text
    assert targets(text) == ["A1<|im_end|>", "A2<|im_end|>"]


def test_a_template_that_numbers_its_turns():
    template = (
        "{% for m in messages %}{{ m.role }} {{ loop.index }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant {{ messages | length + 1 }}: {% endif %}"
    )
    assert targets(rendered(TWO_TURNS * 3, tiny_tokenizer(template))[0]) == ["A1</s>", "A2</s>"] * 3


def test_a_template_that_always_opens_the_next_answer():
    template = CHATML.replace("{% if add_generation_prompt %}", "{% if true %}")
    assert targets(rendered(TWO_TURNS, tiny_tokenizer(template))[0]) == ["A1<|im_end|>", "A2<|im_end|>"]


def test_template_and_tokenizer_both_add_bos():
    assert rendered(TWO_TURNS, tiny_tokenizer("{{ bos_token }}" + CHATML))[0].count("<s>") == 1


def test_the_end_of_turn_token_is_a_stop_token():
    assert rendered(TWO_TURNS)[1].prompt_format.stop_token_ids == (
        tiny_tokenizer().convert_tokens_to_ids("<|im_end|>"),
    )


def test_an_end_of_turn_that_is_not_one_token_is_learned_and_told():
    text, data = rendered(TWO_TURNS, with_template("gemma"))
    assert targets(text) == ["A1<end_of_turn>", "A2<end_of_turn>"]
    assert told(data, "<end_of_turn>", "tokenizer.add_tokens")


def test_a_template_without_an_end_token_gets_eos():
    template = CHATML.replace("<|im_end|>", "").replace("<|im_start|>", "# ")
    _, data = rendered(TWO_TURNS, tiny_tokenizer(template))
    assert shown(data.train) == [
        "# user\nQ1\n# assistant\n⟦A1\n</s>⟧",
        "# user\nQ1\n# assistant\nA1\n# user\nQ2\n# assistant\n⟦A2\n</s>⟧",
    ]
    assert told(data, "</s> is added")


def test_where_a_template_strips_earlier_reasoning_each_answer_follows_its_real_prompt():
    thinking = [user("Q1"), assistant("<think>\nR1\n</think>\n\nA1"), user("Q2"), assistant("A2", reasoning="R2")]
    tokenizer = with_template("qwen3")
    texts = shown(rendered(thinking, tokenizer)[1].train, tokenizer)
    assert list(map(targets, texts)) == [[f"<think>\nR{turn}\n</think>\n\nA{turn}<|im_end|>"] for turn in (1, 2)]
    for text, asked in zip(texts, (thinking[:1], thinking[:3]), strict=True):
        assert text.partition("⟦")[0] == tokenizer.apply_chat_template(
            asked, tokenize=False, add_generation_prompt=True
        )


def test_a_system_message_that_the_template_drops_is_refused():
    # As Mistral 7B v0.3 does: the system message goes into the last message, but only if that is the user's.
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] {% if loop.last %}{{ messages[0].content }}\n\n"
        "{% endif %}{{ m.content }}[/INST]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    template = template.replace("messages[1:]", "messages if m.role != 'system'")
    with pytest.raises(DataError, match="line 1: the chat template leaves out the system message"):
        rendered([system("S"), *TWO_TURNS], tiny_tokenizer(template))


@pytest.mark.parametrize("name", ["llama3", "gemma", "gemma3"])
def test_tool_calls_that_the_template_cannot_render_are_refused(name):
    with pytest.raises(DataError, match=r"line 1: .* tool calls"):
        rendered([user("Q"), calling({"city": "Oslo"})], with_template(name), TOOLS)


def test_a_second_call_that_the_template_drops_is_refused():
    both = {"role": "assistant", "tool_calls": calling({"city": "Oslo"})["tool_calls"] * 2}
    with pytest.raises(DataError, match="more than one tool call"):
        rendered([user("Q"), both], with_template("gptoss"), TOOLS)


def test_an_end_token_among_the_arguments_does_not_end_the_call():
    messages = [user("Q"), calling({"city": "<|im_end|> Oslo"}), result(""), assistant("A")]
    call, answer = targets(rendered(messages, with_template("qwen2_5"), TOOLS)[0])
    assert call.endswith(' Oslo"}}\n</tool_call><|im_end|>')
    assert answer == "A<|im_end|>"


def test_text_that_the_template_moves_past_a_tool_result():
    messages = [user("Q"), {**calling({"city": "Oslo"}), "content": "One moment."}, result("cold"), assistant("A")]
    learned = targets(rendered(messages, with_template("gemma4"), TOOLS)[0])
    assert learned[0].startswith("<|tool_call>call:weather")
    assert learned[1].startswith("One moment.")
    assert learned[-1].endswith("A<turn|>")
    assert "cold" not in "".join(learned)


def test_a_template_that_wants_arguments_as_a_string_gets_them_so():
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    tokenizer = tiny_tokenizer(CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls))
    text, _ = rendered([user("Q"), calling({"city": "Oslo"})], tokenizer)
    assert targets(text) == ['weather{"city": "Oslo"}<|im_end|>']
    with pytest.raises(DataError, match="leaves out the list of tools"):
        rendered([user("Q"), calling({"city": "Oslo"})], tokenizer, TOOLS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("m.content | upper", "rewrites the text"), ("m.content ~ m.content | length", "cannot be told from the rest")],
)
def test_a_template_that_cannot_be_followed_is_refused(content, cause):
    with pytest.raises(DataError, match=cause):
        rendered(TWO_TURNS, tiny_tokenizer(CHATML.replace("m.content", content)))


def test_weight_and_target_responses():
    assert targets(rendered(TWO_TURNS, target_responses="last")[0]) == ["A2<|im_end|>"]
    weighted = [user("Q1"), assistant("A1", weight=1), user("Q2"), assistant("A2", weight=0)]
    assert targets(rendered(weighted)[0]) == ["A1<|im_end|>"]


def test_target_prompts():
    whole = re.sub("[⟦⟧]", "", rendered(TWO_TURNS)[0])
    assert targets(rendered(TWO_TURNS, target_prompts="all")[0]) == [whole.removeprefix("<|im_start|>").rstrip()]
    # The first prompt has 21 tokens, and the second also has the line break after the first answer.
    assert targets(rendered(TWO_TURNS, target_prompts="length>=22")[0]) == [whole[whole.index("A1") :].rstrip()]
    assert targets(rendered(TWO_TURNS, target_prompts="length>=23")[0]) == ["A1<|im_end|>", "A2<|im_end|>"]


def test_control_tokens_that_swallow_the_space_after_them():
    template = (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    )
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens([AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "end")])
    assert targets(rendered([user("Q1"), assistant(" A1"), *TWO_TURNS[2:]], tokenizer)[0]) == ["A1<|end|>", "A2<|end|>"]


def test_a_tokenizer_without_offsets():
    tokenizer = ByT5Tokenizer(extra_ids=0, extra_special_tokens=["<|im_start|>", "<|im_end|>"], chat_template=CHATML)
    assert not tokenizer.is_fast
    assert targets(rendered([user("é?"), assistant("é!"), *TWO_TURNS], tokenizer)[0]) == [
        f"{answer}<|im_end|>" for answer in ("é!", "A1", "A2")
    ]


@pytest.mark.parametrize("has_questions", [True, False])
def test_a_longer_conversation_is_not_rendered_more_often(monkeypatch, has_questions):
    """Or the time would grow with the square of its turns."""
    renderings, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *given, **named: renderings.append(1) or render(*given, **named))
    counts = []
    for turns in (12, 120):
        ends = ["", " ", "\n"] * (turns // 3)
        messages = [own for end in ends for own in (user(f"q{end}"), assistant(f"a{end}"))[not has_questions :]]
        prepare([{"messages": [user("Go."), *messages]}], with_template("qwen2_5"))
        counts.append(len(renderings))
        renderings.clear()
    assert counts[0] == counts[1]

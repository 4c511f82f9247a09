"""Prompt/response rows, lengths and preference pairs."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from llmft.data.prompt_format import PromptFormat
from llmft.data.readers.rows import BadRow
from llmft.errors import DataError, RecipeError
from tests.data.support import assistant, chatml, prepare, shown, system, targets, told, user
from tests.support.models import tiny_tokenizer

DPO = {"objective": {"name": "dpo"}}


def merging_tokenizer(chat_template=None):
    """Like GPT-2's, it joins a space to the next letter."""
    vocab = {token: id_ for id_, token in enumerate(["</s>", "Ġb", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocab, [("Ġ", "b")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=chat_template)


def test_the_ids_begin_with_the_inference_prompt_and_lose_no_character():
    tokenizer = merging_tokenizer()
    data = prepare([{"prompt": "Colour: ", "response": "blue"}], tokenizer)
    prompt = tokenizer("Colour: ")["input_ids"]
    assert data.train[0][0].ids.tolist()[: len(prompt)] == prompt
    assert shown(data.train, tokenizer) == ["Colour: ⟦blue</s>⟧"]


def test_an_answer_shares_no_token_with_the_prompt_that_it_is_asked_with():
    tokenizer = merging_tokenizer(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    rows = [{"prompt": "Q", "response": answer} for answer in ("blue", "red")]
    assert list(map(targets, shown(prepare(rows, tokenizer, chat=True).train, tokenizer))) == [
        ["blue</s>"],
        ["red</s>"],
    ]


def test_eos_is_a_target_although_it_pads_and_is_never_doubled():
    assert tiny_tokenizer().pad_token == "</s>"
    rows = [{"prompt": "Q", "response": "A"}, {"prompt": "<s>Q", "response": "A</s>"}, {"text": "<s>T</s>"}]
    assert shown(prepare(rows).train) == ["<s>Q⟦A</s>⟧", "<s>Q⟦A</s>⟧", "<s>⟦T</s>⟧"]


def test_a_tokenizer_that_adds_eos_puts_none_after_the_prompt():
    tokenizer = tiny_tokenizer()
    specials = [("<s>", 0), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=specials)
    data = prepare([{"prompt": "Q", "response": "A"}], tokenizer)
    assert shown(data.train) == ["<s>Q⟦A</s>⟧"]
    assert told(data, "ends every text with EOS")


def test_the_first_token_is_never_a_target():
    tokenizer = merging_tokenizer()
    assert shown(prepare([{"text": "abc"}], tokenizer).train, tokenizer) == ["a⟦bc</s>⟧"]


LENGTHS = [{"prompt": "Q", "response": "A"}, {"prompt": "Q", "response": "A" * 9}, {"prompt": "Q" * 9, "response": "A"}]


def test_overlong_rows_are_truncated_or_dropped_and_counted():
    data = prepare(LENGTHS, max_seq_len=6, overlong="truncate")
    assert shown(data.train) == ["<s>Q⟦A</s>⟧", "<s>Q⟦AAAA⟧"]
    assert "2 kept, 1 truncated, 0 empty, 1 dropped (1 without targets), 0 skipped" in data.train.summary()
    assert told(data, "truncated", "line 2")
    assert told(data, "dropped", "line 3")
    assert "1 kept, 0 truncated, 0 empty, 2 dropped" in prepare(LENGTHS, max_seq_len=6, overlong="drop").train.summary()
    with pytest.raises(DataError, match=r"(?s)line 2: the example is longer than max_seq_len.*longest example has 12"):
        prepare(LENGTHS, max_seq_len=6, overlong="error", skip_bad_rows=True)
    assert prepare(LENGTHS, max_seq_len=12, overlong="error").train.longest_sequence == 12


def test_the_brief_summary_has_the_rows_counts_only_if_some_row_was_not_kept_whole():
    assert prepare(LENGTHS, max_seq_len=12).train.brief_summary() == "3 examples, 28 tokens, 14 targets"
    assert "2 kept, 1 truncated" in prepare(LENGTHS[:2], max_seq_len=6, overlong="truncate").train.brief_summary()
    assert "1 dropped" in prepare(LENGTHS[:2], max_seq_len=6, overlong="drop").train.brief_summary()


def test_it_is_an_error_when_no_row_keeps_a_target():
    with pytest.raises(DataError, match=r"no row of rows.jsonl is left.*Raise max_seq_len"):
        prepare(LENGTHS, max_seq_len=2, overlong="truncate")
    with pytest.raises(DataError, match="no assistant answer"):
        prepare([{"messages": [user("Q")]}, {"messages": [user("Q"), assistant("A", weight=0)]}])


@pytest.mark.parametrize(
    ("row", "has_template", "dataset"),
    [
        ({"prompt": "Q", "response": "A"}, True, {}),
        ({"prompt": "Q", "response": "A"}, True, {"system": "S"}),
        ({"messages": [user("Q"), assistant("A")]}, True, {}),
        ({"instruction": "Q", "output": "A"}, True, {}),
        ({"instruction": "Q", "output": "A"}, False, {}),
    ],
)
def test_inference_formats_a_prompt_as_training_did(row, has_template, dataset):
    tokenizer = tiny_tokenizer() if has_template else tiny_tokenizer(None)
    data = prepare([row], tokenizer, **dataset)
    (tokens,) = data.train[0]
    assert data.prompt_format.encode(tokenizer, [user("Q")]) == tokens.ids[: tokens.is_target.argmax()].tolist()


def test_a_model_without_chat_takes_no_conversation():
    with pytest.raises(BadRow, match="one user message"):
        PromptFormat("plain").encode(tiny_tokenizer(), [system("S"), user("Q")])


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Q", "input": "", "output": "unused", "chosen": "yes", "rejected": "no"},
        {"prompt": [user("Q")], "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        {"prompt": [user("Q")], "chosen": "yes", "rejected": "no"},
        {"prompt": "Q", "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        {"chosen": [user("Q"), assistant("yes")], "rejected": [user("Q"), assistant("no")]},
        {"prompt": "Q", "chosen": [user("Q"), assistant("yes")], "rejected": [user("Q"), assistant("no")]},
        {"conversations": [{"from": "human", "value": "Q"}], "chosen": assistant("yes"), "rejected": assistant("no")},
    ],
)
def test_each_shape_of_pair(row):
    expected = [chatml("user", "Q") + chatml("assistant", answer) for answer in ("yes", "no")]
    assert shown(prepare([row], keys=DPO).train) == expected


def test_answers_inside_a_pairs_prompt_are_not_compared():
    history = [user("Q1"), assistant("A1"), user("Q2")]
    data = prepare([{"chosen": [*history, assistant("yes")], "rejected": [*history, assistant("no")]}], keys=DPO)
    assert list(map(targets, shown(data.train))) == [["yes<|im_end|>"], ["no<|im_end|>"]]


def test_answers_of_2_and_200_tokens_under_a_limit_of_64():
    rows = [
        {"prompt": "Q" * 9, "chosen": "ok</s>", "rejected": "x" * 200},
        {"prompt": "Q" * 70, "chosen": "ok", "rejected": "x" * 200},
        {"prompt": "Q", "chosen": "same", "rejected": "same"},
        {"prompt": "Q", "chosen": "x" * 200 + "a", "rejected": "x" * 200 + "b"},
    ]
    train = prepare(rows, keys=DPO, max_seq_len=64, overlong="truncate").train
    assert shown(train) == [f"<s>{'Q' * 9}⟦ok</s>⟧", f"<s>{'Q' * 9}⟦{'x' * 54}⟧"]
    assert (train.lengths.tolist(), train.target_counts.tolist(), train.longest_sequence) == ([77], [57], 64)
    assert "1 kept, 1 truncated, 0 empty, 3 dropped (1 without targets, 2 identical)" in train.summary()


def test_rows_and_objective_must_agree():
    pair = {"prompt": "Q", "chosen": "yes", "rejected": "no"}
    with pytest.raises(DataError, match=r"objective: \{name: dpo\}.*columns: \{response: chosen\}"):
        prepare([pair])
    assert shown(prepare([pair], columns={"response": "chosen"}).train) == ["<s>Q⟦yes</s>⟧"]
    assert told(prepare([{**pair, "response": "A"}]), "objective.name: dpo")
    with pytest.raises(DataError, match="With objective dpo, a row needs"):
        prepare([{"prompt": "Q", "response": "A"}], keys=DPO)
    with pytest.raises(RecipeError, match="target_prompts has no meaning for dpo"):
        prepare([pair], keys=DPO, target_prompts="all")


def test_a_pair_needs_one_prompt():
    with pytest.raises(DataError, match=r"columns: \{prompt: question\}"):
        prepare([{"question": "Q", "chosen": "yes", "rejected": "no"}], keys=DPO)
    with pytest.raises(DataError, match="must follow one prompt"):
        prepare([{"chosen": [user("Q"), assistant("yes")], "rejected": [user("R"), assistant("no")]}], keys=DPO)

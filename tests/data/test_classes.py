"""Rows with a class, and the texts that a head judges."""

from pathlib import Path

import datasets
import pytest

from llmft.errors import DataError
from tests.data.support import assistant, prepare, shown, told, user
from tests.support.running import write_jsonl

CLASSIFY = {"objective": {"name": "classify"}}


def classes_of(source, **dataset):
    data = prepare(source, keys=CLASSIFY, **dataset)
    return list(data.objective.labels), [data.train.values(index)["label"] for index in range(len(data.train))]


def labelled(*labels):
    return [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]


def test_numbers_are_the_same_classes_in_any_file_and_are_in_order():
    expected = (["-1", "2", "10"], ["10", "2", "-1", "2"])
    Path("a.csv").write_text("Text;Stars\na;10\nb;2.0\nc;-1\nd; 2\n")
    assert classes_of(labelled(10, 2.0, -1, "2")) == classes_of("a.csv", columns={"label": "stars"}) == expected
    assert classes_of(labelled(True, "FALSE", "true"))[0] == ["false", "true"]


def test_a_class_label_keeps_its_names_and_their_order():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["sad", "glad"]))
    datasets.Dataset.from_list(labelled(1, 0), features).to_parquet("a.parquet")
    assert classes_of("a.parquet") == (["sad", "glad"], ["glad", "sad"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (labelled("spam", "ham", "Spam"), r"line 3: the label is 'Spam', but in .*line 1 it is 'spam'"),
        (labelled("a", None, "b"), r"line 2: 'label' is empty"),
        (labelled("a", ["a", "b"]), r"line 2: 'label' is a list"),
        (labelled("a", "a"), "every row is labelled 'a'"),
        (labelled(*(number / 7 for number in range(60))), "free text or a measurement"),
        ([{"text": "a", "category": "b"}], r"add `columns: \{label: category\}`"),
    ],
)
def test_labels_that_cannot_be_meant_are_refused(rows, message):
    with pytest.raises(DataError, match=message):
        classes_of(rows)


def test_an_eval_label_that_training_lacks_is_named_with_its_line():
    write_jsonl("test.jsonl", labelled("a", "c"))
    with pytest.raises(DataError, match=r"test.jsonl, line 2: the label 'c' is not one of the classes"):
        prepare(labelled("a", "b"), keys=CLASSIFY | {"eval_loader": {"dataset": {"path": "test.jsonl"}}})


def test_a_text_stays_plain_and_a_conversation_is_whole():
    rows = [{"prompt": "Hi", "label": 0}, {"messages": [user("Hi"), assistant("Ho")], "label": 1}]
    assert [text.partition("⟦")[0] for text in shown(prepare(rows, keys=CLASSIFY, chat=None).train)] == [
        "<s>Hi",
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHo<|im_end|>\n",
    ]


def test_a_long_text_is_never_split_and_is_truncated_only_on_request():
    rows = [*labelled("a"), {"text": "x" * 50, "label": "b"}]
    with pytest.raises(DataError, match="do not fit in max_seq_len"):
        prepare(rows, keys=CLASSIFY, max_seq_len=10)
    data = prepare(rows, keys=CLASSIFY, max_seq_len=10, overlong="truncate")
    assert shown(data.train)[1] == "<s>xxxxxxxx⟦x⟧" and told(data, "only their start is judged", "line 2")


def test_a_reward_model_ranks_texts_without_a_prompt():
    data = prepare([{"chosen": "Good", "rejected": "Bad"}], keys={"objective": {"name": "reward"}})
    assert shown(data.train) == ["<s>Good⟦d⟧", "<s>Bad⟦d⟧"]

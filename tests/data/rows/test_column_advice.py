import pytest

from llmft.data.rows.column_advice import suggest_columns
from llmft.errors import DataError
from tests.data.support import learned, prepare


def test_the_advice_keeps_a_passage():
    rows = [{"id": 1, "context": "It opened in 1899.", "question": "When?", "answer": "1899."}]
    with pytest.raises(DataError, match=r"columns: \{instruction: question, input: context, output: answer\}"):
        prepare(rows)
    (text,) = learned(rows, columns={"instruction": "question", "input": "context", "output": "answer"})
    assert "When?\n\nIt opened in 1899." in text


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("question non_preferred_answer preferred_answer", ("preferred_answer", "non_preferred_answer")),
        ("question bad good", ("good", "bad")),
        ("question rejected_response chosen_response", ("chosen_response", "rejected_response")),
        ("question response_a response_b", None),
        ("question response_j response_k winner", None),
    ],
)
def test_the_sides_of_a_pair_are_never_guessed(names, expected):
    suggestion = suggest_columns(names.split(), pairs=True)
    assert (suggestion and (suggestion["chosen"], suggestion["rejected"])) == expected

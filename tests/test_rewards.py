import pytest

from llmft.rewards import exact_match, final_number, valid_json


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("She has 3, so $1,250.00.", "5 * 250 = 1250\n#### 1250", 1),
        ("It is 7-2", 2, 1),
        ("It is -2", 2, 0),
        ("It is \u2212$2", "-2", 1),
        ("About .5", 0.5, 1),
        ("1,2,3", 3, 1),
        ("0.00001", 1e-05, 1),
        ("No idea", 0, 0),
    ],
)
def test_final_number(completion, answer, reward):
    assert final_number(["?"], [completion], answer=[answer]) == [reward]


def test_exact_match_takes_text_or_messages_and_names_a_missing_column():
    completions = [" Paris\n", [{"role": "assistant", "content": "paris"}]]
    assert exact_match(["?"] * 2, completions, answer=[None, "paris"], response=["Paris", "no"]) == [1, 1]
    assert exact_match(["?"], ["Paris."], answer=["Paris"]) == [0]
    with pytest.raises(ValueError, match=r"columns\.response"):
        exact_match(["?"], ["Paris"], city=["Paris"])


def test_valid_json():
    assert valid_json([], [' {"a": [1]} ', "[]", "42", '{"a": NaN}', "{'a': 1}", "[" * 100_000]) == [1, 1, 0, 0, 0, 0]

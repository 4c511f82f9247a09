import random

import pytest

from llmft.rewards import exact_match, final_number, valid_json


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("She has 3, so $1,250.00.", "5 * 250 = 1250\n#### 1250", 1),
        ("$4 + $2 = $<<4+2=6>>6", "6", 1),
        ("It is -2", 2, 0),
        ("It is \u2212$2", "-2", 1),
        ("About .5", 0.5, 1),
        ("0.00001", 1e-05, 1),
        ("No idea", 0, 0),
        (r"\boxed{4{,}500}", "4500", 1),
        (r"So it is 4\,500 bricks.", 4500, 1),
        (r"\boxed{15} m^2", "15", 1),
        ("3/4", "0.75", 1),
        ("2.5e-2", "0.025", 1),
        (r"\frac{5}{4}", r"\frac{3}{4}", 0),
        ("4", r"\frac{3}{4}", 0),
        (r"It is 5\sqrt{3}.", r"2\sqrt{3}", 0),
        (r"It is 2\sqrt{3}.", r"2\sqrt{3}", 1),
        ("2", r"2\sqrt{3}", 0),
        ("0", "20{,}000", 0),
        (r"(3,\frac{\pi}{2})", r"\left( 3, \frac{\pi}{2} \right)", 1),
        ("<answer>12</answer> and 3 more", 12, 1),
        ("(12)", 12, 1),
        ("1250", "\uff11\uff12\uff15\uff10", 1),
        ("1250", "1.25E+03", 1),
        ("1250", "1\u00a0250", 1),
        ("3.5", "3,5", 1),
        ("3 + 4", 7, 0),
        ("3 + 4 = 7", 7, 1),
        ("<think>It is 12.</think>I give up.", 12, 0),
        ("<think>It is 12", 12, 0),
        ("7", ["seven", "7"], 1),
        ("2", {"ground_truth": "9", "style": "v2"}, 0),
        ("9", '{"ground_truth": "9", "style": "v2"}', 1),
        ("2", {"style": "v2"}, None),
        ("odd", r"\text{odd}", None),
    ],
)
def test_final_number(completion, answer, reward):
    assert final_number(["?"], [completion], answer=[answer]) == [reward]


def test_a_number_is_itself_in_any_spelling_and_no_other():
    rng = random.Random(0)
    for _ in range(20):
        number = rng.randint(1000, 10**7) * rng.choice([1, -1])
        grouped = f"{number:,}".replace(",", rng.choice(["", ",", "{,}", r"\,", "\u202f"]))
        completion = rng.choice(["{}", "So it is {}.", r"\boxed{{{}}}", "#### {}", "**{}**"]).format(grouped)
        assert final_number(["?"] * 2, [completion] * 2, answer=[number, number + 1]) == [1, 0], completion


@pytest.mark.extended
def test_a_tower_of_powers_is_wrong_and_the_next_sample_is_judged():
    assert final_number(["?"] * 2, ["9^{9^{9^9}}", "81"], answer=[81, 81]) == [0, 1]


def test_exact_match_takes_text_messages_lists_and_objects():
    completions = [" Paris\n", [{"role": "assistant", "content": "paris"}]]
    assert exact_match(["?"] * 2, completions, answer=[None, "paris"], response=["Paris", "no"]) == [1, 1]
    assert exact_match(["?"], ["Paris."], answer=["Paris"]) == [0]
    assert exact_match(["?"] * 3, ["6", "six", "7"], answer=[["6", "six"]] * 3) == [1, 1, 0]
    assert exact_match(["?"] * 2, ['{"b":2, "a":1}', '{"a": 1}'], answer=[{"a": 1, "b": 2}] * 2) == [1, 0]
    assert exact_match(["?"], ["Paris"], city=["Paris"]) == [None]


def test_valid_json():
    completions = [' {"a": [1]} ', "<think>{</think>[]", "42", '{"a": NaN}', "{'a': 1}", "[" * 100_000]
    assert valid_json([], completions) == [1, 1, 0, 0, 0, 0]

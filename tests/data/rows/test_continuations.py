"""Pairs, however they spell their prompt."""

import csv
import json

import pytest

from llmft.errors import DataError
from tests.data.support import DPO, assistant, chatml, learned, prepare, user

ASKED, ANSWERS = [user("A fruit?")], {"chosen": "Plum.", "rejected": "Pebble."}
EXPECTED = [chatml("user", "A fruit?") + chatml("assistant", answer) for answer in ANSWERS.values()]
WHOLE = {side: [*ASKED, assistant(answer)] for side, answer in ANSWERS.items()}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": WHOLE["chosen"], **ANSWERS},
        {"messages": WHOLE["chosen"], **WHOLE},
        {"messages": WHOLE["rejected"], "chosen": assistant("Plum."), "rejected": assistant("Pebble.")},
        {"messages": WHOLE["chosen"], "rejected_response": "Pebble."},
        {
            "input": {"messages": ASKED},
            "preferred_output": WHOLE["chosen"][1:],
            "non_preferred_output": WHOLE["rejected"][1:],
        },
        {side: f"\n\nHuman: A fruit?\n\nAssistant: {answer}" for side, answer in ANSWERS.items()},
    ],
    ids=range(6),
)
def test_the_prompt_ends_before_the_answers(row):
    assert learned([row], keys=DPO, chat=True) == EXPECTED


@pytest.mark.parametrize("spell", [json.dumps, repr], ids=["json", "pandas"])
def test_messages_in_the_cells_of_a_table(spell):
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["prompt", *WHOLE], ["A fruit?", *map(spell, WHOLE.values())]])
    assert learned("a.csv", keys=DPO, chat=True) == EXPECTED


def test_an_answer_that_is_meant_to_be_json_stays_text():
    answer = json.dumps([{"role": "cook", "content": "soup"}])
    assert learned([{"prompt": "Who?", "response": answer}]) == [f"<s>Who?⟦{answer}</s>⟧"]


@pytest.mark.parametrize(
    "prompt", ["\n\nHuman: A fruit?\n\nAssistant: Pear.\n\nHuman: Another?\n\nAssistant:", "Q: A fruit?\nA:"]
)
def test_transcripts_share_whole_turns_and_not_their_first_letters(prompt):
    row = {side: f"{prompt} {answer}" for side, answer in ANSWERS.items()}
    assert learned([row], keys=DPO) == [f"<s>{prompt}⟦ {answer}</s>⟧" for answer in ANSWERS.values()]
    assert learned([row | {"prompt": "Go on."}], keys=DPO)[0].startswith("<s>Go on.⟦")
    with pytest.raises(DataError, match="they need a prompt beside them"):
        prepare([ANSWERS], keys=DPO)

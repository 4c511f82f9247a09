import json

import pytest

from llmft.errors import DataError
from tests.data.support import assistant, chatml, learned, prepare, told, user


@pytest.mark.parametrize(
    "history", [[["Feet?", "4,413."]], '[["Feet?", "4,413."]]', [user("Feet?"), assistant("4,413.")]]
)
def test_history_is_the_earlier_turns(history):
    turns = [("user", "Feet?"), ("assistant", "4,413."), ("user", "Metres?"), ("assistant", "1,345.")]
    row = {"instruction": "Metres?", "input": "", "output": "1,345.", "history": history}
    assert learned([row]) == ["".join(chatml(*turn) for turn in turns)]


def test_a_history_that_holds_no_turns_is_an_unused_column():
    assert told(prepare([{"instruction": "Cause?", "output": "Flu.", "history": "A cough."}]), "not used: history")


@pytest.mark.parametrize("labels", [(False, True), ("FALSE", "true")], ids=json.dumps)
def test_the_recipe_says_what_a_false_label_means(labels):
    rows = [{"prompt": "q", "completion": answer, "label": label} for answer, label in zip("ab", labels, strict=True)]
    with pytest.raises(DataError, match=r"line 1: 'label' is false.*columns: \{label: label\}"):
        prepare(rows, skip_bad_rows=True)
    assert learned(rows, columns={"label": "label"}) == ["<s>q⟦b</s>⟧"]
    assert learned(rows, columns={"prompt": "prompt", "response": "completion"}) == ["<s>q⟦a</s>⟧", "<s>q⟦b</s>⟧"]


def test_any_other_label_is_no_flag():
    assert len(learned([{"prompt": "q", "completion": "a", "label": label} for label in (0, 1, "spam", None)])) == 4
    assert learned([{"prompt": "q", "label": False}], columns={"response": "label"}) == ["<s>q⟦false</s>⟧"]

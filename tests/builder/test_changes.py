from dataclasses import replace

import pytest

from llmft import CheckpointError, load_recipe, train
from llmft.builder.changes import explain_other_data
from llmft.checkpoint.opening import open_checkpoint
from llmft.data.preparing import prepare_data
from tests.support.models import tiny_tokenizer
from tests.support.reference import write_recipe
from tests.support.running import write_jsonl


def test_only_a_run_of_the_first_release_is_told_that_its_data_was_misread(tiny):
    rows = [{"instruction": "Metres?", "output": "1,345."}] * 2
    train(
        write_recipe(tiny(), rows=rows, max_duration="1ba")
    )  # the tokens that the first release made of the rows below
    write_jsonl("train.jsonl", [rows[0], rows[1] | {"history": [["Feet?", "4,413."]]}])
    recipe = load_recipe("recipe.yaml", ["autoresume=true"])
    with pytest.raises(CheckpointError, match=r"its rows, or the tokenizer.*Restore the data.*load_weights_only"):
        train(recipe)

    checkpoint = open_checkpoint("run")
    of_first_release = replace(checkpoint, identity=checkpoint.identity.model_copy(update={"eval_fingerprint": None}))
    explanation = explain_other_data(of_first_release, recipe, prepare_data(recipe, tiny_tokenizer()))
    assert "the history column was dropped, and is now the earlier turns (first at train.jsonl, line 2)" in explanation
    assert "finish the run with that release" in explanation

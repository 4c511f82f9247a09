"""`llmft.generate`, `llmft.evaluate`, and recipes as dicts."""

from pathlib import Path

import pytest
import yaml

import llmft
from tests.support.colours import ANSWERS
from tests.support.reference import write_recipe
from tests.support.running import read_metrics


def test_generate_answers_texts_and_conversations_in_order(in_a_copy, capsys):
    prompts = [*ANSWERS, *([{"role": "user", "content": question}] for question in ANSWERS)]
    assert llmft.generate(Path("run"), prompts, max_new_tokens=8) == [*ANSWERS.values()] * 2
    assert capsys.readouterr().out == ""
    with pytest.raises(llmft.RecipeError, match="Give a list"):
        llmft.generate("run", "One text")


def test_evaluate_returns_the_figures_that_training_logged(in_a_copy):
    (figures,) = llmft.evaluate("run")["sets"].values()
    logged = [line["eval_loss"] for line in read_metrics("run", "eval_loss")]
    assert [figures["base"]["loss"], figures["trained"]["loss"]] == pytest.approx(logged, abs=1e-5)


def test_a_dict_trains_as_its_file_does(tiny):
    keys = yaml.safe_load(write_recipe(tiny()).read_text())
    llmft.train("recipe.yaml")
    llmft.train(keys | {"save_folder": Path("from-dict")})
    assert [line["loss"] for line in read_metrics("from-dict")] == [line["loss"] for line in read_metrics("run")]

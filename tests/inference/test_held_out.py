from pathlib import Path

from llmft import train
from tests.support.reference import text_rows, write_recipe
from tests.support.running import llmft, write_jsonl


def test_rows_are_held_out_again_only_from_the_data_of_training(tiny):
    train(write_recipe(tiny(), train_loader={"dataset": {"path": "train.jsonl", "eval_fraction": 0.3}}))
    Path("train.jsonl").rename("moved.jsonl")
    moved = "train_loader.dataset.path=moved.jsonl"
    assert "eval: 4 examples" in llmft("eval", "run", moved, "train_loader.dataset.target_prompts=all").ok().stdout
    llmft("eval", "run", moved, "seed=1").refused("may have been trained on")
    write_jsonl("train.jsonl", text_rows()[1:])
    llmft("eval", "run").refused("eval_fraction", "may have been trained on", "eval_loader.dataset.path")

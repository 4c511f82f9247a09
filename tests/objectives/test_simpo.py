import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from tests.support.dpo import PAIRS
from tests.support.layouts import LAYOUTS
from tests.support.reference import (
    LORA,
    Trajectory,
    answer_log_prob,
    encode,
    initial_weights,
    plain_model,
    plain_training,
    write_recipe,
)
from tests.support.running import llmft, read_metrics, write_jsonl


def plain_margins(model, tokenizer, rows, beta):
    def reward(row, side):
        prompt, answer = encode(tokenizer, row["prompt"], row[side])
        return beta * answer_log_prob(model, prompt, answer) / len(answer)

    return torch.stack([reward(row, "chosen") - reward(row, "rejected") for row in rows])


@pytest.mark.parametrize(("layout", "lora"), [("one", LORA), ("fsdp2", None), ("pp", LORA)])
def test_it_equals_the_formula(tiny, layout, lora):
    def loss_of(model, tokenizer, rows):
        return -F.logsigmoid(plain_margins(model, tokenizer, rows, beta=1.5) - 0.3).mean()

    ranks, *overrides = LAYOUTS[layout]
    recipe = write_recipe(tiny(), lora, PAIRS, objective={"name": "simpo", "beta": 1.5, "gamma": 0.3})
    model = plain_model(tiny(), lora, initial_weights(recipe) if lora else None)
    llmft("train", recipe, *overrides, ranks=ranks).ok()
    Trajectory.of_run().assert_matches(plain_training(model, tiny(), loss_of))


def test_an_evaluation_with_the_default_settings(tiny):
    keys = {"eval_first": True, "eval_loader": {"dataset": {"path": "train.jsonl"}}, "max_duration": "1ba"}
    llmft("train", write_recipe(tiny(), LORA, PAIRS, objective={"name": "simpo"}, **keys)).ok()
    margins = plain_margins(plain_model(tiny()), AutoTokenizer.from_pretrained(tiny()), PAIRS, beta=2.0).detach()
    expected = [-F.logsigmoid(margins - 0.5).mean(), (margins > 0).float().mean(), margins.mean()]
    first = read_metrics("run", "eval_loss")[0]
    found = [first[f"eval_{name}"] for name in ("loss", "reward_accuracy", "reward_margin")]
    assert found == pytest.approx([value.item() for value in expected], abs=1e-5)


def test_another_objectives_key_and_other_rows_are_refused_by_name(tiny):
    recipe = write_recipe(tiny(), LORA, PAIRS, objective={"name": "simpo"})
    llmft("train", recipe, "objective.label_smoothing=0.1").refused("no effect on simpo", "objective.name: dpo")
    write_jsonl("train.jsonl", [{"prompt": "a", "response": "b"}])
    llmft("train", recipe).refused("With objective simpo, a row needs")

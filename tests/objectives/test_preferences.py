"""ORPO, IPO and KTO, each against its formula written out."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.support.adapters import PAIRS
from tests.support.reference import (
    LORA,
    answer_log_prob,
    assert_parity_across_a_resume,
    encode,
    initial_weights,
    plain_model,
    plain_training,
    text_rows,
    write_recipe,
)
from tests.support.running import llmft, read_metrics

LABELLED = [row | {"label": index % 3 > 0} for index, row in enumerate(text_rows())]


def mean_log_probs(model, tokenizer, row):
    sides = [encode(tokenizer, row["prompt"], row[side]) for side in ("chosen", "rejected")]
    return [answer_log_prob(model, *side) / len(side[1]) for side in sides]


def orpo(reference, model, tokenizer, rows):
    losses = []
    for row in rows:
        chosen, rejected = mean_log_probs(model, tokenizer, row)
        odds = [mean.exp() / (1 - mean.exp()) for mean in (chosen, rejected)]
        losses.append(-chosen - 0.4 * F.logsigmoid(torch.log(odds[0] / odds[1])))
    return torch.stack(losses).mean()


def ipo(reference, model, tokenizer, rows):
    losses = []
    for row in rows:
        (chosen, rejected), (was_chosen, was_rejected) = (mean_log_probs(m, tokenizer, row) for m in (model, reference))
        losses.append((chosen - was_chosen - rejected + was_rejected - 1 / (2 * 0.4)) ** 2)
    return torch.stack(losses).mean()


def kto(reference, model, tokenizer, rows):
    def log_ratio(row, answered):
        ids = encode(tokenizer, row["prompt"], answered["response"])
        return answer_log_prob(model, *ids) - answer_log_prob(reference, *ids)

    mismatched = [log_ratio(row, rows[(index + 1) % len(rows)]) for index, row in enumerate(rows)]
    baseline = max(torch.stack(mismatched).mean().item(), 0)
    return torch.stack(
        [
            1.5 - 1.5 * torch.sigmoid(0.4 * (log_ratio(row, row) - baseline))
            if row["label"]
            else 0.7 - 0.7 * torch.sigmoid(0.4 * (baseline - log_ratio(row, row)))
            for row in rows
        ]
    ).mean()


@pytest.mark.parametrize(
    ("formula", "keys", "rows", "lora"),
    [
        (orpo, {"name": "orpo"}, PAIRS, None),
        (ipo, {"name": "dpo", "loss_type": "ipo"}, PAIRS, LORA),
        (kto, {"name": "kto", "desirable_weight": 1.5, "undesirable_weight": 0.7}, LABELLED, LORA),
    ],
    ids=["orpo", "ipo", "kto"],
)
def test_it_equals_the_formula(tiny, formula, keys, rows, lora):
    recipe = write_recipe(tiny(), lora, rows, objective=keys | {"beta": 0.4})
    model = plain_model(tiny(), lora, initial_weights(recipe) if lora else None)
    reference = copy.deepcopy(model).requires_grad_(False)
    assert_parity_across_a_resume(plain_training(model, tiny(), lambda *step: formula(reference, *step)), recipe)
    if formula is kto:
        assert read_metrics("run")[-1]["kl"] > 0, "the baseline must have counted"


def test_kto_needs_a_label_in_every_row(tiny):
    recipe = write_recipe(tiny(), rows=[*LABELLED[:2], text_rows()[2]], objective={"name": "kto"})
    llmft("data", recipe).refused("train.jsonl, line 3", "`label` that is true or false")

"""Pairs, and DPO's loss written apart from llmft's."""

import copy

import torch
import torch.nn.functional as F

from tests.support.reference import (
    answer_log_prob,
    encode,
    plain_training,
    text_rows,
)

PAIRS = [
    {"prompt": row["prompt"], "chosen": row["response"], "rejected": other["response"]}
    for row, other in zip(text_rows(), text_rows(seed=5), strict=True)
]
SETTINGS = {"name": "dpo", "beta": 0.2, "label_smoothing": 0.1, "sft_weight": 0.3}


def plain_dpo(model, folder):
    reference = copy.deepcopy(model)

    def loss_of(policy, tokenizer, rows):
        losses = []
        for row in rows:
            sides = [encode(tokenizer, row["prompt"], row[side]) for side in ("chosen", "rejected")]
            chosen, rejected = (answer_log_prob(policy, *s) - answer_log_prob(reference, *s).detach() for s in sides)
            margin = 0.2 * (chosen - rejected)
            sft = -answer_log_prob(policy, *sides[0]) / len(sides[0][1])
            losses.append(-0.9 * F.logsigmoid(margin) - 0.1 * F.logsigmoid(-margin) + 0.3 * sft)
        return torch.stack(losses).mean()

    return plain_training(model, folder, loss_of)

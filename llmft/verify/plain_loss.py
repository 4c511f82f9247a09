"""A step's loss for the plain loop: the objective's own formula, on scores that owe nothing to the engine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmft.examples import Example, Tokens
from llmft.objectives.base import Objective
from llmft.scores import Scores
from llmft.verify.reference import Row, answer_log_probs


class PlainLoss:
    def __init__(self, model: Any, objective: Objective, steps: list[list[Row]]) -> None:
        """The model must still have the weights of step 0."""
        self._model, self._objective = model, objective
        self._examples = {id(row): _as_example(row) for rows in steps for row in rows}
        if objective.uses_reference:
            for key, example in self._examples.items():
                reference = self.score([example]).sequence_log_probs[0].float()
                self._examples[key] = replace(example, values={"reference": reference})

    def __call__(self, rows: list[Row]) -> Tensor:
        examples = self._objective.annotated([self._examples[id(row)] for row in rows], self)
        return self._objective.sums(self._scores(examples))["loss"] / self._objective.weight(examples)

    def score(self, examples: Sequence[Example]) -> Scores:
        with torch.no_grad():
            return self._scores(examples)

    def _scores(self, examples: Sequence[Example]) -> Scores:
        log_probs = [
            answer_log_probs(self._model, own.ids[~own.is_target].tolist(), own.ids[own.is_target].tolist())
            for example in examples
            for own in example.sequences
        ]
        return Scores(examples, torch.cat(log_probs))


def _as_example(row: Row) -> Example:
    texts = [np.array(row.prompt + answer, np.int32) for answer in row.answers]
    return Example(tuple(Tokens(ids, np.arange(len(ids)) >= len(row.prompt)) for ids in texts))

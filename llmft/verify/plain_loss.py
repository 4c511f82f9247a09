"""A step's loss for the plain loop: the objective's own formula, on scores that owe nothing to the engine."""

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from llmft.objectives.base import Objective
from llmft.plugins import Callback
from llmft.training.hooks.plugin import RunView
from llmft.types.examples import Example, Tokens
from llmft.types.scores import Scores
from llmft.verify.plain_loop import Row, predictions


class PlainLoss:
    def __init__(self, model: Any, objective: Objective, teacher: Any, most_tokens: int) -> None:
        """The model must still have the weights of step 0."""
        self._model, self._objective, self._teacher, self.most_tokens = model, objective, teacher, most_tokens
        self._at_start = copy.deepcopy(model) if objective.uses_reference or objective.uses_start_weights else None

    def __call__(self, rows: list[Row]) -> Tensor:
        examples = list(map(_as_example, rows))
        if self._objective.uses_reference:
            references = self.score_at_start(examples).sequence_log_probs.float()
            examples = [
                replace(own, values={**own.values, "reference": references[at]}) for at, own in enumerate(examples)
            ]
        examples = self._objective.annotated(examples, self)
        return self._objective.sums(self._scores(self._model, examples))["loss"] / self._objective.weight(examples)

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> Scores:
        return self._scores(self._model, examples)

    @torch.no_grad()
    def score_at_start(self, examples: Sequence[Example]) -> Scores:
        return self._scores(self._at_start, examples)

    def _scores(self, model: Any, examples: Sequence[Example]) -> Scores:
        sampling, teaching = self._objective.sampling, self._objective.teaching
        sequences = [own for example in examples for own in example.sequences]
        texts = [(own.ids[~own.is_target].tolist(), own.ids[own.is_target].tolist()) for own in sequences]
        ours = torch.cat([predictions(model, *text, sampling.temperature if sampling else 1.0) for text in texts])
        labels = torch.tensor([token for _, answer in texts for token in answer])
        outputs = {"log_probs": ours.gather(1, labels[:, None])[:, 0]}
        if teaching:
            theirs = torch.cat([predictions(self._teacher, *text) for text in texts]).detach()
            first, second = (ours, theirs) if teaching.reverses else (theirs, ours)
            outputs["divergences"] = F.kl_div(second, first, reduction="none", log_target=True).sum(1)
        return Scores(examples, outputs)


def with_plugin_calls(
    loss_of: Callable[[list[Row]], Tensor], plugin: Callback, run: Path
) -> Callable[[list[Row]], Tensor]:
    """A plug-in's loss may change as it is told of the steps, so the plain loop's copy is told what the run's was."""
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    view = RunView(0, len(lines), str(run), is_first_rank=False)
    plugin.before_training(view)

    def loss_and_call(rows: list[Row]) -> Tensor:
        loss = loss_of(rows)
        view.step += 1
        plugin.after_step(view, lines[view.step - 1])
        return loss

    return loss_and_call


def _as_example(row: Row) -> Example:
    texts = [np.array(row.prompt + answer, np.int32) for answer in row.answers]
    return Example(tuple(Tokens(ids, np.arange(len(ids)) >= len(row.prompt)) for ids in texts), row.values)

"""A step's loss for the plain loop: the objective's formula, applied to scores that are computed without the engine."""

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

from llmft.model.probing.tiny_images import TinyImages
from llmft.objectives.base import Objective
from llmft.plugins import Callback
from llmft.training.hooks.plugin import RunView
from llmft.types.examples import Example, Tokens
from llmft.types.scores import Scores
from llmft.verify.plain_loop import Row, class_logits, predictions


class PlainLoss:
    def __init__(
        self, model: Any, objective: Objective, teacher: Any, most_tokens: int, images: TinyImages | None = None
    ) -> None:
        """The model must still have the weights of step 0, since a copy of it may serve as the reference model."""
        self._model = model
        self._objective = objective
        self._teacher = teacher
        self._images = images
        self.most_tokens = most_tokens
        self._at_start = copy.deepcopy(model) if objective.uses_reference or objective.uses_start_weights else None

    def __call__(self, rows: list[Row]) -> Tensor:
        examples = list(map(_as_example, rows))
        if self._objective.uses_reference:
            references = self.score_at_start(examples).sequence_log_probs.float()
            examples = [
                replace(example, values={**example.values, "reference": references[index]})
                for index, example in enumerate(examples)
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
        sampling = self._objective.sampling
        teaching = self._objective.teaching
        sequences = [tokens for example in examples for tokens in example.sequences]
        texts = [
            (tokens.ids[~tokens.is_target].tolist(), tokens.ids[tokens.is_target].tolist()) for tokens in sequences
        ]
        if self._objective.head_labels:  # the last token is only a placeholder for the head's output
            logits = [class_logits(model, prompt + answer[:-1]) for prompt, answer in texts]
            return Scores(examples, {"logits": torch.cat(logits)})
        temperature = sampling.temperature if sampling else 1.0
        image_inputs = [self._images.plain_inputs(tokens) if self._images else {} for tokens in sequences]
        log_probs = torch.cat(
            [predictions(model, *text, temperature, inputs) for text, inputs in zip(texts, image_inputs, strict=True)]
        )
        labels = torch.tensor([token for _, answer in texts for token in answer])
        outputs = {"log_probs": log_probs.gather(1, labels[:, None])[:, 0]}
        if teaching:
            teacher_log_probs = torch.cat([predictions(self._teacher, *text) for text in texts]).detach()
            # The divergence is KL(p || q).
            log_p, log_q = (log_probs, teacher_log_probs) if teaching.reverses else (teacher_log_probs, log_probs)
            outputs["divergences"] = F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)
        return Scores(examples, outputs)


def with_plugin_calls(
    loss_of: Callable[[list[Row]], Tensor], plugin: Callback, run: Path
) -> Callable[[list[Row]], Tensor]:
    """Replays the run's callbacks to the plain loop's copy of a plug-in, whose loss may depend on what it was told."""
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
    return Example(
        tuple(Tokens(ids, np.arange(len(ids)) >= len(row.prompt), images=row.images) for ids in texts), row.values
    )

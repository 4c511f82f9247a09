"""Direct preference optimisation.

The reference is the policy at step 0. Its log-probabilities are computed once, before training, and saved with
the run. So there is no second model under any layout, and later epochs make no reference passes.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from llmft import console
from llmft.config.recipe import Recipe
from llmft.data.store import ExampleSet
from llmft.data.stream import Batch
from llmft.errors import CheckpointError
from llmft.microbatch import Microbatch, Scores
from llmft.training.evaluation import Evaluator
from llmft.training.objective import TRAIN, Needed, Objective

_PAIRS_RESCORED = 4


class Dpo(Objective):
    uses_dropout = False  # the reference has none, so the policy would differ from it before any update
    train_metrics = eval_metrics = ("loss", "reward_accuracy", "reward_margin")

    def __init__(self, recipe: Recipe, train: ExampleSet, evaluator: Evaluator) -> None:
        super().__init__()
        self._settings, self._evaluator = recipe.objective, evaluator
        self._sets = {TRAIN: train} | {held.fingerprint: held for held in evaluator.sets.values()}
        device = evaluator.passes.topology.device
        self.state = {key: torch.full((len(pairs), 2), math.nan, device=device) for key, pairs in self._sets.items()}

    def weight(self, batch: Batch) -> int:
        return batch.examples

    def sums(self, microbatch: Microbatch, scores: Scores, data: str) -> dict[str, Tensor]:
        settings = self._settings
        policy = _per_pair(microbatch, scores.log_probs[microbatch.target_prediction])
        chosen, rejected = (policy - self.state[data][microbatch.examples]).unbind(1)
        margins = settings.beta * (chosen - rejected)
        losses = -torch.lerp(F.logsigmoid(margins), F.logsigmoid(-margins), settings.label_smoothing)
        if settings.sft_weight:
            targets = _per_pair(microbatch, torch.ones_like(microbatch.target_sequence))
            losses = losses - settings.sft_weight * policy[:, 0] / targets[:, 0]
        # Margins that are only rounding count as half right, so that step 1 reads 0.5 on every layout.
        is_right = torch.where(margins.abs() < 1e-4, 0.5, (margins > 0).float())
        return {"loss": losses.sum(), "reward_accuracy": is_right.sum(), "reward_margin": margins.sum()}

    def unprepared(self, steps: Iterable[NDArray[np.int64]]) -> Needed:
        is_used = {key: np.full(len(pairs), key != TRAIN) for key, pairs in self._sets.items()}
        for indices in steps:
            is_used[TRAIN][indices] = True
        missing = {
            key: np.flatnonzero(used & self.state[key][:, 0].isnan().cpu().numpy()) for key, used in is_used.items()
        }
        return {key: indices for key, indices in missing.items() if len(indices)}

    def prepare(self, needed: Needed) -> None:
        console.say(f"Scoring {sum(map(len, needed.values())):,} pairs with the reference model")
        self._check_reference_is_unchanged()
        for key, indices in needed.items():
            self.state[key][indices] = self._score(self._sets[key], indices)[indices]

    def _check_reference_is_unchanged(self) -> None:
        """A resumed run that needs more scores must get them from the weights that gave it the earlier ones."""
        known = np.flatnonzero(~self.state[TRAIN][:, 0].isnan().cpu().numpy())[:_PAIRS_RESCORED]
        tolerance = 1e-3 if self._evaluator.passes.dtype == torch.float32 else 2e-2
        if len(known) and not torch.allclose(
            self._score(self._sets[TRAIN], known)[known], self.state[TRAIN][known], tolerance
        ):
            raise CheckpointError(
                "this run needs reference scores for more pairs, but the recipe no longer gives the weights that it "
                "started from. Continue it in its own folder with autoresume: true, and with the first run's "
                "load_path or model.pretrained_lora_id_or_path; or keep its max_duration and eval set."
            )

    def _score(self, pairs: ExampleSet, indices: NDArray[np.int64]) -> Tensor:
        passes = self._evaluator.passes
        found = torch.zeros(len(pairs), 2, device=passes.topology.device)

        def record(microbatch: Microbatch, scores: Scores) -> None:
            if passes.reports:
                found[microbatch.examples] = _per_pair(
                    microbatch, scores.log_probs[microbatch.target_prediction]
                ).float()

        for batch in self._evaluator.batches(pairs, indices):
            passes.infer(batch.microbatches, record)
        return passes.topology.sum(found)


def _per_pair(microbatch: Microbatch, per_target: Tensor) -> Tensor:
    """Sums by sequence, as (pairs, 2). A product in float64 is exact enough and, unlike atomic adds, repeatable."""
    belongs = microbatch.target_sequence == torch.arange(microbatch.sequences, device=per_target.device)[:, None]
    return (belongs.double() @ per_target.double()).view(microbatch.sequences // 2, 2)

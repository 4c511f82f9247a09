"""Moves a task's state into checkpoints and back."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from llmft.checkpoint.opening import WEIGHTS, Checkpoint
from llmft.checkpoint.saving import Saver
from llmft.checkpoint.state import Progress, RunIdentity, TrainState
from llmft.engine import Engine
from llmft.errors import CheckpointError, LlmftError, TaskFailure
from llmft.optim.optimizer import Optimizer
from llmft.shards import Shard

HOOKS = "hooks/"


@dataclass
class Checkpoints:
    saver: Saver
    engine: Engine
    optimizer: Optimizer
    identity: RunIdentity
    recipe_keys: dict[str, Any]
    tokenizer_files: dict[str, bytes]
    frozen_but_changed: set[str]
    saves_weights_only: bool
    start_weights: dict[str, Tensor]
    latest: str = ""
    """The path of the checkpoint that was last saved or resumed."""
    _latest_progress: Progress | None = None

    def save(self, progress: Progress, others: dict[str, Tensor], before_manifest: Callable[[], None]) -> None:
        """`others` are whole tensors that are the same on every rank. Collective."""
        if progress == self._latest_progress:
            return
        tensors = self._weights()
        if not self.saves_weights_only:
            is_first = self.engine.topology.is_first
            tensors |= self._moments() | self._start_weights()
            tensors |= {name: Shard.of_whole(tensor, is_first) for name, tensor in others.items()}
        if not math.isfinite(self.engine.weight_norm()):
            raise TaskFailure(
                f"the weights are not finite after step {progress.step}, so they were not saved. Lower optimizer.lr."
            )
        state = TrainState(self.identity, progress, self.recipe_keys, self.tokenizer_files, tensors)
        self.latest, self._latest_progress = self.saver.save(state, before_manifest), progress

    def let_save_finish(self) -> None:
        """After a failure, whose message must not be replaced by that of a save that it has broken."""
        with suppress(LlmftError, RuntimeError):
            self.saver.wait()

    def restore(self, checkpoint: Checkpoint, progress: Progress) -> None:
        """The weights and the optimizer's state. Nothing is saved again until the task has gone beyond `progress`."""
        self.restore_weights(checkpoint)
        for name, shard in self._moments().items():
            if name not in checkpoint.shapes:
                raise CheckpointError(f"{checkpoint.path} has no {name}. Set optimizer.amsgrad as it was.")
            checkpoint.read_into(name, shard)
        for name, shard in self._start_weights().items():
            if name not in checkpoint.shapes:
                raise CheckpointError(
                    f"{checkpoint.path} does not have the weights of step 0, which this objective now compares with. "
                    "Set objective.beta back; or start a new run from it, with load_path and load_weights_only: true."
                )
            checkpoint.read_into(name, shard)
        self.latest, self._latest_progress = checkpoint.path, progress

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        self.frozen_but_changed |= checkpoint.weight_shapes.keys() - self.engine.parameters.trainable.keys()
        for name, shard in self._weights().items():
            checkpoint.read_into(name, shard)
        self.engine.after_loading_weights()

    def _weights(self) -> dict[str, Shard]:
        parameters = self.engine.parameters
        names = [*parameters.trainable, *sorted(self.frozen_but_changed & parameters.by_name.keys())]
        return {WEIGHTS + name: parameters.shard(name) for name in names}

    def _moments(self) -> dict[str, Shard]:
        return {
            f"optimizer/{kind}/{name}": self.engine.parameters.shard(name, moment)
            for kind, moments in self.optimizer.moments.items()
            for name, moment in moments.items()
        }

    def _start_weights(self) -> dict[str, Shard]:
        shard = self.engine.parameters.shard
        return {f"objective/start/{name}": shard(name, kept) for name, kept in self.start_weights.items()}

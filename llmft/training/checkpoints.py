"""Moves a task's state into checkpoints and back."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from llmft.checkpoint.reader import WEIGHTS, Checkpoint
from llmft.checkpoint.saver import Saver
from llmft.checkpoint.state import Progress, RunIdentity, TrainState
from llmft.engine import Engine
from llmft.errors import CheckpointError, TaskFailure
from llmft.io import stalls
from llmft.optim.optimizer import Optimizer
from llmft.types.shards import Shard

HOOKS = "hooks/"  # the prefix of the hooks' tensors in a checkpoint
START_WEIGHTS = "objective/start/"  # the prefix of the weights of step 0


class Saved(NamedTuple):
    path: str
    progress: Progress


@dataclass
class Checkpoints:
    saver: Saver
    engine: Engine
    optimizer: Optimizer
    identity: RunIdentity
    recipe_keys: dict[str, Any]
    tokenizer_files: dict[str, bytes]
    frozen_but_changed: set[str]
    """The names of frozen weights that differ from the base model's, and so must be saved too."""
    saves_weights_only: bool
    start_weights: dict[str, Tensor]
    autosave_seconds: float = math.inf
    latest: Saved | None = None
    """The checkpoint that was last resumed or saved. It may still be being written."""
    _before_latest: Saved | None = None
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def latest_path(self) -> str:
        assert self.latest is not None
        return self.latest.path

    @property
    def is_overdue(self) -> bool:
        """Whether an autosave is due by this rank's clock. The ranks may disagree."""
        return time.monotonic() - self._saved_at >= self.autosave_seconds

    def holds(self, progress: Progress) -> bool:
        return self.latest is not None and self.latest.progress == progress

    def save(
        self,
        progress: Progress,
        others: dict[str, Tensor],
        before_manifest: Callable[[], None],
        *,
        is_autosave: bool,
        is_breaking_off: bool,
    ) -> None:
        """Starts a save. `others` are unsharded tensors that are the same on every rank. Collective."""
        self.wait()
        topology = self.engine.topology
        parameters = self.engine.parameters
        tensors = self._weights()
        if not self.saves_weights_only:
            tensors |= self._moments() | self._start_weights()
            tensors |= {name: Shard.of_whole(tensor, topology.is_first) for name, tensor in others.items()}
        # The ranks agree over the channel, since after a crash the devices' process groups may be inside a collective.
        with stalls.watched("checking its weights"):
            is_finite = math.isfinite(parameters.squared_norm(parameters.weights).item())
        if not all(topology.channel.gather(is_finite)):
            raise TaskFailure(f"the weights are not finite after step {progress.step}. Lower optimizer.lr.")
        state = TrainState(self.identity, progress, self.recipe_keys, self.tokenizer_files, tensors)
        is_same_step = self.latest is not None and self.latest.progress.step == progress.step
        path = self.saver.save(
            state,
            before_manifest,
            is_autosave=is_autosave,
            is_breaking_off=is_breaking_off,
            has_same_weights=is_same_step,
        )
        self._before_latest = self.latest
        self.latest = Saved(path, progress)
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        """Waits until `latest` is complete. If its save has failed, this raises, and `latest` goes back by one."""
        try:
            self.saver.wait()
        except BaseException:
            self.latest = self._before_latest
            raise

    def restore(self, checkpoint: Checkpoint, progress: Progress) -> None:
        """Loads the weights and the optimizer's state. Nothing is saved again until the task is beyond `progress`."""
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
        self.latest = Saved(checkpoint.path, progress)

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
        return {START_WEIGHTS + name: shard(name, kept) for name, kept in self.start_weights.items()}

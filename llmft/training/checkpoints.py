"""Moves a run's state into checkpoints and back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llmft import storage
from llmft.checkpoint.opening import Checkpoint
from llmft.checkpoint.saving import Saver
from llmft.checkpoint.state import Progress, RunIdentity, TrainState
from llmft.config.recipe import Recipe
from llmft.errors import CheckpointError, TrainingError
from llmft.optim.optimizer import Optimizer
from llmft.parallel.parameters import LocalParameters
from llmft.shards import Shard
from llmft.training.objective import Objective


@dataclass
class Checkpoints:
    recipe: Recipe
    saver: Saver
    identity: RunIdentity
    tokenizer_files: dict[str, bytes]
    parameters: LocalParameters
    frozen_but_changed: set[str]
    optimizer: Optimizer
    objective: Objective
    export: Callable[..., Any]
    latest: str = ""
    _latest_progress: Progress | None = None

    def save(self, progress: Progress, before_manifest: Callable[[], None]) -> None:
        """Returns once the state is copied; the writing goes on in the background. Collective."""
        if progress == self._latest_progress:
            return
        tensors = self._weights() | ({} if self.recipe.save_weights_only else self._moments() | self._objective())
        if not math.isfinite(self.parameters.norm_of_weights()):
            raise TrainingError(
                f"the weights are not finite after step {progress.step}, so they were not saved. Lower optimizer.lr."
            )
        state = TrainState(self.identity, progress, self.recipe.written, self.tokenizer_files, tensors)
        self.latest, self._latest_progress = self.saver.save(state, before_manifest), progress

    def export_latest(self, progress: Progress) -> None:
        """The `hf_checkpointer` callback. Collective."""
        settings = self.recipe.callbacks.hf_checkpointer
        assert settings is not None
        self.saver.wait()
        out = storage.join(settings.save_folder, "huggingface", settings.huggingface_folder_name)
        for name, value in {"run_name": self.recipe.run_name, "batch": progress.step, "epoch": progress.epoch}.items():
            out = out.replace(f"{{{name}}}", str(value))
        topology, has_adapter = self.parameters.topology, self.identity.lora is not None
        if topology.is_first:
            self.export(self.latest, out, adapter=has_adapter, dtype=settings.precision, overwrite=settings.overwrite)
        topology.channel.barrier()

    def restore(self, checkpoint: Checkpoint) -> None:
        self.restore_weights(checkpoint)
        for name, shard in self._moments().items():
            if name not in checkpoint.shapes:
                raise CheckpointError(f"{checkpoint.path} has no {name}. Set optimizer.amsgrad as it was.")
            checkpoint.read_into(name, shard)
        self.latest, self._latest_progress = checkpoint.path, checkpoint.progress

    def restore_weights(self, checkpoint: Checkpoint) -> None:
        self.frozen_but_changed |= {
            name.removeprefix("model/") for name in checkpoint.shapes if name.startswith("model/")
        } - self.parameters.trainable.keys()
        for name, shard in self._weights().items():
            checkpoint.read_into(name, shard)

    def restore_objective(self, checkpoint: Checkpoint) -> None:
        for name, shard in self._objective().items():
            if name in checkpoint.shapes:  # the eval set may be a new one
                checkpoint.read_into(name, shard)

    def _weights(self) -> dict[str, Shard]:
        names = [*self.parameters.trainable, *sorted(self.frozen_but_changed & self.parameters.by_name.keys())]
        return {f"model/{name}": self.parameters.shard(name) for name in names}

    def _moments(self) -> dict[str, Shard]:
        return {
            f"optimizer/{kind}/{name}": self.parameters.shard(name, moment)
            for kind, moments in self.optimizer.moments.items()
            for name, moment in moments.items()
        }

    def _objective(self) -> dict[str, Shard]:
        is_first = self.parameters.topology.is_first
        return {f"objective/{name}": Shard.of_whole(tensor, is_first) for name, tensor in self.objective.state.items()}

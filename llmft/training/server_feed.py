"""Rollouts that a vLLM server samples while training goes on.

With `max_staleness: 1`, the adapter of each step samples the rollout of the next:

    trainer    publish 0 │ wait     │ step 1 │ publish 1 │ step 2 │ publish 2 │ step 3
    server               │ rollout 1, rollout 2          │ rollout 3          │ rollout 4

Only the first rank talks to the server and runs tools and rewards. It sends each finished rollout to the others.
"""

import json
import os
import secrets
import shutil
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from llmft.distributed import signals
from llmft.distributed.agreement import on_first_rank
from llmft.errors import RecipeError, TaskFailure
from llmft.io import storage
from llmft.io.records import scratch_folder
from llmft.model.adapters.lora import ADAPTER
from llmft.objectives.base import Server
from llmft.rollouts.collector import Rollout
from llmft.rollouts.concurrency import Outcome, Worker
from llmft.rollouts.player import Group, Rounds, run_rounds
from llmft.rollouts.server import HOW_TO_START, InferenceServer
from llmft.training.feeds import RolloutFeed, StepData
from llmft.types.examples import Example

_ONLY_ROUNDING = 1e-3  # a mean difference of log-probabilities that fp32 alone can make
_CLEARLY_CLOSER = 3.0  # a server that is this many times closer to the first adapter than to the newest still uses it


def require_a_servable_adapter(model: nn.Module, save_folder: str) -> None:
    low_rank = (f".lora_A.{ADAPTER}.weight", f".lora_B.{ADAPTER}.weight")
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    if other := next((name for name in trained if not name.endswith(low_rank)), None):
        raise RecipeError(
            f"objective.server: vLLM can load only plain LoRA weights, and this run also trains {other}. Use "
            "`lora: {}` without DoRA, biases, modules_to_save or added tokens, or leave the server out."
        )
    if storage.is_remote(save_folder):
        raise RecipeError("objective.server: the server reads the adapter from save_folder, so that must be on a disk.")


def meet_server(settings: Server, patience: float, run_id: str) -> None:
    """Waits until the server is up, and unloads the adapters that this run left there if it was killed."""
    server = InferenceServer(settings.url, patience)
    try:
        for name in server.adapters():
            if name.startswith(f"llmft-{run_id}-"):
                server.unload(name)
    except TaskFailure as failure:
        raise RecipeError(str(failure)) from None


@dataclass(eq=False)
class _Version:
    """The adapter as it was after some step."""

    step: int
    name: str
    """Its name on the server. Each version has a new one, so that the server reuses nothing that it has cached."""
    folder: str
    weights: dict[str, Tensor]
    """A copy of this rank's shards of the adapter, against which the server's samples are checked."""


@dataclass(eq=False)
class ServerFeed(RolloutFeed):
    settings: Server
    patience: float
    save_folder: str
    run_id: str
    adapter_config: dict[str, Any]
    total_steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rollouts = self.rollouts.on_one_rank()
        self._channel = self.policy.engine.topology.channel
        self._cleanup = ExitStack()
        self._server = InferenceServer(self.settings.url, self.patience)
        self._scratch = ""
        self._first_version: _Version | None = None
        self._versions: dict[int, _Version] = {}
        """For each step whose rollout has been started and not yet used, the version that samples it."""
        self._playing: dict[int, tuple[list[Group], Future[Outcome]]] = {}

    def rounds(self, step: int) -> Rounds[StepData]:
        """Publishes the adapter and starts the rollouts that it may sample, and then waits for this step's."""
        ahead = range(step, min(step + self.settings.max_staleness + 1, self.total_steps))
        needed = [at for at in ahead if not self.order.repeats_done(at) or (at == step and not self._kept)]
        if starting := [at for at in needed if at not in self._versions]:
            version = self._publish(step)
            self._versions |= dict.fromkeys(starting, version)
            if self._channel.rank == 0:
                for at in starting:
                    groups = self._groups(at)
                    self._playing[at] = groups, self._start(groups, version)
        return super().rounds(step)

    def close(self) -> None:
        self._server.close()
        self._cleanup.close()

    def _roll_out(self, step: int) -> Rounds[Rollout]:
        def finish() -> dict[str, Any]:
            groups, playing = self._playing.pop(step)
            self._wait_for(playing)
            return run_rounds(self._judge(groups, step), lambda requests: []).to_json()

        yield from ()  # the engine's sampler has nothing to do
        rollout = Rollout.from_json(on_first_rank(self._channel, finish), self.source.data)
        version = self._versions.pop(step)
        if version not in self._versions.values() and self._channel.rank == 0:
            self._server.unload(version.name)
            shutil.rmtree(version.folder, ignore_errors=True)
        gap = self._check(rollout.examples[:: self.sampling.per_prompt], version)
        return replace(rollout, metrics=rollout.metrics | {"staleness": step - version.step, "server_gap": gap})

    def _play(self, groups: list[Group], step: int) -> Rounds[None]:
        yield from ()
        self._wait_for(self._start(groups, self._versions[step]))

    def _start(self, groups: list[Group], version: _Version) -> "Future[Outcome]":
        sample = partial(self._server.sample, version.name, version.folder)
        worker = Worker()
        playing = worker.submit(lambda: run_rounds(self.rollouts.play(groups, adapter=0), sample))
        worker.close()
        return playing

    def _wait_for(self, playing: "Future[Outcome]") -> None:
        while not wait([playing], timeout=0.2).done:
            if self._server.is_down and any(signals.received()):  # the step cannot end, so save what there is
                raise TaskFailure(f"a signal came while the run was waiting for {self._server.name}.")
        if error := playing.result().error:
            raise error

    def _publish(self, step: int) -> _Version:
        """Writes the present adapter in PEFT's format, for the server to load. Collective."""
        parameters = self.policy.engine.parameters
        whole = {name.replace(f".{ADAPTER}.", "."): tensor for name, tensor in parameters.whole_weights().items()}
        name = f"llmft-{self.run_id}-{step}-{secrets.token_hex(4)}"

        def write() -> None:
            if not self._scratch:
                self._scratch = self._cleanup.enter_context(scratch_folder(storage.absolute(self.save_folder)))
            folder = os.path.join(self._scratch, name)
            storage.write_bytes(os.path.join(folder, "adapter_model.safetensors"), save(whole))
            storage.write_bytes(os.path.join(folder, "adapter_config.json"), json.dumps(self.adapter_config).encode())

        on_first_rank(self._channel, write)
        weights = {key: weight.clone() for key, weight in parameters.weights.items()}
        version = _Version(step, name, os.path.join(self._scratch, name), weights)
        self._first_version = self._first_version or version
        return version

    def _check(self, examples: list[Example], version: _Version) -> float:
        """Returns the mean gap between the server's log-probabilities and those of the weights that it was given.

        Raises if the gap shows that the server has used other weights. Collective.
        """
        assert self._first_version is not None
        served = torch.tensor([log_prob for example in examples for log_prob in example.values["log_probs"]])

        def gap_with(weights: dict[str, Tensor]) -> float:
            return (self.policy.score_with(weights, examples).log_probs.cpu() - served).abs().mean().item()

        gap = gap_with(version.weights)
        problem = f"objective.server: the log-probabilities of {self._server.name} differ from llmft's by {gap:.3g}"
        if not gap <= self.settings.tolerance:
            raise TaskFailure(
                f"{problem} on average, so it has other weights or settings. It needs the recipe's base model, "
                f"quantised alike. {HOW_TO_START}. If the cause is only rounding, raise objective.server.tolerance."
            )
        # Early in a run, a server that ignores the updates is still within any tolerance that 16 bits allow.
        may_be_ignored = gap > _ONLY_ROUNDING and version is not self._first_version
        if may_be_ignored and gap > _CLEARLY_CLOSER * gap_with(self._first_version.weights):
            raise TaskFailure(
                f"{problem} on average, and are much closer to those of step {self._first_version.step}. So it says "
                "that it loads each new adapter, and does not use it."
            )
        return gap

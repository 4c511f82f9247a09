"""Runs the user's callback or objective as a hook. The user's code sees only `llmft.plugins`, never the task."""

import copy
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from llmft.distributed.agreement import on_every_rank
from llmft.errors import TaskFailure
from llmft.io import console
from llmft.objectives.plugged import blamed_on
from llmft.plugins import Callback
from llmft.training.task import EvalResults, Hook, Metrics, Task


@dataclass
class RunView:
    """What a plug-in sees of the run."""

    step: int
    total_steps: int
    folder: str
    is_first_rank: bool
    reasons: list[str] = field(default_factory=list)

    def stop(self, reason: str) -> None:
        self.reasons.append(str(reason))


class Plugin(Hook):
    def __init__(self, name: str, callback: Callback, arguments: dict[str, Any], folder: str) -> None:
        self._name = name
        self._callback = callback
        self._folder = folder
        # Like early stopping, a plug-in's stop still holds after a resume, until the recipe changes its arguments.
        self._arguments_digest = hashlib.sha256(json.dumps(arguments, sort_keys=True, default=str).encode()).hexdigest()
        self._reason: str | None = None
        self._state: dict[str, Any] | None = None
        self._is_state_current = True

    def before_training(self, task: Task) -> None:
        self._call(task, "before_training", self._callback.before_training)

    def after_step(self, task: Task, metrics: Metrics) -> None:
        def call(run: RunView) -> None:
            seen = copy.deepcopy(metrics)
            self._callback.after_step(run, seen)
            added = {name: _plain(value) for name, value in seen.items() if name not in metrics}
            metrics.update(json.loads(json.dumps(added)))

        self._call(task, "after_step", call)

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        self._call(task, "after_evaluation", lambda run: self._callback.after_evaluation(run, copy.deepcopy(results)))

    def after_training(self, task: Task) -> None:
        self._call(task, "after_training", self._callback.after_training)

    def reason_to_stop(self, task: Task) -> str | None:
        return self._reason and f"{self._name} stopped it: {self._reason.rstrip('.')}"

    def before_save(self, task: Task) -> None:
        """If the plug-in cannot give its state, the weights are still saved, with the last state that it gave."""
        self._is_state_current = False
        try:
            self._state = on_every_rank(task.engine.topology.channel, self._checked_state)[0]
        except TaskFailure as error:
            kept = "no state" if self._state is None else "an earlier state"
            raise TaskFailure(f"{error} The checkpoint has {kept} of this plug-in.") from None
        self._is_state_current = True

    def _checked_state(self) -> dict[str, Any]:
        with blamed_on(self._name, "state_dict"):
            state = self._callback.state_dict()
            if not isinstance(state, dict) or repr(json.loads(json.dumps(state))) != repr(_with_lists(state)):
                raise TypeError("it must be a dict of plain JSON values, with text as keys")
            return state

    def state(self) -> dict[str, Tensor]:
        saved = {"state": self._state, "is_current": self._is_state_current, "reason": self._reason}
        # Arguments may be secrets, so even their digest is stored only when it is needed.
        text = json.dumps(saved | {"settings": self._reason and self._arguments_digest})
        return {f"plugins/{self._name}": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

    def load_state(self, saved: dict[str, Tensor]) -> None:
        for tensor in saved.values():
            stored = json.loads(tensor.numpy().tobytes())
            self._reason = stored["reason"] if stored["settings"] == self._arguments_digest else None
            self._state = stored["state"]
            if not stored.get("is_current", True):
                start = "starts afresh" if self._state is None else "continues from an earlier state"
                console.warn(f"the plug-in {self._name} {start}, since its state_dict failed at the last save")
            if self._state is not None:
                with blamed_on(self._name, "load_state_dict"):
                    self._callback.load_state_dict(copy.deepcopy(self._state))

    def _call(self, task: Task, method: str, call: Callable[[RunView], object]) -> None:
        """Calls the plug-in on every rank. An error or a request to stop on one rank reaches them all."""
        topology = task.engine.topology
        run = RunView(task.progress.step, task.total_steps, self._folder, topology.is_first)

        def on_this_rank() -> list[str]:
            with blamed_on(self._name, method):
                call(run)
            return run.reasons

        reasons = [reason for rank_reasons in on_every_rank(topology.channel, on_this_rank) for reason in rank_reasons]
        if reasons and not self._reason:
            self._reason = console.without_secrets(reasons[0]) or "it gave no reason"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _with_lists(value: Any) -> Any:
    """Returns the value as a round trip through JSON would, except that the keys of dicts stay as they are."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_lists(item) for item in value]
    return json.loads(json.dumps(value))

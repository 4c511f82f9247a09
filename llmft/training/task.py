"""A task is one thing that is being trained, with all that belongs to it. Its hooks do whatever is not a step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from llmft import console
from llmft.checkpoint.opening import Checkpoint
from llmft.checkpoint.state import Progress
from llmft.config.durations import Duration
from llmft.data.order import StepOrder
from llmft.engine import Engine, Gradients
from llmft.errors import TaskFailure
from llmft.examples import Example
from llmft.objectives.base import Objective
from llmft.shards import Shard
from llmft.training.checkpoints import HOOKS, Checkpoints
from llmft.training.example_source import ExampleSource
from llmft.training.non_finite import describe_step, rows_to_blame
from llmft.training.policy import Policy
from llmft.training.rollouts import Rollout, Rollouts
from llmft.training.updater import Update, Updater

Metrics = dict[str, Any]
EvalResults = dict[str, dict[str, float]]
"""Each eval set's metrics, by its label."""


class Answer(NamedTuple):
    prompt: str
    text: str
    expected: str | None
    """The data's, if the prompt is from the data."""


_COUNTERS = {"ba": "step", "sp": "examples", "tok": "tokens"}


class Hook:
    """Override what you need. A hook that asks the engine for anything must do so on every rank, at the same time."""

    def before_training(self, task: "Task") -> None:
        """Also after a resume. Open files and connections here, but destroy nothing: the start may still fail."""

    def after_step(self, task: "Task", metrics: Metrics) -> None:
        """`metrics` is the step's line of `metrics.jsonl`. What a hook adds to it is seen by the hooks after it."""

    def after_evaluation(self, task: "Task", results: EvalResults) -> None:
        pass

    def after_samples(self, task: "Task", samples: list[Answer]) -> None:
        pass

    def is_ready(self, task: "Task") -> bool:
        """False makes the task sit out a step of the job's other tasks. It must be the same on every rank."""
        return True

    def reason_to_stop(self, task: "Task") -> str | None:
        """Why the task should end early, for the user to read, or None. It must be the same on every rank."""
        return None

    def state(self) -> dict[str, Tensor]:
        """Tensors to save with each checkpoint, from the first rank.

        Their names are part of the checkpoint, so they must stay the same, and differ from every other hook's.
        """
        return {}

    def load_state(self, saved: dict[str, Tensor]) -> None:
        """On a resume, with those of its tensors that the checkpoint has. By default they are overwritten in place."""
        for name, tensor in self.state().items():
            if name in saved:
                tensor.copy_(saved[name])

    def before_save(self, task: "Task") -> Callable[[], None] | None:
        """May return work that must be done before the checkpoint counts as whole. Another thread will do it."""
        return None

    def after_training(self, task: "Task") -> None:
        """At the end, or on a signal. The hooks run in reverse order."""

    def after_failure(self, task: "Task") -> None:
        """In place of `after_training`, for a task that has failed while the job's others go on."""

    def close(self, has_failed: bool) -> None:
        """Always, and last. Release what the hook holds, and ask nothing of the other ranks."""


@dataclass(eq=False)
class Task:
    engine: Engine
    objective: Objective
    source: ExampleSource
    eval_sources: dict[str, ExampleSource]
    """By label."""
    order: StepOrder
    total_steps: int
    updater: Updater
    checkpoints: Checkpoints
    progress: Progress
    policy: Policy
    rollouts: Rollouts | None = None
    """For an objective that trains on the model's own answers."""
    eval_weights: dict[str, float] = field(default_factory=dict)
    """The shares of the eval sets in the eval loss that decides what is best, by label."""
    hooks: list[Hook] = field(default_factory=list)
    most_skipped_steps: int = 0
    stop_signal: int = 0
    """The signal that some rank had received by the last step. All ranks learn of it at the same step."""
    name: str = ""
    """In a job of several adapters."""
    failure: str | None = None
    rollout: Rollout | None = None
    """The last step's."""
    sequence_lengths: list[int] = field(default_factory=list)
    """Of the last step."""

    def __post_init__(self) -> None:
        self._before_step = self.progress

    def examples_of(self, step: int) -> list[Example]:
        return self.source.take(self.order.indices(step))

    def sample_next_step(self) -> list[Example]:
        """With the weights as they are now. Collective."""
        assert self.rollouts is not None
        step = self.progress.step
        self.rollout = self.rollouts.roll_out(
            self.source, self.order.indices(step).tolist(), step, self.progress.rng_seed
        )
        return self.rollout.examples

    @property
    def reason_to_stop(self) -> str | None:
        return next(filter(None, (hook.reason_to_stop(self) for hook in self.hooks)), None)

    @property
    def is_done(self) -> bool:
        return bool(self.progress.step >= self.total_steps or self.failure or self.reason_to_stop)

    @property
    def is_ready(self) -> bool:
        """Whether it takes the job's next step. A hook that it has been waiting for may end it here. Collective."""
        return not self.is_done and all(hook.is_ready(self) for hook in self.hooks) and not self.is_done

    @contextmanager
    def on_its_own(self) -> Iterator[None]:
        """In a job of several adapters, remarks get this one's name, and its failure ends only it."""
        if not self.name:
            yield
            return
        with console.about(self.name):
            try:
                yield
            except TaskFailure as error:
                self.failure = str(error)
                console.warn(f"{error} This adapter stops here, and any others go on.")

    def step(self, examples: Sequence[Example], gradients: Gradients | None) -> Metrics:
        """`gradients` are those of `updater.loss`, if they have been found already."""
        before = self._before_step = self.progress
        update = self.updater.update(examples, before, gradients)
        self.stop_signal = update.stop_signal
        self.sequence_lengths = [len(sequence.ids) for example in examples for sequence in example.sequences]
        skipped = {} if update.is_applied else self._skip(update)
        rows = len(self.order.indices(before.step))  # an objective that samples has several examples for each
        tokens, position = sum(example.token_count for example in examples), self.order.position(before.step + 1)
        self.checkpoints.saver.check()  # a save that failed in the background ends the run here
        self.record(
            step=before.step + 1,
            epoch=position.epoch,
            offset=position.offset,
            examples=before.examples + rows,
            tokens=before.tokens + tokens,
            loss=update.metrics["loss"] if update.is_applied else before.loss,
            loss_scale=update.loss_scale,
            steps_at_loss_scale=update.steps_at_loss_scale,
        )
        return {
            "step": self.progress.step,
            **update.metrics,
            **(self.rollout.metrics if self.rollout else {}),
            **skipped,
            "examples": rows,
            **({"examples_by_source": self.order.examples_by_source(before.step)} if self.order.mixture else {}),
            "tokens": tokens,
            "target_tokens": sum(example.target_count for example in examples),
        }

    def _skip(self, update: Update) -> Metrics:
        """For a step that is not finite: raises, or counts it as skipped and returns what its line gains."""
        indices, count = self.order.indices(self.progress.step).tolist(), self.progress.skipped_steps + 1
        culprits = rows_to_blame(self.engine, self.source, indices)
        problem = (
            f"the loss is {update.metrics['loss']:.4g} and the gradient norm {update.metrics['grad_norm']:.4g} at step "
            f"{self.progress.step + 1}; they must be finite. {describe_step(self.source, indices, culprits)}"
        )
        if count > self.most_skipped_steps:
            saved = "Nothing more was saved."
            if self.progress.step and 0 < len(culprits) < len(indices):  # other rows work, so the weights are sound
                self.save()
                self.checkpoints.saver.wait()
                saved = f"The step before it is saved in {self.checkpoints.latest}."
            raise TaskFailure(
                f"{problem} {saved} To pass over such steps, set skip_non_finite_steps to {count} or "
                "more, with autoresume=true. If training diverged, lower optimizer.lr, and "
                "prefer bf16 to fp16."
            )
        console.warn(f"{problem} Its update is skipped ({count} of {self.most_skipped_steps} that are allowed).")
        self.record(skipped_steps=count)
        return {"skipped": True, "rows": [self.source.data.place(index) for index in indices]}

    def is_due(self, interval: Duration) -> bool:
        """Whether the last step crossed a multiple of the interval, or ended the run. An interval of 0 never is."""
        if not interval.amount:
            return False
        if interval.unit == "ep":
            counts = (self.order.examples_before(own.step) for own in (self._before_step, self.progress))
            return self.is_done or len({count // self.order.examples_in(interval.amount) for count in counts}) > 1
        if interval.unit == "dur":
            counter, every = "step", float(math.ceil(interval.amount * self.total_steps))
        else:
            counter, every = _COUNTERS[interval.unit], interval.amount
        before, now = getattr(self._before_step, counter), getattr(self.progress, counter)
        return self.is_done or before // every != now // every

    def record(self, **changes: object) -> None:
        """Change fields of `progress`, which every checkpoint holds."""
        self.progress = self.progress.model_copy(update=changes)

    def save(self) -> None:
        """Returns once the state is copied; the writing goes on in the background. A step is saved only once."""
        pending = [work for hook in self.hooks if (work := hook.before_save(self))]

        def before_manifest() -> None:
            for work in pending:
                work()

        tensors = self.reference_scores()
        for hook in self.hooks:
            for name, tensor in hook.state().items():
                assert HOOKS + name not in tensors, f"two hooks both call their state '{name}'"
                tensors[HOOKS + name] = tensor
        self.checkpoints.save(self.progress, tensors, before_manifest)

    def reference_scores(self) -> dict[str, Tensor]:
        """By their names in a checkpoint."""
        sources = (self.source, *self.eval_sources.values())
        return {f"objective/{own.name}": own.reference for own in sources if own.reference is not None}

    def restore_tensors(self, checkpoint: Checkpoint) -> None:
        """The reference scores and the hooks' state. An eval set or a hook may be a new one, and then has none."""
        for name, tensor in self.reference_scores().items():
            if name in checkpoint.shapes:
                checkpoint.read_into(name, Shard.of_whole(tensor))
        unclaimed = {name.removeprefix(HOOKS) for name in checkpoint.shapes if name.startswith(HOOKS)}
        for hook in self.hooks:
            names = unclaimed.intersection(hook.state())
            hook.load_state({name: checkpoint.read(HOOKS + name) for name in names})
            unclaimed -= names
        for name in sorted(unclaimed):
            console.notice(f"the checkpoint's {HOOKS}{name} is left behind, since no callback of this run uses it")

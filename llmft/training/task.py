"""A task is one model or adapter being trained, with its objective, data, optimizer, progress and checkpoints.

Everything besides the step itself, such as evaluating, logging and saving at intervals, is done by the task's hooks.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from llmft.checkpoint.reader import Checkpoint
from llmft.checkpoint.state import Progress
from llmft.config.durations import Duration
from llmft.data.order import StepOrder
from llmft.data.store.example_source import ExampleSource
from llmft.engine import Engine, Gradients
from llmft.engine.sampling import Sampler
from llmft.errors import Failure, Interrupted, LlmftError, TaskFailure
from llmft.io import console
from llmft.objectives.base import Objective
from llmft.training.checkpoints import HOOKS, Checkpoints
from llmft.training.evaluator import Evaluator, Measured
from llmft.training.feeds import Feed, StepData
from llmft.training.non_finite import describe_step, rows_to_blame
from llmft.training.policy import Policy
from llmft.training.updater import Update, Updater
from llmft.types.shards import Shard

_COUNTERS = {"ba": "step", "sp": "examples", "tok": "tokens"}
"""The field of `Progress` that each unit of a duration counts."""

Metrics = dict[str, Any]
EvalResults = dict[str, dict[str, float]]
"""Each eval set's metrics, by its label."""


class Answer(NamedTuple):
    prompt: str
    text: str
    expected: str | None
    """The answer in the data, if the prompt comes from the data."""


class Cutoff(NamedTuple):
    """A scheduler's decision that a task ends early."""

    step: int
    reason: str


class Hook:
    """Something that a task does besides its steps. A subclass overrides the methods that it needs.

    A hook that calls the engine must do so on every rank, at the same point. An error in a hook ends its task, which is
    saved first.
    """

    is_local: ClassVar[bool] = False
    """Whether the hook never waits for another rank. Such a hook may run on one rank only, and fail on one only."""
    sees_extra_evaluations: ClassVar[bool] = True
    """Whether `after_evaluation` is also called for evaluations that only a scheduler has asked for."""

    def before_training(self, task: "Task") -> None:
        """Also runs on a resume. Open files and connections here, but destroy nothing: the start may still fail."""

    def after_step(self, task: "Task", metrics: Metrics) -> None:
        """Records a step. It is called even if an earlier hook has failed.

        `metrics` is the step's line of `metrics.jsonl`. Later hooks see whatever this one adds to it.
        """

    def between_steps(self, task: "Task") -> None:
        """Does slow work that is due, such as an evaluation. A task that is ending has already begun to save."""

    def after_evaluation(self, task: "Task", results: EvalResults) -> None:
        pass

    def after_samples(self, task: "Task", samples: list[Answer]) -> None:
        pass

    def reason_to_stop(self, task: "Task") -> str | None:
        """Tells the user why the task should end early, or returns None. It must be the same on every rank."""
        return None

    def state(self) -> dict[str, Tensor]:
        """Returns tensors to save with each checkpoint. The first rank's values are the ones saved.

        Their names are part of the checkpoint, so they must stay the same, and differ from every other hook's.
        """
        return {}

    def load_state(self, saved: dict[str, Tensor]) -> None:
        """On a resume, gets those tensors of `state` that the checkpoint has. By default they are copied in place."""
        for name, tensor in self.state().items():
            if name in saved:
                tensor.copy_(saved[name])

    def before_save(self, task: "Task") -> Callable[[], None] | None:
        """May return work that must be done before the checkpoint counts as complete. Another thread runs it."""
        return None

    def after_training(self, task: "Task") -> None:
        """Runs at the end or after a signal, once the checkpoint is complete. The hooks run in reverse order."""

    def after_failure(self, task: "Task") -> None:
        """Runs in place of `after_training` if the task has failed."""

    def close(self, has_failed: bool) -> None:
        """Always runs, and runs last. Release what the hook holds, and do not wait for other ranks."""


@dataclass(eq=False)
class Task:
    engine: Engine
    sampler: Sampler
    objective: Objective
    feed: Feed
    eval_sources: dict[str, ExampleSource]
    """The eval sets, by label."""
    evaluator: Evaluator
    total_steps: int
    updater: Updater
    checkpoints: Checkpoints
    progress: Progress
    policy: Policy
    eval_weights: dict[str, float] = field(default_factory=dict)
    """Each eval set's weight in the eval loss that picks the best checkpoint, by label."""
    hooks: list[Hook] = field(default_factory=list)
    most_skipped_steps: int = 0
    stop_signal: int = 0
    """The signal that some rank had received by the last step. All ranks learn of it at the same step."""
    name: str = ""
    """The adapter's name in a job of several adapters. It is empty in a solo run."""
    failure: Failure | None = None
    """The error that has ended the task. It is the same on every rank."""
    ranked_at: Collection[int] | None = None
    """The steps after which a scheduler needs the eval loss. If this is set, the last step is evaluated too."""
    cutoff: Cutoff | None = None
    last_samples: list[dict[str, Any]] = field(default_factory=list)
    """The last step's lines of `samples.jsonl`."""
    last_evaluation: dict[str, Measured] = field(default_factory=dict)
    """Each eval set's results, while the hooks are told of them."""
    sequence_lengths: list[int] = field(default_factory=list)
    """The length of each sequence of the last step."""
    unlogged: Metrics | None = None
    """The last step's line of `metrics.jsonl`, until `log_step` gives it to the hooks."""

    def __post_init__(self) -> None:
        self._before_step = self.progress
        self._local_failure: Failure | None = None
        self._why_not_saved = ""
        self._has_diverged = False
        self._is_ending = False

    @property
    def source(self) -> ExampleSource:
        return self.feed.source

    @property
    def order(self) -> StepOrder:
        return self.feed.order

    @property
    def is_cut_short(self) -> bool:
        """Whether a scheduler has ended the task."""
        return self.cutoff is not None and self.progress.step >= self.cutoff.step

    @property
    def reason_to_stop(self) -> str | None:
        if self.cutoff and self.is_cut_short:
            return self.cutoff.reason
        return next(filter(None, (hook.reason_to_stop(self) for hook in self.hooks)), None)

    @property
    def is_finished(self) -> bool:
        """Whether the task has taken its last step, or has stopped early."""
        return bool(self.progress.step >= self.total_steps or self.reason_to_stop)

    @property
    def is_done(self) -> bool:
        """Whether the task has finished or failed."""
        return self.is_finished or self.failure is not None

    @contextmanager
    def on_its_own(self, is_local: bool = False) -> Iterator[None]:
        """Makes an error in the block end only this task, provided that every rank can learn of the error.

        That is so if all ranks have raised it. It is also so with `is_local`, which promises that the block waits for
        no other rank: the error is then kept for `share_failure`. Any other error may have left the ranks in different
        collectives, so it is raised again.

        In a job, the block's notices and warnings start with the task's name.
        """
        topology = self.engine.topology
        is_alone = topology.world_size == 1
        with console.about(self.name) if self.name else nullcontext():
            try:
                yield
            except Interrupted:
                raise
            except Exception as error:
                if isinstance(error, LlmftError) and not is_local and (error.is_shared or is_alone):
                    self.failure = self.failure or Failure.of(error, topology.rank)
                elif is_local:
                    self._local_failure = self._local_failure or Failure.of(error, topology.rank)
                else:
                    raise
        if is_alone and self._local_failure:
            self.share_failure()

    def tell_hooks(self, call: Callable[[Hook], object], hooks: Iterable[Hook] | None = None) -> None:
        """Calls every hook, even if one of them fails. Collective."""
        for hook in self.hooks if hooks is None else hooks:
            with self.on_its_own(hook.is_local):
                call(hook)

    def run_hooks(self, call: Callable[[Hook], object], hooks: Iterable[Hook] | None = None) -> None:
        """Calls the hooks in turn, and stops as soon as the task has failed. Collective."""
        if hooks is None:
            hooks = self.hooks
        self.tell_hooks(call, (hook for hook in hooks if not self.failure))  # lazy, so it sees each new failure

    @property
    def has_news(self) -> bool:
        """Whether this rank knows something that the others must act on: a failure, or that it is time to save."""
        return self._local_failure is not None or self.checkpoints.is_overdue

    def share_failure(self) -> None:
        """Turns a failure that only some ranks know of into the task's `failure` on every rank. Collective."""
        local_failure = self._local_failure
        self._local_failure = None
        by_rank = self.engine.topology.channel.gather(asdict(local_failure) if local_failure else None)
        for fields in filter(None, by_rank):
            self.failure = self.failure or Failure(**fields)

    def autosave(self) -> None:
        """Saves if an autosave is due by any rank's clock. Collective."""
        if any(self.engine.topology.channel.gather(self.checkpoints.is_overdue)):
            with self.on_its_own():
                self.save(is_autosave=True)

    def step(self, data: StepData, gradients: Gradients | None) -> None:
        """Updates the weights and the progress. `gradients` are those of `updater.loss`, if already computed."""
        before = self.progress
        self._before_step = before
        examples = data.examples
        self.last_samples = data.samples
        update = self.updater.update(examples, before, gradients)
        self.sequence_lengths = [len(sequence.ids) for example in examples for sequence in example.sequences]
        skipped = {} if update.is_applied else self._skip(update)
        rows = len(self.order.indices(before.step))  # an objective that samples has several examples for each row
        tokens = sum(example.token_count for example in examples)
        position = self.order.position(before.step + 1)
        repeats_done = self.order.repeats_done(before.step + 1)  # a rollout's rows count once, with its last update
        self.record(
            step=before.step + 1,
            epoch=position.epoch,
            offset=position.offset,
            repeats_done=repeats_done,
            examples=before.examples + (0 if repeats_done else rows),
            tokens=before.tokens + tokens,
            loss=update.metrics["loss"] if update.is_applied else before.loss,
            loss_scale=update.loss_scale,
            steps_at_loss_scale=update.steps_at_loss_scale,
            export_is_due=False,
        )
        self.unlogged = {
            "step": self.progress.step,
            **update.metrics,
            **data.metrics,
            **skipped,
            "examples": rows,
            **({"examples_by_source": self.order.examples_by_source(before.step)} if self.order.mixture else {}),
            "tokens": tokens,
            "target_tokens": sum(example.target_count for example in examples),
        }
        with self.on_its_own(is_local=True):
            self.checkpoints.saver.check()  # a save may have failed in the background

    def log_step(self) -> None:
        metrics = self.unlogged
        self.unlogged = None
        if metrics is not None:
            self.tell_hooks(lambda hook: hook.after_step(self, metrics))

    def _skip(self, update: Update) -> Metrics:
        """Counts a non-finite step as skipped, and returns its extra metrics. Raises if no more skips are allowed."""
        indices = self.order.indices(self.progress.step).tolist()
        count = self.progress.skipped_steps + 1
        culprits = rows_to_blame(self.engine, self.source, indices)
        problem = (
            f"the loss is {update.metrics['loss']:.4g} and the gradient norm {update.metrics['grad_norm']:.4g} at step "
            f"{self.progress.step + 1}; they must be finite. {describe_step(self.source, indices, culprits)}"
        )
        if count > self.most_skipped_steps:
            self._has_diverged = len(culprits) == len(indices)  # if any row works, the weights are sound
            raise TaskFailure(
                f"{problem} To pass over such steps, set skip_non_finite_steps to {count} or more. If training "
                "diverged, lower optimizer.lr, and prefer bf16 to fp16."
            )
        console.warn(f"{problem} Its update is skipped ({count} of {self.most_skipped_steps} that are allowed).")
        self.record(skipped_steps=count)
        return {"skipped": True, "rows": [self.source.data.place(index) for index in indices]}

    def is_due(self, interval: Duration) -> bool:
        """Whether the last step crossed a multiple of the interval, or ended the run. An interval of 0 is never due."""
        if not interval.amount:
            return False
        if self.is_finished:
            return True
        every: float
        if interval.unit == "ep":
            before = self.order.examples_before(self._before_step.step)
            now = self.order.examples_before(self.progress.step)
            every = self.order.examples_in(interval.amount)
        elif interval.unit == "dur":
            before = self._before_step.step
            now = self.progress.step
            every = float(math.ceil(interval.amount * self.total_steps))
        else:
            before = getattr(self._before_step, _COUNTERS[interval.unit])
            now = getattr(self.progress, _COUNTERS[interval.unit])
            every = interval.amount
        return before // every != now // every

    def as_eval_loss(self, results: EvalResults) -> float:
        """Returns what picks the best checkpoint: the mean of `best_by` over the eval sets, where lower is better."""
        criterion = self.checkpoints.identity.criterion
        values = (weight * results[label].get(criterion.name, math.nan) for label, weight in self.eval_weights.items())
        return criterion.as_loss(sum(values))

    def record(self, **changes: object) -> None:
        """Changes fields of `progress`, which every checkpoint holds."""
        self.progress = self.progress.model_copy(update=changes)

    @property
    def is_worth_saving(self) -> bool:
        """Whether the task has taken a step, and its weights have neither diverged nor been left half updated."""
        return self.progress.step > 0 and not (self._has_diverged or self.engine.has_torn_weights)

    def save_on_exit(self) -> None:
        """Saves as the task ends, for any reason. Returns once the checkpoint is complete or has failed. Collective."""
        self._is_ending = True
        with self.on_its_own():
            self.checkpoints.wait()  # if a save that was under way has failed, the one below is a second try
        with self.on_its_own():
            try:
                if self.is_worth_saving:
                    self.save()
                    self.checkpoints.wait()
            except LlmftError as error:
                self._why_not_saved = str(error)
                raise

    def describe_saved_state(self) -> str:
        """Tells the user, after a failure, what is saved and how to continue. No save may be under way."""
        step = self.progress.step
        latest = self.checkpoints.latest
        if latest and latest.progress.step == step:
            text = f"Step {step} is saved in {latest.path}."
        else:
            text = f"The newest checkpoint is {latest.path}." if latest else "Nothing was saved."
            if self._why_not_saved and not (self.failure and self._why_not_saved == self.failure.message):
                text = f"Step {step} could not be saved: {self._why_not_saved} {text}"
            elif step and latest:
                text = f"Step {step} is not saved. {text}"
        can_resume = latest and not self.checkpoints.saves_weights_only
        return f"{text} To continue from there, run with autoresume=true." if can_resume else text

    def save(self, is_autosave: bool = False) -> None:
        """Returns once the state is copied; the writing goes on in the background. Collective."""
        if self.checkpoints.holds(self.progress):
            return
        pending: list[Callable[[], None] | None] = []
        self.tell_hooks(lambda hook: pending.append(hook.before_save(self)))

        def before_manifest() -> None:
            for work in filter(None, pending):
                try:
                    work()
                except Exception as error:  # a log that cannot be written must not cost the weights
                    self._local_failure = self._local_failure or Failure.of(error, self.engine.topology.rank)

        tensors = self.reference_scores() | self.feed.state(self.progress.step)
        for hook in self.hooks:
            for name, tensor in hook.state().items():
                assert HOOKS + name not in tensors, f"two hooks both call their state '{name}'"
                tensors[HOOKS + name] = tensor
        is_breaking_off = bool(self.stop_signal or self._is_ending) and not self.is_finished
        self.checkpoints.save(
            self.progress, tensors, before_manifest, is_autosave=is_autosave, is_breaking_off=is_breaking_off
        )

    def reference_scores(self) -> dict[str, Tensor]:
        """Returns each data set's reference scores, under the name that they have in a checkpoint."""
        sources = (self.source, *self.eval_sources.values())
        return {f"objective/{source.name}": source.reference for source in sources if source.reference is not None}

    def restore_tensors(self, checkpoint: Checkpoint) -> None:
        """Loads the reference scores, and the state of the feed and the hooks. A new eval set or hook has none."""
        self.feed.restore(checkpoint)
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

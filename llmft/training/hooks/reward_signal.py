"""Stops a run whose rewards never tell its samples apart, since it would look finished without having learned."""

from dataclasses import dataclass

from llmft.errors import TaskFailure
from llmft.io import console
from llmft.training.task import Hook, Metrics, Task

MOST_STEPS_WITHOUT_SIGNAL = 20


@dataclass
class RewardSignal(Hook):
    max_new_tokens: int
    _last: Metrics | None = None
    """The last step's metrics, as long as no step of the run has had a signal."""

    def after_step(self, task: Task, metrics: Metrics) -> None:
        lacks_signal = metrics["no_signal_share"] == 1 or metrics["grad_norm"] == 0
        if lacks_signal and task.progress.steps_without_signal == task.progress.step - 1:
            task.record(steps_without_signal=task.progress.step)
            self._last = metrics
        else:
            self._last = None

    def between_steps(self, task: Task) -> None:
        if self._last is None:
            return
        steps = task.progress.step
        problem = f"in all {steps} steps so far, no sample was better than another of its group, so nothing is learned."
        if steps % MOST_STEPS_WITHOUT_SIGNAL == 0:  # so a resumed run gets as many steps to show a signal
            raise TaskFailure(f"{problem} {self._cause(self._last)}")
        if task.is_finished:
            console.warn(f"{problem} {self._cause(self._last)}")

    def _cause(self, metrics: Metrics) -> str:
        if metrics["cut_off_share"]:
            return (
                f"In the last, {metrics['cut_off_share']:.0%} of the samples were cut off. Raise "
                f"objective.max_new_tokens, which is {self.max_new_tokens}, and max_seq_len if it is set."
            )
        if metrics["reward"] is None:
            return "No reward applied to any sample of the last."
        return (
            f"The last one's mean reward was {metrics['reward']:.3g}. Read samples.jsonl. If every answer is wrong, "
            "check the rewards, or teach the format by SFT first. If every one is right, use harder prompts."
        )

"""Makes the run folder this run's, but only once its first step has worked. A start that fails changes nothing."""

from dataclasses import dataclass

from llmft.checkpoint.run_folder import RunFolder
from llmft.training.task import Hook, Metrics, Task


@dataclass
class TakingOver(Hook):
    """It comes before the hooks that write to the folder."""

    folder: RunFolder
    kept_until_step: int
    """What the folder holds from later steps is discarded."""
    _is_taken: bool = False

    def after_step(self, task: Task, metrics: Metrics) -> None:
        self._take_over(task)

    def before_save(self, task: Task) -> None:
        self._take_over(task)

    def after_training(self, task: Task) -> None:
        self._take_over(task)  # a run that had no step left to take

    def _take_over(self, task: Task) -> None:
        if not self._is_taken:
            self.folder.discard_after(self.kept_until_step, task.checkpoints.saver.loaded)
            self._is_taken = True

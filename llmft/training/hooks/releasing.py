"""Frees the memory of an adapter that has ended, while the job's others train on."""

from llmft.training.task import Hook, Task


class Releasing(Hook):
    """It must be the first of a task's hooks, so that it is the last to run at the end."""

    _is_released = False

    def after_training(self, task: Task) -> None:
        if self._is_released:  # an earlier hook's failure on another rank has become known since
            return
        self._is_released = True
        task.updater.optimizer.moments.clear()
        task.policy.start_weights.clear()
        task.engine.free_adapter()

    def after_failure(self, task: Task) -> None:
        self.after_training(task)

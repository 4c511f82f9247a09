"""The hooks that act when a task ends. A solo run gets `FinalSummary`, and a job's adapter gets `ReleaseAdapter`."""

import shlex
from dataclasses import dataclass

from llmft.checkpoint.best import best_saved, remark_on_unsaved_best
from llmft.io import console
from llmft.io.progress import is_in_a_notebook
from llmft.io.user_code import TRUST_FLAG
from llmft.objectives.base import RowKind
from llmft.training.task import Hook, Task


@dataclass
class FinalSummary(Hook):
    """Says where a finished run's results are, and what to do next."""

    is_local = True

    folder: str
    run_name: str
    start_step: int
    model_has_code: bool
    evaluation_has_code: bool
    """Commands import no code that only a checkpoint names, so those that need it are shown with `TRUST_FLAG`."""
    evaluation_has_objects: bool
    """No command can reach a function that exists only in the user's Python process."""

    def after_training(self, task: Task) -> None:
        progress = task.progress
        checkpoint = task.checkpoints.latest_path
        if not task.is_done:  # a signal has stopped it
            return
        if task.reason_to_stop and (progress.step < task.total_steps or progress.step == self.start_step):
            console.say(f"Stopped early at step {progress.step}: {task.reason_to_stop}.")
        elif progress.step == self.start_step:
            console.say(f"The run had already finished at step {progress.step}. Raise max_duration to go on.")
        else:
            console.say(f"Finished at step {progress.step}.")
        if progress.skipped_steps:
            console.say(f"Skipped     {progress.skipped_steps:,} of the updates; metrics.jsonl names their rows")
        console.say(f"Checkpoint  {checkpoint}")
        source = self.folder if checkpoint.startswith(self.folder) else checkpoint
        criterion = task.checkpoints.identity.criterion
        has_evals = console.is_first_rank() and progress.best_eval_loss is not None
        best = best_saved(self.folder, task.checkpoints.identity, progress) if has_evals else None
        if best and best.step != progress.step:
            source = best.path
            finder = "the run's folder stands for it" if task.checkpoints.identity.means_best else "--best finds it too"
            console.say(f"Best        {source} ({criterion.title} {criterion.shown(best.loss)}); {finder}")
        if remark := remark_on_unsaved_best(progress, best, criterion):
            console.notice(remark)
        console.say(f"Metrics     metrics.jsonl and loss.png in {self.folder}")
        is_in_python = self.evaluation_has_objects or is_in_a_notebook()
        suggestions = self._calls(source) if is_in_python else self._commands(source, task)
        if progress.eval_loss is None:
            del suggestions["Compare it"]
        for label, suggestion in suggestions.items():
            console.say(console.labelled(label, suggestion))

    def _commands(self, source: str, task: Task) -> dict[str, str]:
        trusted = f"{shlex.quote(source)} {TRUST_FLAG}"
        model = trusted if self.model_has_code else shlex.quote(source)
        rows = " --input rows.jsonl --output scores.jsonl" if task.objective.rows == RowKind.RANKED else ""
        return {
            "Try it": f"llmft generate {model}{rows}",
            "Compare it": f"llmft eval {trusted if self.evaluation_has_code else model}",
            "Look at it": f"llmft report {shlex.quote(self.folder)}",
            "Export it": f"llmft export-hf {model} {shlex.quote(self.run_name + '-hf')}",
        }

    def _calls(self, source: str) -> dict[str, str]:
        """The process that has trained the run already trusts the functions of its recipe."""
        trust = ", trust_remote_code=True" if self.model_has_code else ""
        return {
            "Try it": f"llmft.generate({source!r}, ['Hello']{trust})",
            "Compare it": f"llmft.evaluate({source!r}{trust})",
            "Export it": f"llmft.export_hf({source!r}, {self.run_name + '-hf'!r}{trust})",
        }


class ReleaseAdapter(Hook):
    """Frees the memory of an adapter that has ended, while the job's other adapters train on.

    It must be the first of a task's hooks, so that it is the last to run at the end.
    """

    _is_released = False

    def after_training(self, task: Task) -> None:
        if self._is_released:  # `after_failure` follows if another rank reports a hook's failure afterwards
            return
        self._is_released = True
        task.updater.optimizer.moments.clear()
        task.policy.start_weights.clear()
        task.engine.free_adapter()

    def after_failure(self, task: Task) -> None:
        self.after_training(task)

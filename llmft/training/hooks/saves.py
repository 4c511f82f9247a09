"""The hooks that manage what a run stores: they take over the run folder, and save and export at intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llmft.checkpoint.run_folder import RunFolder
from llmft.config.durations import Duration
from llmft.config.monitoring import HfCheckpointer
from llmft.distributed.agreement import on_first_rank
from llmft.errors import ExportError, LlmftError
from llmft.io import storage
from llmft.io.user_code import calling, describe
from llmft.training.hooks.run_logs import MetricsFile
from llmft.training.task import EvalResults, Hook, Metrics, Task


@dataclass
class FolderTakeover(Hook):
    """Makes the run folder this run's once the first step has worked, so that a start that fails changes nothing.

    It must come before the hooks that write to the folder.
    """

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


@dataclass
class PeriodicSave(Hook):
    """Saves at an interval. The loop itself saves at the end, and when too much time has passed without a save."""

    interval: Duration

    def between_steps(self, task: Task) -> None:
        if task.is_due(self.interval):
            task.save()


@dataclass
class PeriodicExport(Hook):
    """The recipe's `hf_checkpointer` callback, which exports the model during training."""

    settings: HfCheckpointer
    export_hf: Callable[..., Any]
    metrics_file: MetricsFile | None
    """Draws the plot that the model card shows. Only the first rank has one."""
    run_name: str

    def after_step(self, task: Task, metrics: Metrics) -> None:
        self._note_if_due(task)

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        self._note_if_due(task)  # the evaluation may have ended the run

    def _note_if_due(self, task: Task) -> None:
        """Checkpoints hold this flag, so an export that a failure has prevented is made when the run resumes."""
        if task.is_due(self.settings.save_interval):
            task.record(export_is_due=True)

    def between_steps(self, task: Task) -> None:
        if task.progress.export_is_due:
            task.save()
            task.checkpoints.wait()
            on_first_rank(task.engine.topology.channel, lambda: self._export(task))
            task.record(export_is_due=False)
            task.save()

    def _export(self, task: Task) -> None:
        settings = self.settings
        identity = task.checkpoints.identity
        progress = task.progress
        out = storage.join(settings.save_folder, "huggingface", settings.huggingface_folder_name)
        for name, value in {"run_name": self.run_name, "batch": progress.step, "epoch": progress.epoch}.items():
            out = out.replace(f"{{{name}}}", str(value))
        options = {"adapter": identity.lora is not None, "dtype": settings.precision, "overwrite": settings.overwrite}

        def failure(error: BaseException) -> ExportError:
            reason = str(error) if isinstance(error, LlmftError) else f"{describe(error)}."
            return ExportError(f"callbacks.hf_checkpointer: {reason} `llmft export-hf` can make this export later.")

        with calling(failure):  # the model may bring its own code
            if self.metrics_file:
                self.metrics_file.plot()
            self.export_hf(task.checkpoints.latest_path, out, **options)

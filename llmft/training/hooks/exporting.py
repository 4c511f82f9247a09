"""The `hf_checkpointer` callback: exports during training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llmft import storage
from llmft.checkpoint.agreement import on_first_rank
from llmft.config.monitoring import HfCheckpointer
from llmft.errors import ExportError, LlmftError
from llmft.training.hooks.run_logs import MetricsFile
from llmft.training.task import EvalResults, Hook, Metrics, Task
from llmft.user_code import calling, describe


@dataclass
class Exporting(Hook):
    settings: HfCheckpointer
    export_hf: Callable[..., Any]
    metrics_file: MetricsFile | None
    """On the first rank. It draws the plot that the model card shows."""
    run_name: str

    def after_step(self, task: Task, metrics: Metrics) -> None:
        self._note_if_due(task)

    def after_evaluation(self, task: Task, results: EvalResults) -> None:
        self._note_if_due(task)  # the evaluation may have ended the run

    def _note_if_due(self, task: Task) -> None:
        """Checkpoints hold this, so an export that a failure has prevented is made when the run resumes."""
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
        settings, identity, progress = self.settings, task.checkpoints.identity, task.progress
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

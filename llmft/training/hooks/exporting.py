"""The `hf_checkpointer` callback: exports during training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llmft import storage
from llmft.config.monitoring import HfCheckpointer
from llmft.training.hooks.metrics_file import MetricsFile
from llmft.training.task import Hook, Metrics, Task


@dataclass
class Exporting(Hook):
    settings: HfCheckpointer
    export_hf: Callable[..., Any]
    metrics_file: MetricsFile | None
    """On the first rank. It draws the plot that the model card shows."""
    run_name: str

    def after_step(self, task: Task, metrics: Metrics) -> None:
        if task.is_due(self.settings.save_interval):
            task.save()
            task.checkpoints.saver.wait()
            task.engine.on_first_rank(lambda: self._export(task))

    def _export(self, task: Task) -> None:
        if self.metrics_file:
            self.metrics_file.plot()
        settings, identity, progress = self.settings, task.checkpoints.identity, task.progress
        folder = settings.save_folder
        if task.name and task.name not in folder.split("/"):  # or a job's adapters would replace each other's exports
            folder = storage.join(folder, task.name)
        out = storage.join(folder, "huggingface", settings.huggingface_folder_name)
        for name, value in {"run_name": self.run_name, "batch": progress.step, "epoch": progress.epoch}.items():
            out = out.replace(f"{{{name}}}", str(value))
        options = {"adapter": identity.lora is not None, "dtype": settings.precision, "overwrite": settings.overwrite}
        self.export_hf(task.checkpoints.latest, out, **options)

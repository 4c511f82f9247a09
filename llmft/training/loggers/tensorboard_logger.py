"""Logs to TensorBoard. Each start writes a new event file, which hides any later steps in the earlier files."""

import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llmft.config.monitoring import TensorBoard
from llmft.io import storage
from llmft.training.loggers.base import Logger, numbers_in
from llmft.training.task import Metrics, Task

_FLUSH_SECONDS = 10


class TensorBoardLogger(Logger):
    title = "TensorBoard"

    def __init__(self, settings: TensorBoard, save_folder: str, run_name: str, kept_until_step: int) -> None:
        self._log_dir = settings.log_dir
        self._run_name = run_name
        self._kept_until_step = kept_until_step
        self._folder = storage.join(save_folder, "tensorboard")
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        """A local folder for the event file, which each flush uploads, since S3 cannot append to a file."""
        self._writer: Any = None

    def start(self, task: Task) -> None:
        if self._log_dir:
            self._folder = storage.join(storage.normalize(self._log_dir), *filter(None, [self._run_name, task.name]))

    def log(self, line: Metrics) -> None:
        self._writer = self._writer or self._open()  # opened late, since a start that fails must change nothing
        for name, number in numbers_in(line).items():
            self._writer.add_scalar(name, number, line["step"])
        for name, text in line.items():
            if name.startswith("samples/"):  # indented as a code block, or the text would be rendered as Markdown
                self._writer.add_text(name, textwrap.indent(text, "    "), line["step"])

    def before_save(self, task: Task) -> Callable[[], None]:
        def flush() -> None:
            with self.guarded():
                self._flush()

        return flush

    def finish(self, has_failed: bool) -> None:
        self._flush()
        if self._writer:
            self._writer.close()
        if self._scratch:
            self._scratch.cleanup()

    def _open(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        if storage.is_remote(self._folder):
            self._scratch = tempfile.TemporaryDirectory(prefix="llmft-tensorboard-")
        first_step = self._kept_until_step + 1 if self._kept_until_step else 0
        folder = self._scratch.name if self._scratch else storage.absolute(self._folder)
        return SummaryWriter(folder, purge_step=first_step, flush_secs=_FLUSH_SECONDS)

    def _flush(self) -> None:
        if self._writer:
            self._writer.flush()
        if self._scratch:
            for file in Path(self._scratch.name).iterdir():
                storage.write_bytes(storage.join(self._folder, file.name), file.read_bytes())

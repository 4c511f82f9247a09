"""Sends what happens in a run to the screen, to `metrics.jsonl` and to wandb. Only the first rank writes."""

import shlex
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from llmft import console
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.config.recipe import Recipe
from llmft.errors import Interrupted
from llmft.training import loss_plot
from llmft.training.display import Display
from llmft.training.metrics_file import MetricsFile
from llmft.training.monitors import Monitors
from llmft.training.step import Stepper
from llmft.training.wandb_logger import WandbLogger


class Reporter:
    def __init__(
        self,
        recipe: Recipe,
        folder: RunFolder,
        identity: RunIdentity,
        start_step: int,
        keeps_lines: bool,
        total_steps: int,
        stepper: Stepper,
    ) -> None:
        self._recipe, self._folder, self._start_step, self._total_steps = recipe, folder, start_step, total_steps
        self._monitors = Monitors(recipe.callbacks, stepper, total_steps)
        is_first, wandb = stepper.passes.topology.is_first, recipe.loggers.wandb
        self._file = MetricsFile(folder, start_step if keeps_lines else 0) if is_first else None
        self._wandb = WandbLogger(wandb, recipe, identity) if is_first and wandb else None
        self._display = Display(recipe, start_step, total_steps) if is_first else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._display:
            self._display.close()
        if self._wandb:
            self._wandb.close(exit_code=int(error is not None and not isinstance(error, Interrupted)))

    def step(self, line: dict[str, Any], to_console: bool) -> None:
        """Collective."""
        self._log(line | self._monitors.columns(line))
        if self._display:
            self._display.step(line, to_console)

    def evaluation(self, step: int, results: dict[str, dict[str, float]]) -> None:
        for label, metrics in results.items():
            name = {} if label == "eval" else {"eval_label": label}
            line = {"step": step, **name, **{f"eval_{key}": value for key, value in metrics.items()}}
            self._log(line, prefix=f"{label}/" if name else "")
            values = "  ".join(
                f"{key.replace('_', ' ')} {value:.4f}" for key, value in metrics.items() if key != "examples"
            )
            self._say(f"{'eval ' * bool(name)}{label} at step {step}  {values}  ({metrics['examples']:,} examples)")

    def samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        for prompt, answer in samples:
            shown = " ".join(prompt.split())
            self._say(f"sample at step {step}  {'...' * (len(shown) > 120)}{shown[-120:]}\n  -> {answer.strip()}")
        if self._wandb:
            self._wandb.log({"step": step, **{f"samples/{i}": answer for i, (_, answer) in enumerate(samples)}})

    def snapshot(self) -> Callable[[], None]:
        """A checkpoint becomes whole only after this has run, so a resume finds all of its steps' lines."""
        return self._file.snapshot() if self._file else lambda: None

    def plot(self) -> None:
        if self._file and self._file.lines:
            self._folder.write_file("loss.png", loss_plot.draw(self._file.lines, self._recipe.run_name))

    def finish(self, progress: Progress, checkpoint: str, is_interrupted: bool) -> None:
        if self._display:
            self._display.close()
        self.plot()
        if is_interrupted:
            return
        if progress.step == self._start_step:
            console.say(f"The run had already finished at step {progress.step}. Raise max_duration to go on.")
        elif progress.step < self._total_steps:
            console.say(f"Stopped early at step {progress.step}: the eval loss no longer falls.")
        else:
            console.say(f"Finished at step {progress.step}.")
        console.say(f"Checkpoint  {checkpoint}")
        source = self._folder.path if checkpoint.startswith(self._folder.path) else checkpoint
        if progress.best_step and progress.best_step != progress.step:
            source = f"{self._folder.path}/ep{progress.best_epoch}-ba{progress.best_step}"
            console.say(f"Best        {source} (eval loss {progress.best_eval_loss:.4f})")
        console.say(f"Metrics     metrics.jsonl and loss.png in {self._folder.path}")
        console.say(f"Try it      llmft generate {shlex.quote(source)}")
        if progress.eval_loss is not None:
            console.say(f"Compare it  llmft eval {shlex.quote(source)}")
        console.say(f"Export it   llmft export-hf {shlex.quote(source)} {shlex.quote(self._recipe.run_name + '-hf')}")

    def _log(self, line: dict[str, Any], prefix: str = "") -> None:
        if self._file:
            self._file.add(line)
        if self._wandb:
            self._wandb.log({key if key == "step" else prefix + key: value for key, value in line.items()})

    def _say(self, text: str) -> None:
        if self._display:
            self._display.say(text)

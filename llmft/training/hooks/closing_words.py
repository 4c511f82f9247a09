"""Says where a finished run's results are, and what to do next."""

import shlex
from dataclasses import dataclass

from llmft import console
from llmft.training.task import Hook, Task


@dataclass
class ClosingWords(Hook):
    folder: str
    run_name: str
    start_step: int

    def after_training(self, task: Task) -> None:
        progress, checkpoint = task.progress, task.checkpoints.latest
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
        if progress.best_step and progress.best_step != progress.step:
            source = f"{self.folder}/ep{progress.best_epoch}-ba{progress.best_step}"
            console.say(f"Best        {source} (eval loss {progress.best_eval_loss:.4f})")
        console.say(f"Metrics     metrics.jsonl and loss.png in {self.folder}")
        console.say(f"Try it      llmft generate {shlex.quote(source)}")
        if progress.eval_loss is not None:
            console.say(f"Compare it  llmft eval {shlex.quote(source)}")
        console.say(f"Export it   llmft export-hf {shlex.quote(source)} {shlex.quote(self.run_name + '-hf')}")

"""Reports the end of a job of several adapters: a ranked table, `summary.json`, one plot, and what to do next."""

import json
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llmft.checkpoint.catalog import checkpoint_name
from llmft.checkpoint.run_folder import RunFolder
from llmft.config.sweep import Overrides, Sweep
from llmft.io import console, storage
from llmft.training.halving import best_first
from llmft.training.hooks import loss_plot
from llmft.training.hooks.run_logs import MetricsFile
from llmft.training.task import Task

NAME = "summary.json"


@dataclass(frozen=True)
class Standing:
    task: Task
    overrides: Overrides
    eval_loss: float | None
    """The eval loss of `source`."""
    source: str
    """What to export: the adapter's run folder or, with `save_best`, its best checkpoint."""


def rank(tasks: Sequence[Task], overrides: Mapping[str, Overrides | None], folder: RunFolder) -> list[Standing]:
    """Ranks the adapters, best first. Those that a halving stopped follow the rest, and those with no loss are last."""
    standings = []
    for task in sorted(tasks, key=lambda task: bool(task.failure)):
        progress = task.progress
        source = storage.join(folder.path, task.name)
        loss = progress.current_eval_loss
        if progress.best_step and progress.best_epoch is not None and progress.best_step != progress.step:
            loss = progress.best_eval_loss
            source = storage.join(source, checkpoint_name(progress.best_epoch, progress.best_step))
        is_known = not task.failure and loss is not None and math.isfinite(loss)
        standings.append(Standing(task, overrides[task.name] or {}, loss if is_known else None, source))
    by_loss = [standings[index] for index in best_first([standing.eval_loss for standing in standings])]
    return sorted(by_loss, key=lambda standing: (standing.eval_loss is None, _has_lost(standing.task)))


def _has_lost(task: Task) -> bool:
    """Whether a halving has stopped the adapter before its last step."""
    return task.progress.step < task.total_steps and task.is_cut_short


def write_files(standings: list[Standing], folder: RunFolder, title: str) -> None:
    """Writes `summary.json` and the plot of every adapter's losses. Only the first rank calls this."""
    summary = []
    curves = {}
    for standing in standings:
        task = standing.task
        criterion = task.checkpoints.identity.criterion
        value = None if standing.eval_loss is None else criterion.value_of(standing.eval_loss)
        row = {"name": task.name, "overrides": standing.overrides, "steps": task.progress.step}
        summary.append(row | {f"eval_{criterion.name}": value})
        for hook in task.hooks:
            if isinstance(hook, MetricsFile):
                curves[task.name] = hook.lines
    folder.write_file(NAME, json.dumps(summary, indent=1).encode())
    folder.write_file(loss_plot.NAME, loss_plot.draw_together(curves, title))


def print_table(standings: list[Standing], sweep: Sweep | None, folder: RunFolder, run_name: str) -> None:
    criterion = standings[0].task.checkpoints.identity.criterion
    rows = [["", "adapter", "steps", criterion.title, ""]]
    for place, standing in enumerate(standings, 1):
        task = standing.task
        loss = "-" if standing.eval_loss is None else criterion.shown(standing.eval_loss)
        rows.append([str(place), task.name, f"{task.progress.step:,}", loss, _ending_of(task)])
    console.say("\n" + console.table(rows, "rlrrl"))
    console.say(f"\nResults     {NAME}, {loss_plot.NAME} and each adapter's run folder are in {folder.path}")
    console.say(f"Look at it  llmft report {shlex.quote(folder.path)}")
    best = standings[0]
    if best.task.failure or (sweep and best.eval_loss is None):
        return
    if sweep:
        settings = " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in best.overrides.items())
        console.say(f"Winner      {settings}")
    source = shlex.quote(best.source)
    out = shlex.quote(f"{run_name}-hf" if sweep else f"{best.task.name}-hf")
    console.say(console.labelled("Try it" if sweep else "Try one", f"llmft generate {source}"))
    console.say(f"Export it   llmft export-hf {source} {out}")
    lowest = standings[best_first([standing.eval_loss for standing in standings])[0]]
    if _has_lost(lowest.task) and lowest is not best:
        console.notice(
            f"{lowest.task.name} had a better {criterion.title} when it was stopped than the winner has at its end, so "
            "the winner may have trained too long. save_best: true ranks each by its best step"
        )
    for key, edge in sweep.edges(best.overrides).items() if sweep else ():
        console.notice(
            f"the best {key}, {best.overrides[key]}, is the {edge} in the grid, so a better one may lie beyond that "
            "edge. Add values there and run again with autoresume=true, which trains only the new ones"
        )


def _ending_of(task: Task) -> str:
    if task.failure:
        return "failed"
    if task.progress.step < task.total_steps and task.reason_to_stop:
        return f"stopped: {task.reason_to_stop.partition('. ')[0]}"
    return f"{task.progress.skipped_steps:,} updates skipped" if task.progress.skipped_steps else ""

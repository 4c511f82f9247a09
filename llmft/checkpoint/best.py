"""Finds a run's checkpoint of lowest eval loss, whether or not the run had `save_best`."""

import json
import math
import posixpath
from contextlib import suppress
from dataclasses import dataclass

from llmft import console, storage
from llmft.checkpoint import catalog
from llmft.checkpoint.opening import Checkpoint, open_checkpoint, read_state
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.errors import CheckpointError

METRICS_FILE = "metrics.jsonl"


@dataclass(frozen=True)
class Evaluated:
    loss: float
    step: int
    path: str


def newest_or_best(newest: Checkpoint, wants_best: bool) -> Checkpoint:
    """Either way, the user is told if the other one, or a step that was not saved, is better."""
    folder, progress = posixpath.dirname(newest.path), newest.progress
    best = best_saved(folder, newest.identity, progress)
    if wants_best and best is None:
        raise CheckpointError(
            f"--best: no checkpoint in {folder} has an eval loss. Leave --best out; or train with an eval set and "
            "save_best: true."
        )
    if not wants_best and best and best.step != progress.step:
        last = "" if progress.eval_loss is None else f", whose eval loss is {progress.eval_loss:.4f}"
        console.notice(
            f"this is the newest checkpoint, of step {progress.step:,}{last}. At step {best.step:,} the eval loss "
            f"was {best.loss:.4f}; --best takes that one"
        )
    elif remark := remark_on_unsaved_best(progress, best):
        console.notice(remark)
    return open_checkpoint(best.path) if wants_best and best and best.step != progress.step else newest


def remark_on_unsaved_best(progress: Progress, best: Evaluated | None) -> str | None:
    lowest, kept = progress.best_eval_loss, best.loss if best else progress.eval_loss
    if lowest is None or kept is None or kept <= lowest:
        return None
    return (
        f"the eval loss was lowest, at {lowest:.4f} against {kept:.4f}, at a step that has no checkpoint. "
        "save_best: true keeps such a step, and a lower learning rate or a shorter run may avoid the rise"
    )


def best_saved(folder: str, identity: RunIdentity, progress: Progress) -> Evaluated | None:
    """`identity` and `progress` are the newest checkpoint's. Of equal losses, the later one wins."""
    losses = _eval_losses(folder)
    if progress.best_step and progress.best_eval_loss is not None:
        losses[progress.best_step] = progress.best_eval_loss
    slots = [slot for slot in catalog.current_slots(folder) if slot.step in losses and slot.step <= progress.step]
    for slot in sorted(slots, key=lambda slot: losses[slot.step]):
        # A resume may have changed what the eval loss means. The run's record of the lowest then began anew.
        if progress.best_eval_loss is not None and losses[slot.step] < progress.best_eval_loss:
            continue
        with suppress(CheckpointError):
            if read_state(slot.path).identity.eval_fingerprint in (None, identity.eval_fingerprint):
                return Evaluated(losses[slot.step], slot.step, slot.path)
    return None


def _eval_losses(folder: str) -> dict[int, float]:
    """Of the first eval set, by step."""
    losses: dict[int, float] = {}
    with suppress(storage.MissingFile):
        for text in storage.read_bytes(storage.join(folder, METRICS_FILE)).splitlines():
            with suppress(ValueError, TypeError, KeyError):  # a line that a kill cut short
                if b'"eval_loss"' in text:
                    line = json.loads(text)
                    losses.setdefault(line["step"], math.inf if line["eval_loss"] is None else line["eval_loss"])
    return {step: loss for step, loss in losses.items() if math.isfinite(loss)}

"""Finds a run's best checkpoint, by its eval loss or by `best_by`, whether or not the run had `save_best`."""

import math
import posixpath
from contextlib import suppress
from dataclasses import dataclass

from llmft.checkpoint import catalog
from llmft.checkpoint.reader import Checkpoint, open_checkpoint, read_state
from llmft.checkpoint.state import Progress, RunIdentity
from llmft.errors import CheckpointError, StorageError
from llmft.io import console
from llmft.types.criterion import Criterion


@dataclass(frozen=True)
class Evaluated:
    """A checkpoint whose weights have an eval loss."""

    loss: float
    step: int
    path: str


def newest_or_best(newest: Checkpoint, wants_best: bool) -> Checkpoint:
    """Chooses the checkpoint to use: the best if it is asked for or the run has early stopping, or else the newest.

    The user is told if another step is better than the one that is chosen.
    """
    folder = posixpath.dirname(newest.path)
    progress = newest.progress
    criterion = newest.identity.criterion
    best = best_saved(folder, newest.identity, progress)
    if wants_best and best is None:
        raise CheckpointError(
            f"--best: no checkpoint in {folder} has an {criterion.title}. Leave --best out; or train with an eval "
            "set and save_best: true."
        )
    if not wants_best and newest.identity.means_best and best and best.step != progress.step:
        console.notice(f"this run has early stopping, so it stands for its best checkpoint, {best.path}")
        wants_best = True
    elif not wants_best and best and best.step != progress.step:
        loss = progress.current_eval_loss
        last = "" if loss is None else f", whose {criterion.title} is {criterion.shown(loss)}"
        console.notice(
            f"this is the newest checkpoint, of step {progress.step:,}{last}. At step {best.step:,} the "
            f"{criterion.title} was {criterion.shown(best.loss)}; --best takes that one"
        )
    elif remark := remark_on_unsaved_best(progress, best, criterion):
        console.notice(remark)
    return open_checkpoint(best.path) if wants_best and best and best.step != progress.step else newest


def remark_on_unsaved_best(progress: Progress, best: Evaluated | None, criterion: Criterion) -> str | None:
    """Returns a notice for the user if the eval loss was lowest at a step that has no checkpoint."""
    lowest = progress.best_eval_loss
    kept = best.loss if best else progress.current_eval_loss
    if lowest is None or kept is None or kept <= lowest:
        return None
    return (
        f"the {criterion.title} was {'lowest' if criterion.is_lower_better else 'highest'}, at "
        f"{criterion.shown(lowest)} against {criterion.shown(kept)}, at a step that has no checkpoint. save_best: true "
        "keeps such a step, and a lower learning rate or a shorter run may avoid the change for the worse"
    )


def best_saved(folder: str, identity: RunIdentity, progress: Progress) -> Evaluated | None:
    """Finds the folder's checkpoint of lowest eval loss. Of two with equal losses, the later one wins.

    `identity` and `progress` are those of the newest checkpoint.
    """
    if (lowest := progress.best_eval_loss) is None:
        return None
    evaluated = []
    for slot in catalog.current_slots(folder):
        with suppress(CheckpointError, StorageError):
            state = read_state(slot.path)
            loss = state.progress.current_eval_loss
            # A resume may have changed the eval data, which resets `best_eval_loss`. Losses from before that change
            # cannot be compared: they have another fingerprint, or they lie below the run's lowest.
            is_alike = state.identity.eval_fingerprint in (None, identity.eval_fingerprint)
            if loss is not None and is_alike and slot.step <= progress.step and lowest <= loss < math.inf:
                evaluated.append(Evaluated(loss, slot.step, slot.path))
    return min(evaluated, key=lambda checkpoint: checkpoint.loss, default=None)


def meant_by(folder: str, newest: str, identity: RunIdentity, progress: Progress) -> str:
    """Returns the path of the checkpoint that a run folder stands for. The other arguments describe its newest."""
    best = best_saved(folder, identity, progress) if identity.means_best else None
    return best.path if best else newest

"""The errors that llmft raises on purpose. Each message names the file, line or key, and the fix."""

import difflib
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


class LlmftError(Exception):
    """The base of every error below. The command line prints the message and exits with `exit_status`."""

    exit_status = 2
    is_shared = False
    """Whether every rank has raised it at the same point, so that the ranks can still work together."""
    is_orderly = False
    """Whether every rank ends the command with it, so that each can wait until the others have closed their files."""


class RecipeError(LlmftError):
    """A key, value or path in the recipe or on the command line is wrong."""


class DataError(LlmftError):
    """A data file, a row or the chat template cannot be used."""


class ModelError(LlmftError):
    """The base model, the tokenizer or an adapter cannot be found or used."""


class LayoutError(LlmftError):
    """The parallel layout is impossible, or does not fit, for this model on these devices."""


class CheckpointError(LlmftError):
    """A checkpoint is missing, damaged or from another run, or the run folder is taken."""


class Damage(CheckpointError):
    """A checkpoint is not whole. An earlier one may be."""


class StorageError(LlmftError):
    """A local or remote path cannot be read or written."""


class ExportError(LlmftError):
    """A model cannot be exported or pushed as asked."""


class TrainingError(LlmftError):
    """Training itself failed: the loss is not finite, or a rank crashed."""

    exit_status = 1


class TaskFailure(TrainingError):
    """One task cannot go on, and every rank finds that out at the same time. A job's other adapters can."""

    is_shared = True


class Interrupted(LlmftError):
    """A signal stopped the run. If training had begun, it was saved first."""

    def __init__(self, message: str, signal_number: int = 15, is_orderly: bool = True) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number
        self.is_orderly = is_orderly


@dataclass(frozen=True)
class Failure:
    """An error as plain values, so that one rank can send it to the other ranks or to the launcher."""

    kind: str
    """The name of a class in this module."""
    message: str
    status: int
    silent_ranks: Sequence[int] = ()
    """Those that hang, and so cannot report it."""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if not isinstance(error, LlmftError):
            trace = "".join(traceback.format_exception(error)).rstrip()
            return cls("TrainingError", f"rank {rank} crashed:\n{trace}", TrainingError.exit_status)
        nearest_class_here = next(kind for kind in type(error).__mro__ if kind.__module__ == __name__)
        return cls(nearest_class_here.__name__, str(error), error.exit_status)

    def as_error(self) -> LlmftError:
        error: LlmftError = globals()[self.kind](self.message)
        error.exit_status = self.status
        error.is_shared = True
        return error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    return f" Did you mean '{by_lowercase[matches[0]]}'?" if matches else ""


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's message, or the kind of error if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__

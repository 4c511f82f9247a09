"""Keeps Python's garbage collector from slowing down the start and the end of llmft's own processes."""

import atexit
import gc

_USUAL_THRESHOLD = gc.get_threshold()[0]
_THRESHOLD_WHILE_IMPORTING = 200_000


def begin() -> None:
    """Importing torch and transformers makes a million objects that stay, and collecting would walk them many times."""
    gc.set_threshold(_THRESHOLD_WHILE_IMPORTING)
    atexit.register(gc.freeze)  # or the interpreter walks them twice more as it exits


def end() -> None:
    """Call this before a model is built, since garbage may then hold a device's memory."""
    if gc.get_threshold()[0] == _THRESHOLD_WHILE_IMPORTING:
        gc.set_threshold(_USUAL_THRESHOLD)

"""Work that ranks do together, so that one rank's failure is every rank's, with the same message."""

import traceback
from collections.abc import Callable
from typing import Any

from llmft.checkpoint.manifest import Damage
from llmft.errors import CheckpointError, LlmftError, StorageError, TrainingError
from llmft.topology import Channel

_KINDS = {kind.__name__: kind for kind in (Damage, CheckpointError, StorageError, TrainingError)}


def on_every_rank(channel: Channel, compute: Callable[[], Any]) -> list[Any]:
    """Every rank's result, which must be JSON. If any rank fails, all raise the first such rank's error."""
    if channel.group is None:
        return channel.gather(compute())
    try:
        outcome = {"value": compute()}
    except LlmftError as error:
        kind = next((name for name, known in _KINDS.items() if isinstance(error, known)), "TrainingError")
        outcome = {"error": kind, "message": f"rank {channel.rank}: {error}" if channel.rank else str(error)}
    except Exception:
        outcome = {"error": "TrainingError", "message": f"rank {channel.rank} failed:\n{traceback.format_exc()}"}
    outcomes = channel.gather(outcome)
    for outcome in outcomes:
        if "error" in outcome:
            raise _KINDS[outcome["error"]](outcome["message"])
    return [outcome["value"] for outcome in outcomes]


def on_first_rank(channel: Channel, compute: Callable[[], Any]) -> Any:
    """Rank 0's result, or its error, on every rank."""
    return on_every_rank(channel, compute if channel.rank == 0 else lambda: None)[0]

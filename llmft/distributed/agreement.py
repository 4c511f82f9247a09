"""Runs a function across the ranks so that, if it fails on one, they all raise the same error."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from llmft.distributed.topology import Channel, Topology
from llmft.errors import Failure, LlmftError


def on_every_rank(channel: Channel, compute: Callable[[], Any], catching: type[Exception] = Exception) -> list[Any]:
    """Returns every rank's result, which must be JSON. If any rank fails, all raise the lowest failing rank's error.

    If `compute` runs collectives itself, `catching` must name only errors that are raised after the last of them.
    """
    if channel.group is None:
        return channel.gather(compute())
    try:
        outcome = {"value": compute()}
    except catching as error:
        failure = Failure.of(error, channel.rank)
        if isinstance(error, LlmftError) and channel.rank > 0:  # the fault may lie with this rank's disk alone
            failure = replace(failure, message=f"rank {channel.rank}: {error}")
        outcome = {"failure": asdict(failure)}
    outcomes = channel.gather(outcome)
    for outcome in outcomes:
        if "failure" in outcome:
            raise Failure(**outcome["failure"]).as_error()
    return [outcome["value"] for outcome in outcomes]


def on_first_rank(channel: Channel, compute: Callable[[], Any]) -> Any:
    """Runs `compute` on rank 0 only. Every rank gets its result, or raises its error."""
    return on_every_rank(channel, compute if channel.rank == 0 else lambda: None)[0]


def on_first_of_node(topology: Topology, compute: Callable[[], Any]) -> Any:
    """Runs `compute` on each node's first rank, whose result the node's ranks get. If one fails, all ranks raise."""
    results = on_every_rank(topology.channel, compute if topology.local_rank == 0 else lambda: None)
    return results[topology.rank - topology.local_rank]

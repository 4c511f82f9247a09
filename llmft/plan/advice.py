"""What to change after a rank has run out of memory."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

import torch

from llmft import device as devices
from llmft.config.recipe import Recipe
from llmft.console import format_bytes
from llmft.plan.changes import Change, changes_that_fit, levers, savings
from llmft.plan.estimate import open_planner
from llmft.plan.hardware import Hardware
from llmft.plan.workload import Inputs
from llmft.topology import Topology

_SECONDS = 10  # no further change is looked for after this, since the other ranks are waiting
_LAST_RESORT = "Use more ranks, or a smaller model. `llmft plan` shows where the memory goes."


def out_of_memory_advice(recipe: Recipe, topology: Topology) -> str:
    """Runs in a failing rank, so it sends nothing, allocates nothing on the device, and never raises."""
    with suppress(Exception):
        device, world_size = topology.device, topology.world_size
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        hardware = Hardware(world_size, devices.dedicated_memory(device), device.type == "cuda", per_node)
        with suppress(Exception), torch.random.fork_rng(devices=[]):
            return _with_figures(recipe, hardware)
        if keys := [" ".join(lever.overrides) for lever in levers(recipe, hardware)]:
            return "Each of these may help:" + "".join(f"\n  {line}" for line in keys)
    return _LAST_RESORT


def _with_figures(recipe: Recipe, hardware: Hardware) -> str:
    deadline = time.monotonic() + _SECONDS
    with open_planner(recipe, Inputs()) as planner:
        estimate = planner.estimate(recipe, hardware, grows=False)
        need = (
            f"With examples of {estimate.workload.longest:,} tokens, a rank needs about {format_bytes(estimate.peak)}"
        )
        if hardware.usable and not estimate.fits:
            need += f", and {format_bytes(hardware.usable)} are usable"
            lead, changes = "Each of these would fit:", changes_that_fit(planner, estimate)
        else:
            need += ", which should fit unless something else is using the memory" * bool(estimate.fits)
            lead, changes = "Each of these needs less:", savings(planner, estimate)
        lines = "".join(f"\n  {change}" for change in _until(deadline, changes))
    return f"{need}. {lead + lines if lines else _LAST_RESORT}"


def _until(deadline: float, changes: Iterator[Change]) -> Iterator[Change]:
    for change in changes:
        yield change
        if time.monotonic() > deadline:
            return

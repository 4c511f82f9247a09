"""Suggests changes to the recipe after a rank has run out of memory."""

import os
import time
from contextlib import suppress

import psutil
import torch

from llmft.config.recipe import Recipe
from llmft.distributed import device as devices
from llmft.distributed.topology import Topology
from llmft.io.console import format_bytes
from llmft.plan.alternatives import Search, compromises, memory_switches
from llmft.plan.estimate import open_planner
from llmft.plan.hardware import Hardware
from llmft.plan.workload import Inputs

_SEARCH_SECONDS = 10  # The search is short, since the other ranks are waiting.
_LAST_RESORT = "Use more ranks, or a smaller model. `llmft plan` shows where the memory goes."


def out_of_memory_advice(recipe: Recipe, topology: Topology) -> str:
    """This runs in a failing rank, so it sends nothing, allocates nothing on the device, and never raises."""
    with suppress(Exception):
        device = topology.device
        world_size = topology.world_size
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        memory = devices.dedicated_memory(device)
        host_memory = psutil.virtual_memory().total
        hardware = Hardware(world_size, memory, device.type == "cuda", per_node, host_memory)
        with suppress(Exception), torch.random.fork_rng(devices=[]):
            return _with_figures(recipe, hardware)
        return _without_figures(recipe, hardware)
    return _LAST_RESORT


def _with_figures(recipe: Recipe, hardware: Hardware) -> str:
    with open_planner(recipe, Inputs(), hardware.world_size) as planner:
        estimate = planner.estimate(recipe, hardware, grows=False)
        search = Search(planner, estimate, time.monotonic() + _SEARCH_SECONDS, gives_up=True)
        need = (
            f"With examples of {estimate.workload.longest:,} tokens, a rank needs about {format_bytes(estimate.peak)}"
        )
        if hardware.usable and not estimate.fits:
            need += f", and {format_bytes(hardware.usable)} are usable"
            lead = "Each of these would fit:"
            changes = search.changes_that_fit()
        else:
            if estimate.fits:
                need += ", which should fit unless something else is using the memory"
            lead = "Each of these needs less:"
            changes = search.savings()
        lines = "".join(f"\n  {change.describe(changes[0])}" for change in changes)
    return f"{need}. {lead + lines if lines else _without_figures(recipe, hardware)}"


def _without_figures(recipe: Recipe, hardware: Hardware) -> str:
    options = [*memory_switches(recipe, hardware), *compromises(recipe, hardware)]
    lines = "".join(f"\n  {' '.join(option.overrides)}" for option in options)
    return f"These may help, alone or together:{lines}" if lines else _LAST_RESORT

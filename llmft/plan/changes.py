"""The smallest changes to a recipe that make it fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from llmft.config.loading import recipe_from_keys
from llmft.config.recipe import Recipe
from llmft.console import format_bytes
from llmft.errors import LlmftError
from llmft.plan.estimate import Estimate, Planner
from llmft.plan.hardware import Hardware

_MOST_CHANGES = 3
_MOST_RANKS = 1024
_SHORTEST_SUGGESTED = 128


@dataclass(frozen=True)
class Lever:
    overrides: tuple[str, ...]
    cost: str | None = None
    """What it does to the result, if anything."""


@dataclass(frozen=True)
class Change:
    levers: tuple[Lever, ...]
    peak: int
    world_size: int | None = None
    """Set when the change needs more ranks."""

    @property
    def overrides(self) -> list[str]:
        return [override for lever in self.levers for override in lever.overrides]

    @property
    def costs(self) -> list[str]:
        return [lever.cost for lever in self.levers if lever.cost]

    def __str__(self) -> str:
        words = [" ".join(self.overrides), f"on {self.world_size} ranks" if self.world_size else ""]
        return f"{' '.join(filter(None, words))}  ({'; '.join([format_bytes(self.peak), *self.costs])})"


def levers(recipe: Recipe, hardware: Hardware) -> Iterator[Lever]:
    """Those that keep the result come first, and the cheapest first among them."""
    fsdp, degrees, size = recipe.fsdp_config, hardware.degrees(recipe), recipe.device_train_microbatch_size
    if size != 1 and not (size == "auto" and hardware.is_gpu):
        yield Lever(("device_train_microbatch_size=1",))
    if fsdp and degrees.shard > 1 and recipe.model.uses_lora and fsdp.keep_base_gathered:
        yield Lever(("fsdp_config.keep_base_gathered=false",))
    if degrees.data > 1 and not (fsdp and fsdp.sharding_strategy == "FULL_SHARD" and degrees.replicate == 1):
        wanted = {
            "sharding_strategy=FULL_SHARD": not fsdp or fsdp.sharding_strategy != "FULL_SHARD",
            "data_parallel_shard_degree=-1": fsdp and fsdp.data_parallel_shard_degree > 0,
            "data_parallel_replicate_degree=1": fsdp and (fsdp.data_parallel_replicate_degree or 1) > 1,
        }
        yield Lever(tuple(f"fsdp_config.{override}" for override, is_needed in wanted.items() if is_needed))
        if not (fsdp and degrees.shard > 1) and recipe.model.uses_lora and hardware.is_gpu:
            yield Lever(("fsdp_config.keep_base_gathered=false",))
    if degrees.tensor > 1 and not recipe.tp_config.sequence_parallel:
        yield Lever(("tp_config.sequence_parallel=true",))
    if not recipe.recomputes_activations:
        yield Lever(("activation_checkpointing=true",))
    for key in ("activation_cpu_offload", "cpu_offload"):
        if hardware.is_gpu and not getattr(fsdp, key, False):
            yield Lever((f"fsdp_config.{key}=true",))
    if hardware.is_gpu and hardware.dtype(recipe) == torch.float32:
        yield Lever(("precision=amp_bf16",), "computes in 16 bits")
    if not recipe.model.uses_lora and recipe.model.pretrained:
        yield Lever(("model.lora.args.target_modules=all-linear",), "trains adapters only")
    if recipe.model.uses_lora and not recipe.model.quantization:
        yield Lever(("model.quantization=nf4",), "rounds the base to 4 bits")
    if (half := recipe.seq_len_of(recipe.train_loader) // 2) >= _SHORTEST_SUGGESTED:
        key = "train_loader.dataset.max_seq_len" if recipe.train_loader.dataset.max_seq_len else "max_seq_len"
        yield Lever((f"{key}={half}",), "cuts longer examples")


def savings(planner: Planner, estimate: Estimate) -> Iterator[Change]:
    """Each lever that lowers the peak by itself."""
    for lever in levers(estimate.recipe, estimate.hardware):
        change = _try(planner, estimate.recipe, estimate.hardware, [lever])
        if change and change.peak < estimate.peak:
            yield change


def changes_that_fit(planner: Planner, estimate: Estimate) -> Iterator[Change]:
    """Single levers; a set of them where none is enough without changing the result; failing all that, more ranks."""
    recipe, hardware = estimate.recipe, estimate.hardware
    assert hardware.usable is not None
    every = list(levers(recipe, hardware))
    harmless = [lever for lever in every if not lever.cost]
    found = 0
    for alone, together in ((harmless, harmless), ([lever for lever in every if lever.cost], every)):
        before = found
        for lever in alone:
            if change := _fitting(planner, recipe, hardware, [lever]):
                yield change
                if (found := found + 1) == _MOST_CHANGES:
                    return
        if not before and not found and (change := _fewest(planner, recipe, hardware, together)):
            yield change
            found += 1
    larger = hardware
    while not found and (larger := replace(larger, world_size=2 * larger.world_size)).world_size <= _MOST_RANKS:
        if change := _fewest(planner, recipe, larger, list(_levers_if_possible(recipe, larger))):
            yield replace(change, world_size=larger.world_size)
            return


def _levers_if_possible(recipe: Recipe, hardware: Hardware) -> Iterator[Lever]:
    try:
        yield from levers(recipe, hardware)
    except LlmftError:  # the recipe's degrees name another number of ranks
        return


def _fewest(planner: Planner, recipe: Recipe, hardware: Hardware, every: list[Lever]) -> Change | None:
    """Add levers in order until the run fits, then take back each one that is not needed."""
    chosen: list[Lever] = []
    best = _fitting(planner, recipe, hardware, chosen)
    for lever in every:
        if not best and _try(planner, recipe, hardware, [*chosen, lever]):
            chosen.append(lever)
            best = _fitting(planner, recipe, hardware, chosen)
    for lever in reversed(chosen[:-1]):
        if best:
            best = _fitting(planner, recipe, hardware, [other for other in best.levers if other != lever]) or best
    return best


def _fitting(planner: Planner, recipe: Recipe, hardware: Hardware, chosen: Sequence[Lever]) -> Change | None:
    change = _try(planner, recipe, hardware, chosen)
    return change if change and change.peak <= (hardware.usable or 0) else None


def _try(planner: Planner, recipe: Recipe, hardware: Hardware, chosen: Sequence[Lever]) -> Change | None:
    try:
        changed = recipe_from_keys(recipe.written, Change(tuple(chosen), 0).overrides)
        return Change(tuple(chosen), planner.estimate(changed, hardware, grows=False).peak)
    except LlmftError:  # these keys do not go together, or not with this model
        return None

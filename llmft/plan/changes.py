"""The smallest changes to a recipe that make it fit."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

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
class Remedy:
    overrides: tuple[str, ...]
    effect: str | None = None
    """What it does to the result, if anything."""
    is_slow: bool = False

    @property
    def price(self) -> int:
        return 2 if self.effect else int(self.is_slow)


@dataclass(frozen=True)
class Change:
    remedies: tuple[Remedy, ...]
    peak: int
    world_size: int | None = None
    """Set when the change needs more ranks."""

    @property
    def overrides(self) -> list[str]:
        return list(dict.fromkeys(override for remedy in self.remedies for override in remedy.overrides))

    @property
    def effects(self) -> list[str]:
        return list(dict.fromkeys(remedy.effect for remedy in self.remedies if remedy.effect))

    def __str__(self) -> str:
        words = [" ".join(self.overrides), f"on {self.world_size} ranks" if self.world_size else ""]
        return f"{' '.join(filter(None, words))}  ({'; '.join([format_bytes(self.peak), *self.effects])})"


def remedies(recipe: Recipe, hardware: Hardware) -> Iterator[Remedy]:
    """All that might lower this recipe's peak, the cheapest first."""
    fsdp, degrees, size = recipe.fsdp_config, hardware.degrees(recipe), recipe.device_train_microbatch_size
    model, is_sharded = recipe.model, degrees.shard > 1
    if size != 1 and not (size == "auto" and hardware.is_gpu):
        yield Remedy(("device_train_microbatch_size=1",))
    keeps_base = fsdp.keep_base_gathered if fsdp else "auto"
    may_keep_base = model.uses_lora and (keeps_base is True or (keeps_base == "auto" and hardware.is_gpu))
    release = ("fsdp_config.keep_base_gathered=false",) if may_keep_base else ()
    if is_sharded and release:
        yield Remedy(release)
    is_needed = {
        "sharding_strategy=FULL_SHARD": not fsdp or fsdp.sharding_strategy != "FULL_SHARD",
        "data_parallel_shard_degree=-1": fsdp and fsdp.data_parallel_shard_degree not in (-1, degrees.data),
        "data_parallel_replicate_degree=1": fsdp and (fsdp.data_parallel_replicate_degree or 1) > 1,
    }
    sharding = tuple(
        f"fsdp_config.{key}" for key, needed in is_needed.items() if needed and degrees.data * degrees.context > 1
    )
    if sharding:
        yield Remedy(sharding if is_sharded else sharding + release)
    if degrees.tensor > 1 and not recipe.tp_config.sequence_parallel:
        yield Remedy(("tp_config.sequence_parallel=true",))
    if not recipe.recomputation(hardware.is_gpu):
        yield Remedy((f"activation_checkpointing={'auto' if hardware.is_gpu else 'true'}",))
    for key in ("activation_cpu_offload", "cpu_offload"):
        if hardware.is_gpu and not getattr(fsdp, key, False):  # any fsdp_config shards, so say so
            yield Remedy((*(() if is_sharded else sharding), f"fsdp_config.{key}=true"), is_slow=True)
    if hardware.is_gpu and hardware.dtype(recipe) == torch.float32:
        yield Remedy(("precision=amp_bf16",), "computes in 16 bits")
    adapters = () if model.uses_lora else ("model.lora.args.target_modules=all-linear",)
    if model.pretrained and adapters:
        yield Remedy(adapters, "trains adapters only")
    if model.pretrained and not model.quantization:
        yield Remedy((*adapters, "model.quantization=nf4"), "trains adapters on a 4-bit base")
    key = "train_loader.dataset.max_seq_len" if recipe.train_loader.dataset.max_seq_len else "max_seq_len"
    for divisor in (2, 4, 8):
        if (length := recipe.seq_len_of(recipe.train_loader) // divisor) >= _SHORTEST_SUGGESTED:
            yield Remedy((f"{key}={length}",), "cuts longer examples")


@dataclass(frozen=True)
class Search:
    planner: Planner
    estimate: Estimate
    deadline: float = math.inf
    """By `time.monotonic`. Nothing more is tried after it."""

    def savings(self) -> list[Change]:
        """Levers that lower the peak by themselves."""
        hardware = self.estimate.hardware
        tried = (self._try(hardware, [remedy]) for remedy in remedies(self.estimate.recipe, hardware))
        return list(islice((change for change in tried if change and change.peak < self.estimate.peak), _MOST_CHANGES))

    def changes_that_fit(self) -> list[Change]:
        """The cheapest remedy or set of them, and then single ones that would also do. Failing those, more ranks."""
        hardware = self.estimate.hardware
        every = list(remedies(self.estimate.recipe, hardware))
        found: list[Change] = []
        for price in sorted({remedy.price for remedy in every}):
            for remedy in (remedy for remedy in every if remedy.price == price):
                if len(found) < _MOST_CHANGES and not _goes_further(remedy, found):
                    found += filter(None, [self._fitting(hardware, [remedy])])
            if not found:
                found += filter(None, [self._fewest(hardware, [remedy for remedy in every if remedy.price <= price])])
        while not found and 2 * hardware.world_size <= _MOST_RANKS:
            hardware = replace(hardware, world_size=2 * hardware.world_size)
            with suppress(LlmftError):  # the recipe's degrees may name another number of ranks
                if change := self._fewest(hardware, list(remedies(self.estimate.recipe, hardware))):
                    found.append(replace(change, world_size=hardware.world_size))
        return found

    def _fewest(self, hardware: Hardware, every: list[Remedy]) -> Change | None:
        """Apply every remedy, then take back each that is not needed, the dearest first."""
        best = self._try(hardware, every)
        if best is None:
            best = self._try(hardware, [remedy for remedy in every if self._try(hardware, [remedy])])
        if best is None or best.peak > (hardware.usable or 0):
            return None
        for remedy in reversed(best.remedies):
            best = self._fitting(hardware, [other for other in best.remedies if other != remedy]) or best
        return best

    def _fitting(self, hardware: Hardware, chosen: Sequence[Remedy]) -> Change | None:
        change = self._try(hardware, chosen)
        return change if change and change.peak <= (hardware.usable or 0) else None

    def _try(self, hardware: Hardware, chosen: Sequence[Remedy]) -> Change | None:
        if time.monotonic() > self.deadline:
            return None
        try:
            changed = recipe_from_keys(self.estimate.recipe.written, Change(tuple(chosen), 0).overrides)
            return Change(tuple(chosen), self.planner.estimate(changed, hardware, grows=False).peak)
        except LlmftError:  # these keys do not go together, or not with this model
            return None


def _goes_further(remedy: Remedy, found: list[Change]) -> bool:
    """Whether it sets all the keys of a change that is already enough."""
    keys = {override.partition("=")[0] for override in remedy.overrides}
    return any({override.partition("=")[0] for override in change.overrides} <= keys for change in found)

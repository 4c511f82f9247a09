"""All that can be changed to make a recipe fit: first its layout, and then what it trains.

The quickest changes to a recipe that make it fit.

Every layout is sketched. Those that may fit are then traced, the quickest first, until enough of them do.
"""

import json
import math
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice, product
from operator import or_
from typing import Any

import torch

from llmft.config.loader import recipe_from_keys
from llmft.config.model import Lora
from llmft.config.parallel import Fsdp
from llmft.config.recipe import Recipe
from llmft.errors import LayoutError, LlmftError
from llmft.io import console
from llmft.io.console import format_bytes
from llmft.plan.estimate import Estimate, Planner
from llmft.plan.hardware import Hardware
from llmft.plan.sketch import Sketch

_SHORTEST_SUGGESTED = 128
_LEFT_OUT_BY_DEFAULT = {"fsdp_config": Fsdp(), "lora": Lora()}

Keys = dict[str, Any]
"""Values by dotted key."""


@dataclass(frozen=True)
class Option:
    keys: Keys = field(default_factory=dict)
    effects: tuple[str, ...] = ()
    """What it does to the result, if anything."""

    def __or__(self, other: "Option") -> "Option":
        return Option(self.keys | other.keys, tuple(dict.fromkeys(self.effects + other.effects)))

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in self.keys.items()]

    def applied_to(self, recipe: Recipe) -> Recipe:
        """Without any check, which makes it a thousand times quicker than loading the recipe with `overrides`."""
        for key, value in self.keys.items():
            recipe = _with(recipe, key.split("."), value)
        return recipe


def _with(section: Any, path: list[str], value: Any) -> Any:
    name, *rest = path
    if rest:
        value = _with(getattr(section, name) or _LEFT_OUT_BY_DEFAULT[name], rest, value)
    return section.model_copy(update={name: value})


def degree_options(recipe: Recipe, world_size: int, tensor_ranks: int) -> Iterator[Option]:
    """The recipe's own first. A tensor degree divides `tensor_ranks`."""
    yield Option()
    for tensor, context, pipeline in product(_divisors(tensor_ranks), _divisors(world_size), _divisors(world_size)):
        if world_size % (tensor * context * pipeline) == 0:
            keys = {
                "tp_config.tensor_parallel_degree": tensor,
                "tp_config.sequence_parallel": tensor > 1,
                "cp_config.context_parallel_degree": context,
                "pp_config.pipeline_parallel_degree": pipeline,
            }
            if changed := {key: value for key, value in keys.items() if _value_of(recipe, key) != value}:
                yield Option(changed)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _value_of(recipe: Recipe, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(recipe, section), name)


def memory_switches(recipe: Recipe, hardware: Hardware) -> list[Option]:
    """Those that the recipe does not have yet, the cheapest first. Any of them can be combined."""
    fsdp, size, switches = recipe.fsdp_config, recipe.device_train_microbatch_size, list[Keys]()
    if size != 1 and not (size == "auto" and hardware.is_gpu):
        switches.append({"device_train_microbatch_size": 1})
    sharding: Keys = {}
    if not fsdp or fsdp.sharding_strategy != "FULL_SHARD":
        sharding["fsdp_config.sharding_strategy"] = "FULL_SHARD"
    if fsdp and fsdp.data_parallel_shard_degree != -1:
        sharding["fsdp_config.data_parallel_shard_degree"] = -1
    if fsdp and (fsdp.data_parallel_replicate_degree or 1) > 1:
        sharding["fsdp_config.data_parallel_replicate_degree"] = 1
    if hardware.world_size == 1 and not fsdp:
        sharding = {}
    implied = sharding if not fsdp or fsdp.sharding_strategy == "NO_SHARD" else {}  # any fsdp_config shards, so say so
    keeps_base = fsdp.keep_base_gathered if fsdp else "auto"
    may_keep_base = recipe.model.uses_lora and (keeps_base is True or (keeps_base == "auto" and hardware.is_gpu))
    if sharding:
        switches.append(sharding)
    if may_keep_base and hardware.world_size > 1:
        switches.append(implied | {"fsdp_config.keep_base_gathered": False})
    if not recipe.recomputation(hardware.is_gpu):
        switches.append({"activation_checkpointing": "auto" if hardware.is_gpu else True})
    for key in ("activation_cpu_offload", "cpu_offload"):
        if hardware.is_gpu and not getattr(fsdp, key, False):
            switches.append(implied | {f"fsdp_config.{key}": True})
    return list(map(Option, switches))


def every_combination(switches: list[Option]) -> list[Option]:
    combined = [Option()]
    for switch in switches:
        combined += [earlier | switch for earlier in combined]
    return list({tuple(option.overrides): option for option in combined}.values())


def compromises(recipe: Recipe, hardware: Hardware) -> Iterator[Option]:
    """Changes to the result, the mildest first."""
    model = recipe.model
    if hardware.is_gpu and hardware.dtype(recipe) == torch.float32:
        yield Option({"precision": "amp_bf16"}, ("computes in 16 bits",))
    adapters = {} if model.uses_lora else {"model.lora.args.target_modules": "all-linear"}
    if model.pretrained and adapters:
        yield Option(adapters, ("trains adapters only",))
    if model.pretrained and not model.quantization:
        yield Option(adapters | {"model.quantization": "nf4"}, ("trains adapters on a 4-bit base",))
    key = "train_loader.dataset.max_seq_len" if recipe.train_loader.dataset.max_seq_len else "max_seq_len"
    for divisor in (2, 4, 8):
        if (length := recipe.seq_len_of(recipe.train_loader) // divisor) >= _SHORTEST_SUGGESTED:
            yield Option({key: length}, ("cuts longer examples",))


_MOST_CHANGES = 3
_MOST_RANKS = 1024
_MISSES_WHEN_LATE = 2


@dataclass(frozen=True)
class Change:
    option: Option
    peak: int
    host_bytes: int
    """Of each rank."""
    step_seconds: float
    """Counted, to compare changes by."""
    world_size: int | None = None
    """Set when the change needs more ranks."""

    def describe(self, first: "Change") -> str:
        words = [*self.option.overrides, f"on {self.world_size} ranks" if self.world_size else ""]
        costs = [format_bytes(self.peak)]
        if self.host_bytes:
            costs.append(f"{format_bytes(self.host_bytes)} a rank on the host")
        if self is not first and not self.option.effects:
            costs.append(f"{self.step_seconds / first.step_seconds:.2f} times the first's counted time")
        return f"{' '.join(filter(None, words))}  ({'; '.join([*costs, *self.option.effects])})"


@dataclass
class Search:
    planner: Planner
    estimate: Estimate
    deadline: float = math.inf
    """By `time.monotonic`. After it, no further change is looked for."""
    gives_up: bool = False
    """Whether the deadline also holds while nothing has been found."""
    _found: list[Change] = field(default_factory=list, init=False)
    _misses: int = field(default=0, init=False)

    def savings(self) -> list[Change]:
        """Options that lower the peak by themselves."""
        recipe, hardware = self.estimate.recipe, self.estimate.hardware
        options = [*memory_switches(recipe, hardware), *compromises(recipe, hardware)]
        if recipe.tp_config.tensor_parallel_degree > 1 and not recipe.tp_config.sequence_parallel:
            options.insert(0, Option({"tp_config.sequence_parallel": True}))
        tried = filter(None, (self._trace(option, hardware) for option in options if self._has_time))
        return list(islice((change for change in tried if change.peak < self.estimate.peak), _MOST_CHANGES))

    def changes_that_fit(self) -> list[Change]:
        """Those that keep the result come first. Failing all others, more ranks."""
        recipe, hardware = self.estimate.recipe, self.estimate.hardware
        self._search(Option(), hardware, _MOST_CHANGES)
        every = list(compromises(recipe, hardware))
        for compromise in every:
            if not any(change.option.keys.keys() & compromise.keys.keys() for change in self._found):
                self._search(compromise, hardware, len(self._found) + 1)
        for count in range(2, len(every) + 1):
            self._search(reduce(or_, every[:count]), hardware, 1)
        while not self._found and 2 * hardware.world_size <= _MOST_RANKS:
            hardware = replace(hardware, world_size=2 * hardware.world_size)
            self._search(Option(), hardware, 1)
        return self._found

    @property
    def _has_time(self) -> bool:
        return time.monotonic() < self.deadline or not (self._found or self.gives_up)

    def _search(self, given: Option, hardware: Hardware, wanted: int) -> None:
        """Adds layouts to those found, until there are `wanted` in all."""
        if len(self._found) >= min(wanted, _MOST_CHANGES) or not self._has_time:
            return
        usable, overlooked = hardware.usable or 0, dict[Hashable, float]()
        candidates = self._candidates(given, hardware)
        for option, sketch in candidates:
            if len(self._found) == wanted or not self._has_time:
                return
            if self._misses >= _MISSES_WHEN_LATE and time.monotonic() > self.deadline:
                self._try(min(candidates, key=lambda pair: pair[1].peak)[0], hardware)  # slow, but likeliest to fit
                return
            kind = sketch.degrees, bool(sketch.recomputes)
            only_adds = any(change.option.keys.items() <= option.keys.items() for change in self._found)
            if not only_adds and sketch.peak + overlooked.get(kind, 0) <= usable:
                overlooked[kind] = self._try(option, hardware) - sketch.peak

    def _try(self, option: Option, hardware: Hardware) -> float:
        """Keeps it if it fits. Returns its peak."""
        change = self._trace(option, hardware)
        if change and change.peak <= (hardware.usable or 0) and change.host_bytes <= hardware.usable_on_host:
            self._found.append(change)
        else:
            self._misses += 1
        return change.peak if change else math.inf

    def _candidates(self, given: Option, hardware: Hardware) -> list[tuple[Option, Sketch]]:
        """Those that may fit: the quickest first and, of equals, the one with the fewest overrides."""
        found = [
            (option, sketch)
            for option, sketch in self._sketches(given, hardware)
            if sketch.peak <= (hardware.usable or 0) and sketch.host_bytes <= hardware.usable_on_host
        ]
        return sorted(found, key=lambda pair: (pair[1].step_seconds(), len(pair[0].keys)))

    def _sketches(self, given: Option, hardware: Hardware) -> Iterator[tuple[Option, Sketch]]:
        recipe = given.applied_to(self.estimate.recipe)
        switches = [(own, own.applied_to(recipe)) for own in every_combination(memory_switches(recipe, hardware))]
        for degrees in degree_options(recipe, hardware.world_size, self.estimate.hardware.local_ranks):
            is_checked = False
            for switch, switched in switches:
                with suppress(LayoutError):
                    sketch = Sketch(self.estimate, degrees.applied_to(switched), hardware)
                    if not is_checked:
                        self.planner.check_layout(recipe, self.estimate.model.spec, sketch.degrees)
                        is_checked = True
                    yield degrees | switch | given, sketch

    def _trace(self, option: Option, hardware: Hardware) -> Change | None:
        try:
            with console.remarks_to(lambda *remark: None):  # they are not about the recipe as it is
                recipe = recipe_from_keys(self.estimate.recipe.as_given, option.overrides)
                traced = self.planner.estimate(recipe, hardware, grows=False)
        except LlmftError:  # these keys do not go together, or not with this model
            return None
        seconds = Sketch(self.estimate, recipe, hardware).step_seconds()
        ranks = None if hardware == self.estimate.hardware else hardware.world_size
        return Change(option, traced.peak, traced.host_bytes, seconds, ranks)

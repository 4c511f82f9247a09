"""Finds the changes to a recipe that make it fit in memory at the least cost in speed.

Changes to the layout come first, since they keep the result. Compromises that change what is trained come second, and
more ranks last. Every layout gets a rough `Sketch`. Those that may fit are then traced, the fastest first, until enough
of them do fit.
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

_MOST_CHANGES = 3
_MOST_RANKS = 1024
_MISSES_WHEN_LATE = 2  # Past the deadline and this many failed traces, only the smallest layout is still tried.
_SHORTEST_MAX_SEQ_LEN = 128
_OPTIONAL_SECTIONS = {"fsdp_config": Fsdp(), "lora": Lora()}

Keys = dict[str, Any]
"""Recipe values by dotted key."""


@dataclass(frozen=True)
class Option:
    """A set of overrides to the recipe. `|` combines two options."""

    keys: Keys = field(default_factory=dict)
    effects: tuple[str, ...] = ()
    """Phrases that say how the option changes the result of training. This is empty if the result stays the same."""

    def __or__(self, other: "Option") -> "Option":
        return Option(self.keys | other.keys, tuple(dict.fromkeys(self.effects + other.effects)))

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in self.keys.items()]

    def applied_to(self, recipe: Recipe) -> Recipe:
        """Skips validation, which makes this a thousand times faster than loading the recipe with `overrides`."""
        for key, value in self.keys.items():
            recipe = _with_value(recipe, key.split("."), value)
        return recipe


def _with_value(section: Any, path: list[str], value: Any) -> Any:
    name, *rest = path
    if rest:
        value = _with_value(getattr(section, name) or _OPTIONAL_SECTIONS[name], rest, value)
    return section.model_copy(update={name: value})


def degree_options(recipe: Recipe, world_size: int, tensor_ranks: int) -> Iterator[Option]:
    """Yields each combination of parallel degrees, the recipe's own first. Tensor degrees divide `tensor_ranks`."""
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
    """Returns the memory savers that the recipe does not use yet, the cheapest first. Any of them can be combined."""
    fsdp = recipe.fsdp_config
    size = recipe.device_train_microbatch_size
    switches: list[Keys] = []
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
    # Adding any key of fsdp_config turns sharding on, so the switches that do so spell that out.
    implied = sharding if not fsdp or fsdp.sharding_strategy == "NO_SHARD" else {}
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
    """Yields the options that change the result of training, the mildest first."""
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
        if (length := recipe.seq_len_of(recipe.train_loader) // divisor) >= _SHORTEST_MAX_SEQ_LEN:
            yield Option({key: length}, ("cuts longer examples",))


@dataclass(frozen=True)
class Change:
    """An option whose cost has been traced."""

    option: Option
    peak: int
    host_bytes: int
    """The host memory that each rank needs for offloading."""
    step_seconds: float
    """A sketch's rough time for a step, which serves only to compare changes."""
    world_size: int | None = None
    """This is set only if the change needs more ranks."""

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
    """A search for changes to the recipe of `estimate`."""

    planner: Planner
    estimate: Estimate
    deadline: float = math.inf
    """The `time.monotonic` after which the search looks for no further change."""
    gives_up: bool = False
    """Whether the search stops at the deadline even if it has found nothing."""
    _found: list[Change] = field(default_factory=list, init=False)
    _misses: int = field(default=0, init=False)

    def savings(self) -> list[Change]:
        """Returns single options that lower the peak, whether or not the run then fits."""
        recipe = self.estimate.recipe
        hardware = self.estimate.hardware
        options = [*memory_switches(recipe, hardware), *compromises(recipe, hardware)]
        if recipe.tp_config.tensor_parallel_degree > 1 and not recipe.tp_config.sequence_parallel:
            options.insert(0, Option({"tp_config.sequence_parallel": True}))
        tried = filter(None, (self._trace(option, hardware) for option in options if self._has_time))
        return list(islice((change for change in tried if change.peak < self.estimate.peak), _MOST_CHANGES))

    def changes_that_fit(self) -> list[Change]:
        """Returns changes that fit, those that keep the result first. More ranks are proposed only as a last resort."""
        recipe = self.estimate.recipe
        hardware = self.estimate.hardware
        self._search(Option(), hardware, _MOST_CHANGES)
        all_compromises = list(compromises(recipe, hardware))
        for compromise in all_compromises:
            if not any(change.option.keys.keys() & compromise.keys.keys() for change in self._found):
                self._search(compromise, hardware, len(self._found) + 1)
        for count in range(2, len(all_compromises) + 1):  # If nothing fits yet, combine more and more of them.
            self._search(reduce(or_, all_compromises[:count]), hardware, 1)
        while not self._found and 2 * hardware.world_size <= _MOST_RANKS:
            hardware = replace(hardware, world_size=2 * hardware.world_size)
            self._search(Option(), hardware, 1)
        return self._found

    @property
    def _has_time(self) -> bool:
        return time.monotonic() < self.deadline or not (self._found or self.gives_up)

    def _search(self, given: Option, hardware: Hardware, wanted: int) -> None:
        """Tries layouts on top of the option `given`, until `wanted` changes have been found in all."""
        if len(self._found) >= min(wanted, _MOST_CHANGES) or not self._has_time:
            return
        usable = hardware.usable or 0
        # A sketch errs low. How far it did for one layout corrects the next layout of the same kind.
        underestimates: dict[Hashable, float] = {}
        candidates = self._candidates(given, hardware)
        for option, sketch in candidates:
            if len(self._found) == wanted or not self._has_time:
                return
            if self._misses >= _MISSES_WHEN_LATE and time.monotonic() > self.deadline:
                # The layout that needs the least memory is slow, but the likeliest to fit.
                self._try(min(candidates, key=lambda pair: pair[1].peak)[0], hardware)
                return
            kind = sketch.degrees, bool(sketch.recomputes)
            extends_a_found_change = any(change.option.keys.items() <= option.keys.items() for change in self._found)
            if not extends_a_found_change and sketch.peak + underestimates.get(kind, 0) <= usable:
                underestimates[kind] = self._try(option, hardware) - sketch.peak

    def _try(self, option: Option, hardware: Hardware) -> float:
        """Traces an option, keeps it if it fits, and returns its peak."""
        change = self._trace(option, hardware)
        if change and change.peak <= (hardware.usable or 0) and change.host_bytes <= hardware.usable_on_host:
            self._found.append(change)
        else:
            self._misses += 1
        return change.peak if change else math.inf

    def _candidates(self, given: Option, hardware: Hardware) -> list[tuple[Option, Sketch]]:
        """Returns the layouts that may fit, the fastest first. Of equally fast ones, fewer overrides come first."""
        found = [
            (option, sketch)
            for option, sketch in self._sketches(given, hardware)
            if sketch.peak <= (hardware.usable or 0) and sketch.host_bytes <= hardware.usable_on_host
        ]
        return sorted(found, key=lambda pair: (pair[1].step_seconds(), len(pair[0].keys)))

    def _sketches(self, given: Option, hardware: Hardware) -> Iterator[tuple[Option, Sketch]]:
        recipe = given.applied_to(self.estimate.recipe)
        combinations = every_combination(memory_switches(recipe, hardware))
        switches = [(switch, switch.applied_to(recipe)) for switch in combinations]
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
            with console.remarks_to(lambda *remark: None):  # Notices about a variant would not apply to the recipe.
                recipe = recipe_from_keys(self.estimate.recipe.as_given, option.overrides)
                traced = self.planner.estimate(recipe, hardware, grows=False)
        except LlmftError:  # These keys do not go together, or not with this model.
            return None
        seconds = Sketch(self.estimate, recipe, hardware).step_seconds()
        ranks = None if hardware == self.estimate.hardware else hardware.world_size
        return Change(option, traced.peak, traced.host_bytes, seconds, ranks)

"""All that can be changed to make a recipe fit: first its layout, and then what it trains."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch

from llmft.config.model import Lora
from llmft.config.parallel import Fsdp
from llmft.config.recipe import Recipe
from llmft.plan.hardware import Hardware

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

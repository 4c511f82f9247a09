"""Makes the plan for a recipe, and presents it as JSON or as text."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from llmft.builder.summary import describe_layout, describe_reduction
from llmft.config.recipe import Recipe
from llmft.distributed.device import USABLE_SHARE
from llmft.io.console import format_bytes, labelled, table
from llmft.layout.data_fit import warn_of_too_few_positions
from llmft.plan.alternatives import Change, Search
from llmft.plan.estimate import Estimate, open_planner
from llmft.plan.hardware import Hardware
from llmft.plan.workload import Inputs

_SEARCH_SECONDS = 12  # With the imports before the search and the last trace after it, a plan takes about 30 seconds.
_TRAFFIC_LABELS = {
    "gathers": "weight gathers",
    "gradients": "gradient sums",
    "tensor": "tensor-parallel activations",
    "context": "context-parallel activations",
    "pipeline": "activations between stages",
}


def make_plan(recipe: Recipe, hardware: Hardware) -> "Plan":
    hardware.degrees(recipe)  # This refuses an impossible layout before anything is read.
    inputs = Inputs.read(recipe)
    deadline = time.monotonic() + _SEARCH_SECONDS
    with open_planner(recipe, inputs, hardware.world_size) as planner:
        least = planner.estimate(recipe, hardware, grows=False)
        # If even the smallest settings do not fit, there is no free memory for the `auto` settings to grow into.
        estimate = least if least.fits is False else planner.estimate(recipe, hardware)
        warn_of_too_few_positions(recipe, estimate.model.spec.base.config)
        changes = Search(planner, estimate, deadline).changes_that_fit() if estimate.fits is False else []
    return Plan(estimate, least.peak, changes, inputs.problem)


@dataclass(frozen=True)
class Plan:
    estimate: Estimate
    least_peak: int
    """The peak with an automatic microbatch at its smallest, and with `auto` recomputing every block."""
    changes: list[Change]
    why_no_data: str | None

    def as_json(self) -> dict[str, Any]:
        estimate = self.estimate
        return {
            "total_parameters": estimate.model.total_parameters,
            "trainable_parameters": estimate.model.trainable_parameters,
            **({"adapters": list(estimate.recipe.adapter_recipes)} if estimate.recipe.adapter_recipes else {}),
            "world_size": estimate.hardware.world_size,
            "degrees": asdict(estimate.placement.degrees),
            "layout": describe_layout(estimate.placement, estimate.recipe.fsdp_config),
            "wrapping": self._wrapping,
            "dtype": self._dtype,
            "keeps_base_gathered": bool(estimate.placement.fsdp and estimate.placement.fsdp.keeps_base_gathered),
            "blocks": estimate.placement.block_count,
            "recomputed_blocks": estimate.placement.recomputed_count,
            "mlp_tiles": estimate.placement.mlp_tiles,
            "microbatch_tokens": estimate.microbatch_tokens,
            "microbatches_per_step": estimate.microbatches,
            "peak_bytes_per_rank": estimate.peak,
            "least_peak_bytes_per_rank": self.least_peak,
            "peak_bytes_by_kind": estimate.memory,
            "host_bytes_per_rank": estimate.host_bytes,
            "sent_bytes_per_step": sum(estimate.sent.values()),
            "sent_bytes_by_kind": estimate.sent,
            "checkpoint_bytes": estimate.checkpoint_bytes,
            "steps": estimate.workload.steps,
            "usable_bytes_per_rank": estimate.hardware.usable,
            "usable_host_bytes_per_rank": estimate.hardware.usable_on_host,
            "fits": estimate.fits,
            "changes": [
                {
                    "overrides": change.option.overrides,
                    "world_size": change.world_size or estimate.hardware.world_size,
                    "peak_bytes_per_rank": change.peak,
                    "host_bytes_per_rank": change.host_bytes,
                    "relative_time": change.step_seconds / self.changes[0].step_seconds,
                    "changes_result": bool(change.option.effects),
                }
                for change in self.changes
            ],
            "assumptions": self._assumptions,
        }

    def as_text(self) -> str:
        estimate = self.estimate
        model = self.estimate.model
        work = self.estimate.workload
        trainable = model.trainable_parameters
        total = model.total_parameters
        kinds = table([[f"  {kind}", format_bytes(size)] for kind, size in estimate.memory.items()], "lr").splitlines()
        sent = [f"  {_TRAFFIC_LABELS[kind]}: {format_bytes(size)}" for kind, size in estimate.sent.items()]
        microbatches = f"{estimate.microbatches} microbatches" if estimate.microbatches > 1 else "1 microbatch"
        peak = f"{format_bytes(estimate.peak)} a rank at its peak"
        if self.least_peak < estimate.peak:
            peak += f" ({format_bytes(self.least_peak)} if the `auto` settings used no free memory)"
        tiles = f", with each MLP in {count} tiles" if (count := estimate.placement.mlp_tiles) > 1 else ""
        rows = {
            "Model": [f"{estimate.recipe.model.pretrained_model_name_or_path}, {self._dtype}"],
            "Adapters": [", ".join(estimate.recipe.adapter_recipes)] if estimate.recipe.adapter_recipes else [],
            "Trainable": [f"{trainable:,} of {total:,} parameters ({trainable / total:.2%})"],
            "Layout": [describe_layout(estimate.placement, estimate.recipe.fsdp_config)],
            "Wrapping": [self._wrapping],
            "Step": [
                f"{work.step_size} examples; {microbatches} a rank, of up to {estimate.microbatch_tokens:,} tokens"
            ],
            "Recomputed": [f"{estimate.placement.recomputed_count} of {estimate.placement.block_count} blocks{tiles}"],
            "Steps": [] if work.steps is None else [f"{work.steps:,}"],
            "Memory": [peak, *kinds],
            "Offloaded": [f"{format_bytes(estimate.host_bytes)} a rank, in host memory"] if estimate.host_bytes else [],
            "Sent": [f"{format_bytes(sum(estimate.sent.values()))} a step by each rank", *sent] if sent else [],
            "Checkpoint": [format_bytes(estimate.checkpoint_bytes)],
            "Assumed": self._assumptions,
            "Fits": self._verdict,
        }
        return "\n".join(labelled(name, *lines) for name, lines in rows.items() if lines)

    @property
    def _dtype(self) -> str:
        return str(self.estimate.placement.dtype).removeprefix("torch.")

    @property
    def _wrapping(self) -> str:
        placement = self.estimate.placement
        model = self.estimate.model
        if placement.fsdp is None:
            if placement.degrees.replicate > 1:
                return f"no FSDP units; {describe_reduction(placement)}"
            return "no FSDP units"
        units = [unit for stage in placement.stages for unit in stage.units if unit.module is not None]
        wrapped = {model.scorer.model.get_submodule(str(unit.module)) for unit in units}
        kinds = [f"a unit for each of {len(wrapped.intersection(model.blocks))} blocks"]
        if wrapped.difference(model.blocks):
            kinds.append("one for the embedding")
        kinds.append("one for the rest")
        if any(unit.holds_adapters for unit in units):
            kinds.append("and one for each block's adapters")
        base = ["the base stays gathered"] if placement.fsdp.keeps_base_gathered else []
        return "; ".join([", ".join(kinds), *base, describe_reduction(placement)])

    @property
    def _verdict(self) -> list[str]:
        hardware = self.estimate.hardware
        if hardware.memory is None or hardware.usable is None:
            return ["give --memory to find out"]
        room = f"the limit is {format_bytes(hardware.usable)} on a GPU of {format_bytes(hardware.memory)}"
        if self.estimate.host_bytes:
            room += f", and {format_bytes(hardware.usable_on_host)} a rank in host memory"
        if self.estimate.fits:
            return [f"yes: {room}"]
        if not self.changes:
            return [f"no: {room}, and no change is enough. Use larger GPUs, or a smaller model."]
        lines = [f"  {change.describe(self.changes[0])}" for change in self.changes]
        return [f"no: {room}. Each of these would fit:", *lines]

    @property
    def _assumptions(self) -> list[str]:
        estimate = self.estimate
        recipe = estimate.recipe
        hardware = estimate.hardware
        fsdp = recipe.fsdp_config
        assumed = []
        if hardware.is_gpu and not recipe.precision:
            assumed.append("GPUs that have bf16, since precision is not set")
        if fsdp and "HYBRID" in fsdp.sharding_strategy and hardware.world_size > hardware.ranks_per_node:
            assumed.append(f"{hardware.ranks_per_node} ranks a node")
        lengths = f"every sequence has {estimate.workload.longest:,} tokens"
        if self.why_no_data:
            assumed.append(f"{lengths}, and the steps are not counted, since the data could not be read:")
            assumed.append(f"  {self.why_no_data}")
        else:
            assumed.append(f"{lengths}, as the data's longest does")
        if recipe.adapter_recipes:
            assumed.append("every adapter takes part in the step, and is saved")
        if any(run.objective.sampling for run in recipe.runs):
            assumed.append("every sample has max_new_tokens, and the sampler's cache fits where the activations do")
        if "teacher" in estimate.memory:
            assumed.append("the teacher's peak comes at the same time as the student's")
        assumed.append("every token is a target, and no prefix is shared")
        if hardware.memory:
            assumed.append(f"{1 - USABLE_SHARE:.0%} of a GPU is left for fragmentation, CUDA and NCCL")
        if not hardware.host_memory and (estimate.host_bytes or estimate.fits is False):
            assumed.append(
                f"{format_bytes(hardware.host_bytes)} of host memory a node, since --host-memory is not given"
            )
        if hardware.is_gpu and hardware.memory is None:
            if recipe.device_train_microbatch_size == "auto":
                assumed.append("the automatic microbatch is one example; with --memory it grows, as in training")
            if recipe.recomputation(is_gpu=True) == "auto":
                assumed.append("no block is recomputed; with --memory the `auto` rule decides")
            if estimate.placement.fsdp and recipe.model.uses_lora and fsdp and fsdp.keep_base_gathered == "auto":
                assumed.append("the base is not kept gathered; with --memory the `auto` rule decides")
        if recipe.kernels == "auto":
            assumed.append("the fast kernels pass their checks; `llmft doctor` tries them")
        if recipe.compile:
            assumed.append("compile keeps as much as the fused kernels do")
        return assumed

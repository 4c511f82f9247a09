"""What a run says about itself before its first step."""

import math

from llmft import console
from llmft import device as devices
from llmft.builder.model import BuiltModel, ModelSpec
from llmft.config.recipe import Recipe
from llmft.data.order import StepOrder
from llmft.data.preparing import Data
from llmft.model.kernels import FUSED
from llmft.topology import Degrees


def describe_layout(recipe: Recipe, degrees: Degrees) -> str:
    fsdp, parts = recipe.fsdp_config, []
    if fsdp and degrees.shard > 1:
        copies = f" x {degrees.replicate} replicas (HSDP)" if degrees.replicate > 1 else ""
        parts.append(f"FSDP {fsdp.sharding_strategy} over {degrees.shard} ranks{copies}")
    elif degrees.replicate > 1:
        parts.append(f"DDP over {degrees.replicate} ranks")
    if degrees.tensor > 1:
        parts.append(
            f"tensor{' and sequence' * recipe.tp_config.sequence_parallel} parallel over {degrees.tensor} ranks"
        )
    if degrees.pipeline > 1:
        parts.append(f"a pipeline of {degrees.pipeline} stages")
    return " x ".join(parts) or "one process" + " (fsdp_config has nothing to shard over)" * bool(fsdp)


def print_summary(
    recipe: Recipe, spec: ModelSpec, model: BuiltModel, data: Data, order: StepOrder, steps: int, capacity: int
) -> None:
    passes, fsdp = model.passes, recipe.fsdp_config
    trainable, total = sum(map(math.prod, model.trainable_shapes.values())), model.total_parameters
    method = f"{'Q' * bool(recipe.model.quantization)}LoRA r={spec.lora.r}" if spec.lora else "full fine-tune"
    recomputes = recipe.recomputation(is_gpu=devices.dedicated_memory(passes.topology.device) is not None)
    blocks = f"{model.recomputation.recomputed} of {model.recomputation.blocks} blocks"
    if passes.topology.degrees.pipeline > 1:
        blocks += " of the first stage"
    options = {
        passes.topology.device.type: True,
        str(passes.dtype).removeprefix("torch."): True,
        "base kept gathered": passes.sharding.keeps_base_gathered,
        "CPU offload": fsdp and fsdp.cpu_offload,
        f"activation checkpointing in {blocks}": recomputes,
        "activation offload": fsdp and fsdp.activation_cpu_offload,
        "compiled": recipe.compile,
        "fused kernels": model.kernels.enabled & FUSED,
        "portable kernels": recipe.kernels == "portable",
    }
    rows = {
        "Model": f"{recipe.model.pretrained_model_name_or_path}, {method}, {recipe.objective.name.upper()}",
        "Trainable": f"{trainable:,} of {total:,} parameters ({trainable / total:.2%})",
        "Layout": ", ".join(
            [describe_layout(recipe, passes.topology.degrees), *(k for k, on in options.items() if on)]
        ),
        "Train data": data.train.summary(),
        **{"Eval data" if label == "eval" else f"Eval {label}": held.summary() for label, held in data.evals.items()},
        "Steps": f"{steps:,} of {order.step_size} examples ({order.steps_per_epoch:,} an epoch), in "
        f"{'packed' if spec.shortcuts.packs else 'padded'} microbatches of up to {capacity:,} tokens",
        "Run folder": recipe.save_folder,
    }
    for name, text in rows.items():
        console.say(f"{name:<11} {text}")
    if fsdp and fsdp.keep_base_gathered is True and not spec.lora:
        console.notice("fsdp_config.keep_base_gathered has no effect: a full fine-tune has no frozen base")
    if fsdp and "HYBRID" in fsdp.sharding_strategy and passes.topology.degrees.replicate == 1:
        console.notice("fsdp_config: there is one replica; set data_parallel_replicate_degree for more on one node")
    if recipe.objective.name == "dpo" and spec.lora and spec.lora.lora_dropout:
        console.notice("lora_dropout has no effect: DPO trains without dropout, as its reference is scored")
    if not data.evals and recipe.eval_first:
        console.notice("eval_first has no effect without eval_loader or train_loader.dataset.eval_fraction")
    if order.steps_in(recipe.scheduler.t_warmup, steps) >= steps:
        console.warn("scheduler.t_warmup is as long as the whole run, so the learning rate never reaches optimizer.lr")

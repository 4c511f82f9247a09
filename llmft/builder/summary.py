"""What a run says about itself before its first step."""

from llmft import console
from llmft.builder.model import Machine, PreparedModel
from llmft.config.parallel import Fsdp
from llmft.config.recipe import Recipe
from llmft.data.order import StepOrder
from llmft.data.preparing import Data
from llmft.data.shares import describe_shares
from llmft.engine import Engine
from llmft.placement import Placement


def describe_layout(placement: Placement, fsdp: Fsdp | None) -> str:
    degrees, parts = placement.degrees, []
    if fsdp and degrees.shard > 1:
        copies = f" x {degrees.replicate} replicas (HSDP)" if degrees.replicate > 1 else ""
        parts.append(f"FSDP {fsdp.sharding_strategy} over {degrees.shard} ranks{copies}")
    elif degrees.replicate > 1:
        parts.append(f"DDP over {degrees.replicate} ranks")
    if degrees.tensor > 1:
        kind = "tensor and sequence" if placement.sequence_parallel else "tensor"
        parts.append(f"{kind} parallel over {degrees.tensor} ranks")
    if degrees.pipeline > 1:
        parts.append(f"a pipeline of {degrees.pipeline} stages")
    if parts:
        return " x ".join(parts)
    return "one process (fsdp_config has nothing to shard over)" if fsdp else "one process"


def describe_reduction(placement: Placement) -> str:
    is_each_microbatch = placement.fsdp is not None and not placement.fsdp.reduces_once
    return f"gradients reduced once a {'microbatch' if is_each_microbatch else 'step'}"


def print_summary(
    recipe: Recipe, model: PreparedModel, engine: Engine, data: Data, order: StepOrder, steps: int
) -> None:
    placement, lora, fsdp, objective = engine.placement, model.spec.lora, recipe.fsdp_config, recipe.objective
    trainable, total = model.trainable_parameters, model.total_parameters
    method = "full fine-tune"
    if lora:
        method = f"{'QLoRA' if recipe.model.quantization else 'LoRA'} r={lora.r}"
    may_recompute = recipe.recomputation(Machine.of(engine.topology, recipe.precision).is_gpu)
    options = {
        engine.topology.device.type: True,
        str(placement.dtype).removeprefix("torch."): True,
        describe_reduction(placement): placement.fsdp,
        "base kept gathered": placement.fsdp and placement.fsdp.keeps_base_gathered,
        "CPU offload": placement.fsdp and placement.fsdp.offloads,
        f"activation checkpointing in {placement.recomputed_count} of {placement.block_count} blocks": may_recompute,
        "activation offload": placement.offloads_activations,
        "compiled": placement.compiles,
        "fused kernels": placement.fuses_kernels,
        "portable kernels": recipe.kernels == "portable",
    }
    rows = {
        "Model": f"{recipe.model.pretrained_model_name_or_path}, {method}, {objective.name.upper()}",
        "Trainable": f"{trainable:,} of {total:,} parameters ({trainable / total:.2%})",
        "Layout": ", ".join([describe_layout(placement, fsdp), *(text for text, is_on in options.items() if is_on)]),
        "Train data": data.train.summary(),
        **{f"  {label}": share for label, share in describe_shares(data.train, order, steps).items()},
        **{"Eval data" if label == "eval" else f"Eval {label}": held.summary() for label, held in data.evals.items()},
        "Steps": f"{steps:,} of {order.step_size} examples ({order.steps_per_epoch:,} an epoch), in "
        f"{'packed' if engine.rules.packed else 'padded'} microbatches of up to {placement.microbatch_tokens:,} tokens",
        "Run folder": recipe.save_folder,
    }
    for name, text in rows.items():
        console.say(f"{name:<11} {text}")
    if fsdp and fsdp.keep_base_gathered is True and not lora:
        console.notice("fsdp_config.keep_base_gathered has no effect: a full fine-tune has no frozen base")
    if fsdp and "HYBRID" in fsdp.sharding_strategy and placement.degrees.replicate == 1:
        console.notice("fsdp_config: there is one replica; set data_parallel_replicate_degree for more on one node")
    if lora and lora.lora_dropout and not objective.uses_dropout:
        console.notice(f"lora_dropout has no effect: {objective.name.upper()} trains without dropout")
    if data.train.mixture and len(data.evals) > 1 and (recipe.save_best or recipe.callbacks.early_stopper):
        console.notice(f"the best checkpoint and early stopping go by the first eval set, {next(iter(data.evals))}")
    if not data.evals and recipe.eval_first:
        console.notice("eval_first has no effect without eval_loader or train_loader.dataset.eval_fraction")
    if order.steps_in(recipe.scheduler.t_warmup, steps) >= steps:
        console.warn("scheduler.t_warmup is as long as the whole run, so the learning rate never reaches optimizer.lr")

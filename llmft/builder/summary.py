"""Prints what a run is about to do, and remarks on doubtful settings, before the first step."""

from llmft.builder.run_spec import RunSpec
from llmft.config.durations import Duration
from llmft.config.parallel import Fsdp
from llmft.config.recipe import Recipe
from llmft.data.shares import describe_labels, describe_shares
from llmft.distributed.placement import Placement
from llmft.engine import Engine
from llmft.engine.sampling import Sampler
from llmft.io import console
from llmft.io.repository import RUN_REVISION
from llmft.layout.blueprint import JointModel, Machine, PreparedModel
from llmft.layout.data_fit import most_tokens
from llmft.model.adapters.wrapper_names import OtherClass
from llmft.model.loading.structure import is_within

_FEW_STEPS = 20
_WHAT_IMAGES_TRAIN = {
    "none": "the tower and the projector are frozen, and each image's features are cached",
    "projector": "the projector trains; the tower is frozen, and its output is cached",
    "all": "the tower and the projector train",
}


def describe_layout(placement: Placement, fsdp: Fsdp | None) -> str:
    degrees = placement.degrees
    parts = []
    if fsdp and degrees.shard > 1:
        copies = f" x {degrees.replicate} replicas (HSDP)" if degrees.replicate > 1 else ""
        parts.append(f"FSDP {fsdp.sharding_strategy} over {degrees.shard} ranks{copies}")
    elif degrees.data > 1:
        parts.append(f"DDP over {degrees.data} ranks")
    if degrees.context > 1 and degrees.shard > 1:
        parts[-1] += f", context parallel over each {degrees.context} of them"
    elif degrees.context > 1:
        parts.append(f"context parallel over {degrees.context} ranks")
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


def print_summary(run: RunSpec, model: PreparedModel, engine: Engine) -> None:
    recipe = run.recipe
    data = run.data
    order = run.order
    lora = model.spec.lora
    trainable = model.trainable_parameters
    total = model.total_parameters
    method = f"{_lora_kind(recipe)} r={lora.r}" if lora else "full fine-tune"

    base = _with_checkpoint(recipe.model.pretrained_model_name_or_path, run.identity.base.revision)
    rows = {"Model": f"{base}, {method}, {recipe.objective.title}"}
    if adapter := recipe.model.pretrained_lora_id_or_path:
        rows["Adapter"] = _with_checkpoint(adapter, run.identity.settings.get("model.pretrained_lora_revision"))
    if run.teacher:
        rows["Teacher"] = _with_checkpoint(run.teacher.base.name, run.teacher.base.repository.revision)
    rows["Trainable"] = f"{trainable:,} of {total:,} parameters ({trainable / total:.2%})"
    rows |= _what_is_trained(model)
    rows["Layout"] = _layout_in_full(recipe, engine)
    rows["Train data"] = data.train.brief_summary()
    if labels := describe_labels(data):
        rows["Labels"] = labels
    for label, share in describe_shares(data.train, order, run.total_steps).items():
        rows[f"  {label}"] = share
    for label, examples in data.evals.items():
        rows[f"Eval {'data' if label == 'eval' else label}"] = examples.brief_summary()
    rows["Steps"] = (
        f"{run.total_steps:,}, each of {order.step_size} {_step_unit(run)} ({order.steps_per_epoch:,} an epoch), in "
        f"{_microbatches(engine)}"
    )
    rows["Optimizer"] = _optimization(run)
    rows |= _intervals(run)
    rows["Run folder"] = recipe.save_folder
    _print_rows(rows)


def _with_checkpoint(name: str, revision: str | None) -> str:
    """Says which checkpoint a run folder has stood for."""
    if revision and RUN_REVISION.fullmatch(revision) and (checkpoint := revision.rpartition("-")[0]) not in name:
        return f"{name} at {checkpoint}"
    return name


def print_job_summary(recipe: Recipe, runs: dict[str, RunSpec], joint: JointModel, engine: Engine) -> None:
    adapters = f"{len(runs)} {_lora_kind(recipe)} {'adapter' if len(runs) == 1 else 'adapters'}"
    _print_rows(
        {
            "Model": f"{recipe.model.pretrained_model_name_or_path}, {adapters}",
            "Layout": _layout_in_full(recipe, engine),
            "Steps": f"{'shared, ' if joint.mixes else ''}in {_microbatches(engine)}",
            "Run folders": f"in {recipe.save_folder}",
        }
    )
    rows = []
    for (name, run), adapter in zip(runs.items(), joint.adapters, strict=True):
        assert run.spec.lora is not None
        what = (
            f"{run.recipe.objective.title}, r={run.spec.lora.r} on "
            f"{' '.join(adapter.coverage.adapted)} ({adapter.trainable_parameters:,} parameters); "
            f"{run.total_steps:,} steps of {run.order.step_size} from {len(run.data.train):,} examples"
        )
        details = [_optimization(run), *(f"{action.lower()} {when}" for action, when in _intervals(run).items())]
        rows += [[f"  {name}", what], ["", "; ".join(filter(None, [*details, describe_labels(run.data)]))]]
    console.say(console.table(rows, "ll"))


def remark_on_settings(run: RunSpec, sampler: Sampler) -> None:
    """Points out settings that have no effect, or probably not the intended one. Collective."""
    placement = sampler.engine.placement
    recipe = run.recipe
    data = run.data
    lora = run.spec.lora
    fsdp = recipe.fsdp_config
    objective = recipe.objective
    if fsdp and fsdp.keep_base_gathered is True and not lora:
        console.notice("fsdp_config.keep_base_gathered has no effect: a full fine-tune has no frozen base")
    if fsdp and "HYBRID" in fsdp.sharding_strategy and placement.degrees.replicate == 1:
        console.notice("fsdp_config: there is one replica; set data_parallel_replicate_degree for more on one node")
    if lora and lora.lora_dropout and not objective.uses_dropout:
        console.notice(f"lora_dropout has no effect: {objective.title} trains without dropout")
    if sampling := objective.sampling:
        room = most_tokens(recipe, run.spec) - (data.train.longest_sequence - 1)
        if room < sampling.max_new_tokens:
            console.notice(f"max_seq_len leaves {room:,} tokens after the longest prompt, so such samples end there")
        if not sampler.can_stay_gathered():
            remedy = "; fsdp_config.keep_base_gathered: true avoids that, if the base fits" if lora else ""
            console.notice(f"sampling gathers the whole model for each new token, which is slow{remedy}")
    if run.total_steps < _FEW_STEPS and "max_duration" not in recipe.stated and not run.start.resumed:
        console.notice(
            f"on this data, the default of one epoch makes only {run.total_steps} of the {_FEW_STEPS} or more steps "
            "that a model usually needs. Train for longer with max_duration, as in max_duration=50ba"
        )
    if not data.evals and recipe.eval_first:
        console.notice("eval_first has no effect without eval_loader or train_loader.dataset.eval_fraction")
    if run.order.steps_in(recipe.scheduler.t_warmup, run.total_steps) >= run.total_steps:
        console.warn("scheduler.t_warmup is as long as the whole run, so the learning rate never reaches optimizer.lr")


def _optimization(run: RunSpec) -> str:
    optimizer = run.recipe.optimizer
    scheduler = run.recipe.scheduler
    clipping = run.recipe.algorithms.gradient_clipping
    parts = [optimizer.name, f"lr {optimizer.lr:g}", scheduler.name.removesuffix("_with_warmup")]
    if warmup := run.order.steps_in(scheduler.t_warmup, run.total_steps):
        parts[-1] += f" after {warmup:,} steps of warm-up"
    if optimizer.weight_decay:
        parts.append(f"weight decay {optimizer.weight_decay:g}")
    parts.append(
        f"clipping by {clipping.clipping_type} at {clipping.clipping_threshold:g}" if clipping else "no clipping"
    )
    return ", ".join(parts)


def _intervals(run: RunSpec) -> dict[str, str]:
    recipe = run.recipe

    def every(interval: Duration) -> str:
        steps = run.order.about_steps_in(interval, run.total_steps)
        return f"every {interval}, and at the end" if interval.amount and steps < run.total_steps else "at the end"

    saves = every(recipe.save_interval) + (f"; also at each best {recipe.criterion.title}" if recipe.keeps_best else "")
    if recipe.autosave_minutes:
        saves += f"; also after {recipe.autosave_minutes:g} minutes without one"
    evaluates = every(recipe.eval_interval) if run.data.evals and recipe.eval_interval.amount else "never"
    return {"Saves": saves, "Evaluates": evaluates}


def _print_rows(rows: dict[str, str]) -> None:
    for name, text in rows.items():
        console.say(console.labelled(name, text))


def _step_unit(run: RunSpec) -> str:
    sampling = run.objective.sampling
    return f"prompts x {sampling.per_prompt} samples" if sampling else "examples"


def _lora_kind(recipe: Recipe) -> str:
    return "QLoRA" if recipe.model.quantization else "LoRA"


def _microbatches(engine: Engine) -> str:
    kind = "packed" if engine.rules.packed else "padded"
    return f"{kind} microbatches of up to {engine.placement.microbatch_tokens:,} tokens"


def _layout_in_full(recipe: Recipe, engine: Engine) -> str:
    placement = engine.placement
    may_recompute = recipe.recomputation(Machine.of(recipe.layout, engine.topology).is_gpu)
    parts = [
        describe_layout(placement, recipe.fsdp_config),
        engine.topology.device.type,
        str(placement.dtype).removeprefix("torch."),
    ]
    if placement.fsdp:
        parts.append(describe_reduction(placement))
        if placement.fsdp.keeps_base_gathered:
            parts.append("base kept gathered")
        if placement.fsdp.offloads:
            parts.append("CPU offload")
    if may_recompute:
        parts.append(f"activation checkpointing in {placement.recomputed_count} of {placement.block_count} blocks")
    if placement.mlp_tiles > 1:
        parts.append(f"MLPs in {placement.mlp_tiles} tiles")
    if placement.offloads_activations:
        parts.append("activation offload")
    if placement.compiles:
        parts.append("compiled")
    if placement.fuses_kernels:
        parts.append("fused kernels")
    if recipe.kernels == "portable":
        parts.append("portable kernels")
    return ", ".join(parts)


def _what_is_trained(model: PreparedModel) -> dict[str, str]:
    spec = model.spec
    # A multimodal base may be loaded as its language model alone. That class has no towers, but the base's files do.
    towers = OtherClass(spec.base).towers if spec.base.has_two_classes and not spec.towers else spec.towers
    towers = [name for name in towers if not is_within(name, spec.trained_towers)]
    tower_part = [f"towers ({', '.join(name.rpartition('.')[2] for name in towers)})"] if towers else []
    rows = {"Not trained": tower_part}
    if spec.lora:
        rows = {"Adapted": list(model.coverage.adapted), "Not adapted": [*model.coverage.not_adapted, *tower_part]}
    if spec.tower_parts:
        rows["Images"] = [_WHAT_IMAGES_TRAIN[spec.settings.train_vision]]
    return {name: ", ".join(kinds) for name, kinds in rows.items() if kinds}

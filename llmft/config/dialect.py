"""Handles the keys of llm-foundry and PEFT that are not in llmft's schema, so that their recipes load.

A synonym is renamed, a key that only tunes another engine is dropped with a notice, and a key for something that llmft
lacks is refused with the way out.
"""

from collections.abc import Iterator
from typing import Any

from llmft.errors import RecipeError

_LOADER = "train_loader|eval_loader"
_DATASETS = (f"{_LOADER}.dataset", f"{_LOADER}.dataset.mix")

ENGINE_KEYS = {
    "": "expandable_segments max_split_size_mb cuda_load_lazy python_log_level log_config spin_dataloaders "
    "save_filename save_latest_filename load_strict_model_weights icl_seq_len icl_max_seq_len n_gpus "
    "device_train_batch_size device_train_grad_accum metadata",
    "model": "init_device use_flash_attention_2 attn_implementation attention_patch_type master_weights_dtype "
    "should_save_peft_only use_train_metrics",
    "model.config_overrides.attn_config": "attn_impl attn_uses_sequence_id",
    "model.lora.args": "inference_mode runtime_config base_model_name_or_path revision auto_mapping peft_version "
    "megatron_core qalora_group_size",
    _LOADER: "num_workers pin_memory prefetch_factor persistent_workers timeout",
    **dict.fromkeys(
        _DATASETS,
        "allow_pad_trimming pad_to_longest safe_load max_leftover_bins_to_keep auto_packing_replication "
        "override_eos_token_id_mismatch_error override_bos_token_id_mismatch_error",
    ),
    "fsdp_config": "activation_checkpointing_reentrant limit_all_gathers forward_prefetch backward_prefetch "
    "forward_prefetch_limit backward_prefetch_limit sync_module_states state_dict_type load_monolith_rank0_only "
    "keep_low_precision_grads verbose sharded_ckpt_prefix_dir",
    "fsdp_config.mixed_precision": "buffer_dtype",
    "tp_config": "strategy",
    "callbacks": "scheduled_gc nan_monitor oom_observer",
    "callbacks.memory_monitor": "memory_keys dist_aggregate_batch_interval",
    "callbacks.optimizer_monitor": "log_optimizer_metrics batch_log_interval",
    "callbacks.early_stopper": "dataloader_label",
    "callbacks.generate_callback": "batch_size use_cache",
    "loggers.wandb": "rank_zero_only",
    "loggers.tensorboard": "rank_zero_only flush_interval",
    "loggers.mlflow": "rank_zero_only flush_interval synchronous logging_buffer_seconds log_system_metrics resume "
    "log_duplicated_metric_every_n_steps model_registry_prefix model_registry_uri",
}
"""Keys that only tune another engine, by section. They are accepted and listed in one notice."""

_NO_STREAMING = "MDS streaming is not supported; give the files as dataset.path, and several sources as dataset.mix"
_NO_BENCHMARKS = "few-shot benchmarks are not built in; remove the key, and run them on the export"
REFUSED_KEYS = {
    "": {
        "icl_tasks": _NO_BENCHMARKS,
        "eval_gauntlet": _NO_BENCHMARKS,
        "icl_subset_num_batches": _NO_BENCHMARKS,
        "code_paths": "extra code is not imported; a dataset.preprocessing_fn names its own module",
        "save_ignore_keys": "checkpoints are always whole; save_weights_only leaves out the optimizer",
        "load_ignore_keys": "checkpoints load whole; load_weights_only leaves out the training state",
        "only_hf_checkpoint": "run `llmft export-hf` instead",
        "compile_config": "write `compile: true` instead",
        "lora": "move this section under `model`",
        "profiler": "there is no built-in profiler",
    },
    "model": {"load_in_8bit": "8-bit bases are not supported; use `quantization: nf4`"},
    "model.lora.args": {
        **dict.fromkeys(
            ("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "kasa_config"),
            "this initialisation is computed from the base weights or the data, and is not supported",
        ),
        **dict.fromkeys(
            ("alora_invocation_tokens", "arrow_config", "monteclora_config", "velora_config", "use_bdlora"),
            "this LoRA variant is not supported",
        ),
        "use_qalora": "QA-LoRA needs a GPTQ base, which is not supported; use `model.quantization: nf4`",
        "megatron_config": "Megatron layers are not supported; use tp_config",
    },
    **{section: dict.fromkeys(("remote", "local", "streams"), _NO_STREAMING) for section in _DATASETS},
    "callbacks": {
        "kill_loss_spike": "there is no such callback; a loss that is not finite stops the run",
        "run_timeout": "there is no such callback; send SIGTERM, which saves and stops",
        "load_checkpoint": "use load_path instead",
    },
    "callbacks.generate_callback": dict.fromkeys(
        ("do_sample", "temperature", "top_k", "top_p"),
        "samples are greedy, so that they compare across steps; remove it",
    ),
    "callbacks.hf_checkpointer": {"mlflow_registered_model_name": "models are not registered with MLflow; remove it"},
    "loggers": dict.fromkeys(
        ("inmemory", "mosaicml"), "this logger is not supported; use wandb, tensorboard or mlflow"
    ),
    "loggers.wandb": {"log_artifacts": "checkpoints are not uploaded to wandb; use an s3:// save_folder"},
}
"""Keys for what llmft lacks, by section, each with the way out. Null and false are accepted."""

ALWAYS_TRUE = {
    "": {"accumulate_train_batch_on_tokens": "a mean of microbatch means would depend on the layout"},
    **{section: {"decoder_only_format": "only causal language models are supported"} for section in _DATASETS},
}


def to_schema_keys(keys: dict[str, Any]) -> list[str]:
    """Rewrites `keys` in place into the schema's spelling, and returns the notices for the user."""
    _refuse_other_kinds(keys)
    _merge_lora_synonym(keys)
    for section, reasons in REFUSED_KEYS.items():
        for path, value in _pop(keys, section, list(reasons)):
            if value or (value == {} and section in ("loggers", "callbacks")):
                raise RecipeError(f"{path}: {reasons[path.rpartition('.')[2]]}.")
    for section, reasons in ALWAYS_TRUE.items():
        for path, value in _pop(keys, section, list(reasons)):
            if value is False:
                raise RecipeError(f"{path}: false is not supported: {reasons[path.rpartition('.')[2]]}. Remove it.")

    unused = [path for section, names in ENGINE_KEYS.items() for path, _ in _pop(keys, section, names.split())]
    for _, optimizer in _sections(keys, "optimizer"):
        if optimizer.get("name") == "decoupled_lionw":
            unused += [path for path, _ in _pop(keys, "optimizer", ["eps"])]
    for _, overrides in _sections(keys, "model.config_overrides"):
        if overrides.get("attn_config") == {}:
            del overrides["attn_config"]
    # Evaluation counts each row once, in file order, however these are set.
    unused += [path for path, value in _pop(keys, "eval_loader", ["drop_last"]) if value]
    order_keys = ["shuffle", "shuffle_seed", "packing_ratio"]
    for section in ("eval_loader.dataset", "eval_loader.dataset.mix"):
        unused += [path for path, value in _pop(keys, section, order_keys) if value]

    notices = [f"these keys tune llm-foundry's engine and have no effect here: {', '.join(unused)}"] if unused else []
    if any(value is False for _, value in list(_pop(keys, "fsdp_config", ["use_orig_params"]))):
        notices.append("fsdp_config.use_orig_params: false has no effect; FSDP always runs on the original parameters")
    return notices


def _refuse_other_kinds(keys: dict[str, Any]) -> None:
    """Refuses another kind of model or loader. This comes first, or each of its many keys would be reported."""
    for _, model in _sections(keys, "model"):
        if (name := model.get("name", "hf_causal_lm")) != "hf_causal_lm":
            raise RecipeError(
                f"model.name: llmft trains only Hugging Face causal language models, and not '{name!s:.80}'. Set it "
                "to hf_causal_lm, name the weights in model.pretrained_model_name_or_path, and remove the keys that "
                "describe the architecture."
            )
    for path, loader in _sections(keys, _LOADER):
        if (name := loader.get("name", "finetuning")) != "finetuning":
            raise RecipeError(
                f"{path}.name: the only loader is finetuning, and not '{name!s:.80}'. It reads plain text too: give "
                "the files as dataset.path, with dataset.overlong: split for whole documents."
            )


def _merge_lora_synonym(keys: dict[str, Any]) -> None:
    for _, model in _sections(keys, "model"):
        if (arguments := model.pop("peft_config", None)) is None:
            continue
        if model.get("lora") is not None:
            raise RecipeError("model.peft_config and model.lora.args are two names for one section; keep one.")
        model["lora"] = {"args": arguments}


def _pop(keys: dict[str, Any], section: str, names: list[str]) -> Iterator[tuple[str, Any]]:
    """Removes these names from each section that matches, and yields the dotted key and the value of each."""
    for path, found in _sections(keys, section):
        for name in names:
            if name in found:
                yield f"{path}.{name}".lstrip("."), found.pop(name)


def _sections(node: Any, pattern: str, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the maps at a dotted pattern, in which `a|b` is either name and a list stands for each of its items."""
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _sections(item, pattern, f"{path}.{index}")
    elif isinstance(node, dict) and not pattern:
        yield path.lstrip("."), node
    elif isinstance(node, dict):
        names, _, rest = pattern.partition(".")
        for name in names.split("|"):
            yield from _sections(node.get(name), rest, f"{path}.{name}")

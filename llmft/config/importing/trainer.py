"""What the three tools share: the arguments of transformers' `Trainer`, with its defaults, and those of PEFT."""

from typing import Any

from llmft.config.importing.port import Keys, Port

NOT_NEEDED = (
    r"tf32 ddp_\w+ dataloader_(num_workers|pin_memory|prefetch_factor|persistent_workers) logging_\w+ log_level "
    r"gradient_checkpointing(_kwargs)? per_device_eval_batch_size remove_unused_columns overwrite_output_dir do_train "
    r"do_eval torch_compile\w* local_rank debug attn_implementation low_cpu_mem_usage use_liger_kernel "
    r"(hf_)?hub_token save_safetensors"
)
"""Keys about speed, memory and printing, which llmft settles itself. None changes what is learned."""
UNLESS_ON = "group_by_length push_to_hub resume_from_checkpoint neftune_noise_alpha label_smoothing_factor"
"""Features that llmft lacks. Their keys are refused only if the config turns them on."""

_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit")
_QUANTISED_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "adamw_torch_4bit", "paged_adamw_8bit")
_SCHEDULES = {
    "linear": "linear_decay_with_warmup",
    "cosine": "cosine_with_warmup",
    "constant_with_warmup": "constant_with_warmup",
    "constant": None,  # which ignores a warm-up
}


def port_step(port: Port, per_device: int, accumulation: int, gpus: int) -> None:
    port.set("global_train_batch_size", per_device * accumulation * gpus)
    port.differences.append(
        f"A step is batch size {per_device} x accumulation {accumulation} x GPUs {gpus}. In llmft it does not depend "
        "on the GPUs, so if the config ran on another number of them, import it with --gpus."
    )


def port_optimizer(port: Port, keys: Keys, name_key: str, lr: float | None) -> None:
    if keys.choice(name_key, dict.fromkeys(_ADAMW, False) | dict.fromkeys(_QUANTISED_ADAMW, True), _ADAMW[0]):
        port.differences.append("AdamW's state is kept in 32 bits, which takes more memory.")
    port.set("optimizer.lr", keys.number("learning_rate", lr))
    if (betas := [keys.number("adam_beta1", 0.9), keys.number("adam_beta2", 0.999)]) != [0.9, 0.999]:
        port.set("optimizer.betas", betas)
    port.set("optimizer.eps", keys.number("adam_epsilon"))
    if weight_decay := keys.number("weight_decay"):
        port.set("optimizer.weight_decay", weight_decay)
        port.set("optimizer.decay_norms_and_biases", False)
    norm = keys.number("max_grad_norm", 1.0)
    port.set("algorithms", {"gradient_clipping": {"clipping_threshold": norm} if norm > 0 else None})


def port_schedule(port: Port, keys: Keys, name_key: str, name: str, epochs: float, warmup: float = 0) -> None:
    steps = keys.number("max_steps", -1)
    port.set("max_duration", f"{steps}ba" if steps > 0 else f"{epochs:g}ep")
    share = keys.number("warmup_ratio", warmup)
    warmup = keys.number("warmup_steps", share)
    if schedule := keys.choice(name_key, _SCHEDULES, name):
        port.set("scheduler.name", schedule)
        port.set("scheduler.t_warmup", _interval(warmup) if warmup else None)


def port_run(port: Port, keys: Keys) -> None:
    """Imports the seed, the precision, the layout, and when and where things are saved."""
    port.set("seed", keys.number("seed", 42))
    is_bf16 = keys.take("bf16")  # it needs no key, since it is llmft's default wherever a device has it
    is_fp16 = keys.take("fp16")
    port.set("precision", "amp_fp16" if is_fp16 and not is_bf16 else None)
    if any([keys.take("deepspeed"), keys.take("fsdp"), keys.take("fsdp_config")]):
        port.set("fsdp_config", {})
    port.set("train_loader.drop_last", keys.take("dataloader_drop_last"))
    port.set("run_name", keys.take("run_name"))
    if keys.take("output_dir"):  # it holds the other tool's checkpoints and exports
        port.differences.append("The run is saved under runs/, not in output_dir.")
    for action in ("save", "eval"):
        steps = keys.number(f"{action}_steps")
        strategy = keys.take(f"{action}_strategy", "steps")
        if strategy == "epoch" or (strategy == "steps" and steps):
            port.set(f"{action}_interval", "1ep" if strategy == "epoch" else _interval(steps))
    port.set("save_num_checkpoints_to_keep", keys.number("save_total_limit") or None)
    port.set("save_weights_only", keys.take("save_only_model") or None)
    for logger in keys.names("report_to"):
        if logger in ("wandb", "tensorboard", "mlflow"):
            port.set(f"loggers.{logger}", {})
        elif logger != "none":
            keys.refuse("report_to", "llmft logs to wandb, tensorboard and mlflow")


def port_arguments(port: Port, keys: Keys, gpus: int, lr: float) -> None:
    """Imports the step, the optimizer, the schedule and the run, for a tool that keeps `Trainer`'s own names."""
    per_device = keys.number("per_device_train_batch_size", 8)
    port_step(port, per_device, keys.number("gradient_accumulation_steps", 1), gpus)
    port_optimizer(port, keys, "optim", lr)
    port_schedule(port, keys, "lr_scheduler_type", "linear", keys.number("num_train_epochs", 3))
    port_run(port, keys)


def port_base_model(port: Port, keys: Keys, name_key: str, revision_key: str) -> None:
    port.set("model.pretrained_model_name_or_path", keys.take(name_key))
    port.set("model.revision", keys.take(revision_key))
    port.set("model.trust_remote_code", keys.take("trust_remote_code") or None)


def lora_arguments(
    keys: Keys, rank: int | None = None, alpha: int | None = None, dropout: float | None = None, prefix: str = ""
) -> dict[str, Any]:
    """Reads the LoRA keys that axolotl and TRL spell alike, with these defaults, and returns them by PEFT's names.

    `prefix` is what the tool puts before `use_dora` and `use_rslora`.
    """
    return {
        "r": keys.number("lora_r", rank),
        "lora_alpha": keys.number("lora_alpha", alpha),
        "lora_dropout": keys.number("lora_dropout", dropout),
        "target_modules": keys.take("lora_target_modules"),
        "target_parameters": keys.take("lora_target_parameters"),
        "modules_to_save": keys.take("lora_modules_to_save"),
        "use_dora": keys.take(f"{prefix}use_dora"),
        "use_rslora": keys.take(f"{prefix}use_rslora"),
    }


def port_lora(port: Port, arguments: dict[str, Any]) -> None:
    port.set("model.lora.args", {name: value for name, value in arguments.items() if value})


def port_quantization(port: Port, keys: Keys, is_4bit: bool = False) -> None:
    port.set("model.quantization", "nf4" if keys.take("load_in_4bit") or is_4bit else None)
    if keys.take("load_in_8bit"):
        port.differences.append("The base is kept in 16 bits, not 8. `model.quantization: nf4` makes it smaller.")


def port_held_out(port: Port, keys: Keys, key: str) -> None:
    if (size := keys.number(key, 0)) >= 1:
        keys.refuse(key, "llmft holds out a share of the rows, so give a number below 1")
    elif size:
        port.set("train_loader.dataset.eval_fraction", size)


def port_packing(port: Port) -> None:
    """The other tool's step counts packed sequences, each of which holds many examples."""
    port.set("train_loader.dataset.packing_ratio", "auto")
    port.differences.append("Each step has as many examples as the packed sequences would hold on average.")


def as_one_dataset(sources: list[dict[str, Any]]) -> dict[str, Any]:
    """A mixture without weights has each row once in an epoch, as concatenated data sets have."""
    return sources[0] if len(sources) == 1 and "max_examples" not in sources[0] else {"mix": sources}


def _interval(steps: float) -> str:
    """`Trainer` reads a number below 1 as a share of the run."""
    return f"{steps:g}dur" if steps < 1 else f"{int(steps)}ba"

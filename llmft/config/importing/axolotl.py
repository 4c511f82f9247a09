"""Imports a config of axolotl."""

import os
from typing import Any

from llmft.config.importing import trainer
from llmft.config.importing.port import Keys, Port

_NOT_NEEDED = (
    r"strict model_type tokenizer_type processor_type dataset_prepared_path dataset_(processes|num_proc) "
    r"skip_prepare_dataset pad_to_sequence_len eval_sample_packing eval_batch_size (flash|sdp|xformers|flex)_att\w+ "
    r"liger_\w+ lora_\w+_kernel cut_cross_entropy use_kernels use_(scatter|sonic)moe experts_implementation tiled_mlp "
    r"fused_attn_kernel activation_offloading experimental_skip_move_to_device fsdp_version dp_\w+_size device_map "
    r"loss_watchdog_\w+ eot_tokens lora_fan_in_fan_out hf_use_auth_token resize_token_embeddings_to_32x wandb_watch"
)
_UNLESS_ON = "gptq reward_model tokenizer_use_mistral_common quantize_moe_experts early_stopping_patience"
_KERNEL_PLUGINS = ("CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin")
_OBJECTIVES = {None: "sft", "dpo": "dpo", "orpo": "orpo", "simpo": "simpo"}
_USUAL_MESSAGE_KEYS = {"role": ("role", "from"), "content": ("content", "value")}
_DATA_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet", ".txt")


def port_axolotl(port: Port, keys: Keys, gpus: int) -> None:
    _port_model(port, keys)
    _port_tokenizer(port, keys)
    objective = keys.choice("rl", _OBJECTIVES, None)
    if objective != "sft":
        port.set("objective.name", objective)
        port.set("objective.beta", keys.number("orpo_alpha" if objective == "orpo" else "rl_beta"))
        port.set("objective.gamma", keys.number("simpo_gamma"))
    _port_data(port, keys, is_sft=objective == "sft")

    for key, section in (("tensor_parallel", "tp_config"), ("context_parallel", "cp_config")):
        if (degree := keys.number(f"{key}_size", 1)) > 1:  # those GPUs share their examples
            port.set(f"{section}.{key}_degree", degree)
            gpus = max(gpus // degree, 1)
    trainer.port_step(port, keys.number("micro_batch_size", 1), keys.number("gradient_accumulation_steps", 1), gpus)
    trainer.port_optimizer(port, keys, "optimizer", None)
    if keys.peek("warmup_steps") is None and keys.peek("warmup_ratio") is None:
        port.differences.append("axolotl's default warm-up is 3% of the run, but there it is at most 100 steps.")
    trainer.port_schedule(port, keys, "lr_scheduler", "cosine", keys.number("num_epochs", 1), warmup=0.03)
    port.set("scheduler.alpha_f", keys.number("cosine_min_lr_ratio"))
    trainer.port_run(port, keys)
    for action in ("save", "eval"):
        if count := keys.number(f"{action}s_per_epoch"):
            port.set(f"{action}_interval", f"{1 / count:.4g}ep")
    port.set("autoresume", keys.take("auto_resume_from_checkpoints") or None)
    for key in ("project", "entity", "name"):
        port.set(f"loggers.wandb.{key}", keys.take(f"wandb_{key}") or None)
    port.set("loggers.tensorboard", {} if keys.take("use_tensorboard") else None)
    for plugin in keys.names("plugins"):
        if not plugin.endswith(_KERNEL_PLUGINS):
            keys.refuse("plugins", f"llmft has nothing like {plugin!r:.100}")
    keys.finish(f"{trainer.NOT_NEEDED} {_NOT_NEEDED}", f"{trainer.UNLESS_ON} {_UNLESS_ON}")


def _port_model(port: Port, keys: Keys) -> None:
    trainer.port_base_model(port, keys, "base_model", "revision_of_model")
    trainer.port_quantization(port, keys)
    lora = trainer.lora_arguments(keys, prefix="peft_")
    layers = keys.take("peft_layers_to_transform")
    if keys.take("lora_target_linear"):
        if {"embed_tokens", "lm_head"} & set(lora["target_modules"] or ()):
            keys.refuse("lora_target_linear", "list all the layers in lora_target_modules, since it has embeddings")
        lora["target_modules"] = "all-linear"
    if keys.choice("adapter", {None: False, "lora": True, "qlora": True}, None):
        trainer.port_lora(port, lora)
        port.set("model.lora.args.layers_to_transform", layers)  # a 0 here is the first layer, and not "off"


def _port_tokenizer(port: Port, keys: Keys) -> None:
    port.set("tokenizer.name", keys.take("tokenizer_config"))
    port.set("tokenizer.add_tokens", keys.take("tokens") or None)
    special = Keys(keys.take("special_tokens", {}), port, "special_tokens.")
    for name in ("bos_token", "eos_token", "unk_token"):
        port.set(f"tokenizer.kwargs.{name}", special.take(name))
    special.finish("pad_token")
    template = keys.take("chat_template", "tokenizer_default")
    if template == "chatml":
        port.set("tokenizer.chat_template", template)
    elif template != "tokenizer_default":
        port.differences.append("Chats get the model's own template, not axolotl's. See them with `llmft data`.")


def _port_data(port: Port, keys: Keys, is_sft: bool) -> None:
    port.set("max_seq_len", keys.number("sequence_len", 512))
    overlong = keys.choice("excess_length_strategy", {"drop": "drop", "truncate": "truncate", "raise": "error"}, "drop")
    learns_prompts = keys.take("train_on_inputs")
    for key, loader in (("datasets", "train_loader"), ("test_datasets", "eval_loader")):
        sources = []
        for index, entry in enumerate(keys.take(key, [])):
            source = _source(Keys(entry, port, f"{key}.{index}."), port, is_sft)
            sources.append({"overlong": overlong} | source | ({"target_prompts": "all"} if learns_prompts else {}))
        if loader == "eval_loader" and len(sources) > 1:
            port.set(loader, [{"label": f"test{index}", "dataset": one} for index, one in enumerate(sources)])
        elif sources:
            port.set(f"{loader}.dataset", trainer.as_one_dataset(sources))
    trainer.port_held_out(port, keys, "val_set_size")
    if keys.take("sample_packing"):
        trainer.port_packing(port)


def _source(keys: Keys, port: Port, is_sft: bool) -> dict[str, Any]:
    path = str(keys.take("path", ""))
    options = {name: value for name in ("name", "data_files", "revision") if (value := keys.take(name))}
    split = keys.take("split", "train")
    source: dict[str, Any]
    if path.endswith(_DATA_SUFFIXES) and split == "train" and not options:
        source = {"path": path}
    elif path.endswith(_DATA_SUFFIXES):  # only `datasets` knows slices such as train[:10%]
        builder = {".jsonl": "json", ".txt": "text"}.get(suffix := os.path.splitext(path)[1], suffix[1:])
        source = {"hf_name": builder, "split": split, "hf_kwargs": {"data_files": path} | options}
    else:
        source = {"hf_name": path, "split": split} | ({"hf_kwargs": options} if options else {})

    chats = ("chat_template",) if is_sft else ("chat_template.default",)
    kinds = (*chats, "alpaca", "completion") if is_sft else chats
    kind = keys.choice("type", {kind: kind for kind in kinds}, None)
    if kind == "alpaca":
        port.differences.append("Alpaca rows get the model's chat template if it has one, and else Alpaca's prompt.")
    elif kind == "completion":
        source |= {"columns": {"text": keys.take("field", "text")}, "overlong": "split"}
    else:
        fields = ("messages",) if is_sft else ("messages", "chosen", "rejected")
        columns = {name: keys.take(f"field_{name}", name) for name in fields}
        if columns["messages"] not in ("messages", "conversations") or any(columns[one] != one for one in fields[1:]):
            source["columns"] = columns
        _check_messages(keys)
    keys.finish("ds_type", "drop_system_message")
    return source


def _check_messages(keys: Keys) -> None:
    """llmft recognises the usual spellings of messages by itself, and learns the assistant's turns to their end."""
    mappings = keys.take("message_property_mappings", {})
    for name, usual in _USUAL_MESSAGE_KEYS.items():
        if keys.take(f"message_field_{name}", mappings.get(name, name)) not in usual:
            keys.refuse("message_property_mappings", f"a message's {name} must be named {' or '.join(usual)}")
    if not set(keys.names("roles_to_train")) <= {"assistant", "gpt"}:
        keys.refuse("roles_to_train", "llmft learns the assistant's turns, or with train_on_inputs all turns")
    if any(names != [role] for role, names in keys.take("roles", {}).items()):
        keys.refuse("roles", "rename the roles in the data, or in a preprocessing_fn")
    keys.choice("train_on_eos", {"turn": None}, "turn")

"""Imports a config of `trl sft`, `trl dpo`, `trl kto`, `trl reward` or `trl grpo`."""

from typing import Any

from llmft.config.importing import trainer
from llmft.config.importing.port import Keys, Port

_NOT_NEEDED = (
    r"(torch_)?dtype dataset_num_proc padding_free pad_to_multiple_of pad_token activation_offloading eval_packing "
    r"use_bnb_nested_quant lora_task_type precompute_ref_\w+ use_vllm vllm_\w+ ds3_gather_for_generation "
    r"log_completions num_completions_to_print"
)
_UNLESS_ON = "dataset_streaming streaming"
_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-4, "grpo": 1e-6}
"""Each command's default."""
_LOSSES = {"sft": ("nll", "chunked_nll"), "dpo": ("sigmoid", "ipo"), "kto": ("kto",), "reward": ()}
_SAME_IN_GRPO = (
    *("beta", "temperature", "top_p", "num_iterations", "epsilon", "epsilon_high", "loss_type", "scale_rewards"),
    *("importance_sampling_level", "mask_truncated_completions"),
)
"""These keys have the same names and defaults in llmft."""
_REWARDS_OF_TRL = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_SHARDED_LAUNCHES = ("zero1", "zero2", "zero3", "fsdp1", "fsdp2")
_GPUS_OF_A_NAMED_LAUNCH = 8
_HOW_TO_NAME_THE_COMMAND = "If it is for another command, add `command: sft`, `dpo`, `kto` or `reward` to it"


def port_trl(port: Port, keys: Keys, gpus: int) -> None:
    if (keys.peek("reward_funcs") or keys.peek("reward_model_name_or_path")) and keys.peek("command") != "grpo":
        keys.refuse("reward_funcs", "RLOO has these keys too, and llmft lacks it. For GRPO, add `command: grpo`")
        return
    is_named = keys.peek("command") is not None
    command = keys.choice("command", {name: name for name in _LEARNING_RATES}, _guess_command(keys))
    if not is_named:
        port.differences.append(f"The config is taken to be for `trl {command}`. {_HOW_TO_NAME_THE_COMMAND}.")
    _port_model(port, keys, command)
    if command == "grpo":
        _port_grpo(port, keys)
    else:
        _port_objective(port, keys, command)
    _port_data(port, keys, command)
    if command == "sft":
        _port_targets(port, keys, is_named)
    gpus_in_config = _port_launch(port, keys)
    trainer.port_arguments(port, keys, gpus if gpus > 1 else gpus_in_config, _LEARNING_RATES[command])
    if command == "grpo":
        _count_prompts(port, keys)
    keys.finish(f"{trainer.NOT_NEEDED} {_NOT_NEEDED}", f"{trainer.UNLESS_ON} {_UNLESS_ON}")


def _guess_command(keys: Keys) -> str:
    """TRL's configs do not name their command, so this goes by the keys that only some commands have."""
    loss = keys.peek("loss_type")
    if loss == "kto" or keys.peek("desirable_weight") or keys.peek("undesirable_weight"):
        return "kto"
    if keys.peek("lora_task_type") == "SEQ_CLS":
        return "reward"
    if keys.peek("beta") is not None or any(loss in (name, [name]) for name in _LOSSES["dpo"]):
        return "dpo"
    return "sft"


def _port_objective(port: Port, keys: Keys, command: str) -> None:
    losses = keys.names("loss_type")
    if losses and not (len(losses) == 1 and losses[0] in _LOSSES[command]):
        keys.refuse("loss_type", "llmft has nll for SFT, sigmoid and ipo for DPO, and kto for KTO")
    if command != "sft":
        port.set("objective.name", command)
    if command in ("dpo", "kto"):
        port.set("objective.beta", keys.number("beta", 0.1))
    if command == "dpo":
        port.set("objective.loss_type", "ipo" if losses == ["ipo"] else None)
        port.set("objective.label_smoothing", keys.number("label_smoothing"))
    elif command == "kto":  # without the weights, llmft would balance the two labels
        for key in ("desirable_weight", "undesirable_weight"):
            port.set(f"objective.{key}", keys.number(key, 1.0))


def _port_grpo(port: Port, keys: Keys) -> None:
    port.set("objective.name", "grpo")
    port.set("objective.rewards", _rewards(port, keys))
    port.set("objective.samples_per_prompt", keys.number("num_generations", 8))
    port.set("objective.max_new_tokens", keys.number("max_completion_length", 512))
    if keys.take("use_bias_correction_kl", True) and keys.peek("beta"):
        keys.refuse(
            "beta", "llmft's KL term has no bias correction. To accept that, add `use_bias_correction_kl: false`"
        )
    if keys.peek("loss_type") == "cispo" and keys.peek("epsilon_high") is None:  # llmft's default would be 5
        port.set("objective.epsilon_high", keys.peek("epsilon") or 0.2)
    for key in _SAME_IN_GRPO:
        port.set(f"objective.{key}", keys.take(key))
    if keys.peek("use_vllm"):
        port.differences.append("llmft samples by itself. `objective.server` would use a vLLM server instead.")


def _rewards(port: Port, keys: Keys) -> dict[str, Any]:
    """Returns each reward with its weight, in TRL's order: the reward model first."""
    names = [model] if (model := keys.take("reward_model_name_or_path")) else []
    for function in keys.names("reward_funcs"):
        module, _, name = function.rpartition(".")
        if name in _REWARDS_OF_TRL and not module:
            module = "trl.rewards"
            port.differences.append("The rewards in trl.rewards are TRL's own, so it must stay installed.")
        elif not module:
            keys.refuse("reward_funcs", f"write {name!r:.60} as a function of your own, and name it module.function")
        names.append(f"{module}:{name}")
    weights = keys.take("reward_weights", [1.0] * len(names))
    if len(weights) != len(names):
        keys.refuse("reward_weights", f"there must be one for each of the {len(names)} rewards")
    return dict(zip(names, weights, strict=False))


def _count_prompts(port: Port, keys: Keys) -> None:
    """TRL's batch size counts samples, and llmft's counts their prompts."""
    prompts, rest = divmod(port.recipe["global_train_batch_size"], port.recipe["objective"]["samples_per_prompt"] or 1)
    if rest:
        keys.refuse("num_generations", "it must divide the samples of a step. Check --gpus")
    port.set("global_train_batch_size", prompts)
    port.set("train_loader.drop_last", True)  # TRL's sampler leaves out an epoch's last, short step
    port.differences.append("That step counts samples, and global_train_batch_size counts their prompts.")


def _port_launch(port: Port, keys: Keys) -> int:
    """Imports the keys that TRL passes on to `accelerate launch`, and returns the number of GPUs that they imply."""
    gpus = 1
    launch = keys.take("accelerate_config", "single_gpu")
    if launch in (*_SHARDED_LAUNCHES, "multi_gpu"):
        gpus = _GPUS_OF_A_NAMED_LAUNCH
    elif launch != "single_gpu":
        keys.refuse("accelerate_config", "the import does not read this file, so give its num_processes as --gpus")
    if launch in _SHARDED_LAUNCHES:
        port.set("fsdp_config", {})
    return int(keys.number("num_processes", gpus))


def _port_model(port: Port, keys: Keys, command: str) -> None:
    trainer.port_base_model(port, keys, "model_name_or_path", "model_revision")
    port.set("tokenizer.kwargs.eos_token", keys.take("eos_token"))
    keys.choice("bnb_4bit_quant_type", {"nf4": None}, "nf4")
    trainer.port_quantization(port, keys)
    lora = trainer.lora_arguments(keys, rank=16, alpha=32, dropout=0.05)
    if command != "sft":  # TRL turns dropout off for the others
        del lora["lora_dropout"]
    if keys.take("use_peft"):
        if lora["target_modules"] == ["all-linear"]:
            lora["target_modules"] = "all-linear"
        elif not (lora["target_modules"] or lora["target_parameters"]):
            lora["target_modules"] = ["q_proj", "v_proj"]
            port.differences.append("The targets are PEFT's defaults for Llama, Mistral, Qwen and Gemma.")
        trainer.port_lora(port, lora)


def _port_data(port: Port, keys: Keys, command: str) -> None:
    reading: dict[str, Any] = {}
    is_packed = command == "sft" and keys.take("packing")
    cuts_at_max_length = keys.take("packing_strategy", "bfd") == "bfd" or not is_packed
    if command != "grpo" and not keys.is_null("max_length"):  # otherwise TRL cuts nothing, and nor does llmft
        port.set("max_seq_len", keys.number("max_length", keys.number("max_seq_length", 1024)))
        if command == "reward":
            reading["overlong"] = "drop"
        else:
            reading["overlong"] = "truncate" if cuts_at_max_length else "split"
    if (column := keys.take("dataset_text_field", "text")) != "text":
        reading["columns"] = {"text": column}

    source = {"hf_name": keys.take("dataset_name")}
    if name := keys.take("dataset_config"):
        source["hf_kwargs"] = {"name": name}
    train_split = keys.take("dataset_train_split", "train")
    test_split = keys.take("dataset_test_split", "test")
    if mixture := keys.take("datasets"):  # TRL then ignores `dataset_name`
        sources = [_mixed_source(Keys(entry, port, f"datasets.{index}.")) for index, entry in enumerate(mixture)]
        port.set("train_loader.dataset", trainer.as_one_dataset(sources) | reading)
        trainer.port_held_out(port, keys, "test_split_size")
    else:
        port.set("train_loader.dataset", source | reading | {"split": train_split})
        if keys.peek("eval_strategy") in ("steps", "epoch"):
            port.set("eval_loader.dataset", source | reading | {"split": test_split})
    if is_packed:
        trainer.port_packing(port)


def _mixed_source(keys: Keys) -> dict[str, Any]:
    source = {"hf_name": keys.take("path"), "split": keys.take("split", "train")}
    if options := {name: value for name in ("name", "data_dir", "data_files") if (value := keys.take(name))}:
        source["hf_kwargs"] = options
    keys.finish()
    return source


def _port_targets(port: Port, keys: Keys, is_named: bool) -> None:
    """Imports which tokens SFT learns. TRL's default goes by the rows, which the import does not read."""
    answers_only = keys.take("assistant_only_loss")
    completions_only = keys.take("completion_only_loss")
    if not answers_only and completions_only is None:
        reason = (
            "TRL learns only the completion of a prompt, but all of `messages` or `text`. Add `completion_only_loss: "
            "true` for the first kind of row and `false` for the others, or `assistant_only_loss: true`"
        )
        if not is_named:
            reason += f". The config is taken to be for `trl sft`. {_HOW_TO_NAME_THE_COMMAND}"
        keys.refuse("completion_only_loss", reason)
    elif not (answers_only or completions_only):
        port.set("train_loader.dataset.target_prompts", "all")

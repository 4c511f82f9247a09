"""Imports a config of `trl sft` or `trl dpo`."""

from llmft.config.importing import trainer
from llmft.config.importing.port import Keys, Port

_NOT_NEEDED = (
    r"(torch_)?dtype dataset_num_proc padding_free pad_to_multiple_of pad_token activation_offloading eval_packing "
    r"use_bnb_nested_quant lora_task_type precompute_ref_\w+ packing_strategy"
)


def port_trl(port: Port, keys: Keys, gpus: int) -> None:
    _port_model(port, keys)
    # The config does not name its command, so DPO is known only by the keys that SFT lacks.
    beta = keys.number("beta")
    losses = keys.names("loss_type")
    if is_dpo := beta is not None or losses in (["sigmoid"], ["ipo"]):
        port.set("objective", {"name": "dpo", "beta": 0.1 if beta is None else beta})
        port.set("objective.loss_type", "ipo" if losses == ["ipo"] else None)
        port.set("objective.label_smoothing", keys.number("label_smoothing"))
        port.differences.append("The config is taken to be for `trl dpo`.")
    else:
        port.differences.append(
            "The config is taken to be for `trl sft`. If it is for `trl dpo`, add `beta: 0.1` to it."
        )
    if losses not in ([], ["sigmoid"], ["ipo"], ["nll"], ["chunked_nll"]):
        keys.refuse("loss_type", "llmft has nll for SFT, and sigmoid and ipo for DPO")
    _port_data(port, keys, is_dpo)
    trainer.port_arguments(port, keys, gpus, lr=1e-6 if is_dpo else 2e-5)
    keys.finish(f"{trainer.NOT_NEEDED} {_NOT_NEEDED}", f"{trainer.UNLESS_ON} dataset_streaming")


def _port_model(port: Port, keys: Keys) -> None:
    trainer.port_base_model(port, keys, "model_name_or_path", "model_revision")
    port.set("tokenizer.kwargs.eos_token", keys.take("eos_token"))
    keys.choice("bnb_4bit_quant_type", {"nf4": None}, "nf4")
    trainer.port_quantization(port, keys)
    lora = trainer.lora_arguments(keys, rank=16, alpha=32, dropout=0.05)
    if keys.take("use_peft"):
        if lora["target_modules"] == ["all-linear"]:
            lora["target_modules"] = "all-linear"
        elif not (lora["target_modules"] or lora["target_parameters"]):
            lora["target_modules"] = ["q_proj", "v_proj"]
            port.differences.append("The targets are PEFT's defaults for Llama, Mistral, Qwen and Gemma.")
        trainer.port_lora(port, lora)


def _port_data(port: Port, keys: Keys, is_dpo: bool) -> None:
    port.set("max_seq_len", keys.number("max_length", keys.number("max_seq_length", 1024)))
    source = {"hf_name": keys.take("dataset_name"), "overlong": "truncate"}
    if name := keys.take("dataset_config"):
        source["hf_kwargs"] = {"name": name}
    if (column := keys.take("dataset_text_field", "text")) != "text":
        source["columns"] = {"text": column}
    port.set("train_loader.dataset", source | {"split": keys.take("dataset_train_split", "train")})
    split = keys.take("dataset_test_split", "test")
    if keys.peek("eval_strategy") in ("steps", "epoch"):
        port.set("eval_loader.dataset", source | {"split": split})
    if is_dpo:
        port.recipe["model"].get("lora", {}).get("args", {}).pop("lora_dropout", None)  # TRL turns dropout off for DPO
        return
    if keys.take("packing"):
        trainer.port_packing(port)
    answers_only = keys.take("assistant_only_loss")
    completions_only = keys.take("completion_only_loss")
    if not answers_only and completions_only is None:
        keys.refuse(
            "completion_only_loss",
            "TRL learns only the completion of a prompt, but all of `messages` or `text`. Add `completion_only_loss: "
            "true` for the first kind of row and `false` for the others, or `assistant_only_loss: true`",
        )
    elif not (answers_only or completions_only):
        port.set("train_loader.dataset.target_prompts", "all")

"""Imports a config of LLaMA-Factory, whose data sets are described in a `dataset_info.json`."""

import json
from pathlib import Path
from typing import Any

from llmft.config.importing import trainer
from llmft.config.importing.port import Keys, Port
from llmft.errors import RecipeError, did_you_mean

_NOT_NEEDED = (
    r"preprocessing_\w+ overwrite_cache cache_dir plot_loss flash_attn enable_liger_kernel use_unsloth(_gc)? "
    r"disable_gradient_checkpointing use_v1_kernels double_quantization neat_packing use_fast_tokenizer"
)
_UNLESS_ON = "streaming pure_bf16 fp8 freeze_language_model resize_vocab"
_STAGES = {"sft": "sft", "pt": "pt", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}
_SAME_COLUMNS = ("messages", "system", "tools", "images", "chosen", "rejected")
_USUAL_TAGS = {
    "role_tag": ("from", "role"),
    "content_tag": ("value", "content"),
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant"),
    "system_tag": ("system",),
    "observation_tag": ("observation", "tool"),
    "function_tag": ("function_call",),
}


def port_llama_factory(port: Port, keys: Keys, gpus: int) -> None:
    _port_model(port, keys)
    stage = keys.choice("stage", _STAGES, "sft")
    _port_objective(port, keys, stage)
    _port_data(port, keys, stage)
    trainer.port_arguments(port, keys, gpus, lr=5e-5)
    keys.finish(f"{trainer.NOT_NEEDED} {_NOT_NEEDED}", f"{trainer.UNLESS_ON} {_UNLESS_ON}")


def _port_model(port: Port, keys: Keys) -> None:
    trainer.port_base_model(port, keys, "model_name_or_path", "model_revision")
    keys.choice("quantization_method", {"bnb": None, "bitsandbytes": None}, "bnb")
    trainer.port_quantization(port, keys, keys.choice("quantization_bit", {None: False, 4: True}, None))
    rank = keys.number("lora_rank", 8)
    targets = keys.names("lora_target", "all")
    lora = {
        "r": rank,
        "lora_alpha": keys.number("lora_alpha", 2 * rank),
        "lora_dropout": keys.number("lora_dropout"),
        "target_modules": "all-linear" if targets == ["all"] else targets,
        "modules_to_save": keys.names("additional_target"),
        "use_dora": keys.take("use_dora"),
        "use_rslora": keys.take("use_rslora"),
    }
    if keys.choice("finetuning_type", {"lora": True, "full": False}, "lora"):
        trainer.port_lora(port, lora)
    freezes_tower = keys.take("freeze_vision_tower", True)
    freezes_projector = keys.take("freeze_multi_modal_projector", True)
    if not (freezes_tower and freezes_projector):
        port.set("model.train_vision", "projector" if freezes_tower else "all")


def _port_objective(port: Port, keys: Keys, stage: str) -> None:
    if stage == "dpo":
        losses = {"sigmoid": {"name": "dpo"}, "ipo": {"name": "dpo", "loss_type": "ipo"}}
        losses |= {"orpo": {"name": "orpo"}, "simpo": {"name": "simpo", "gamma": keys.number("simpo_gamma", 0.5)}}
        port.set("objective", keys.choice("pref_loss", losses, "sigmoid"))
        port.set("objective.sft_weight", keys.number("pref_ftx") or None)
    elif stage == "kto":  # llmft would otherwise balance the two labels
        port.set("objective", {"name": "kto", "desirable_weight": keys.number("kto_chosen_weight", 1.0)})
        port.set("objective.undesirable_weight", keys.number("kto_rejected_weight", 1.0))
    elif stage == "reward":
        port.set("objective.name", stage)
    if stage in ("dpo", "kto"):
        port.set("objective.beta", keys.number("pref_beta", 0.1))


def _port_data(port: Port, keys: Keys, stage: str) -> None:
    port.set("max_seq_len", keys.number("cutoff_len", 2048))
    folder = Path(str(keys.take("dataset_dir", "data")))
    most = keys.number("max_samples")

    def sources(key: str) -> list[dict[str, Any]]:
        return [_source(port, folder, name, stage) for name in keys.names(key)]

    if training := [source | ({"max_examples": most} if most else {}) for source in sources("dataset")]:
        port.set("train_loader.dataset", trainer.as_one_dataset(training))
    evals = [{"label": f"eval{index}", "dataset": source} for index, source in enumerate(sources("eval_dataset"))]
    port.set("eval_loader", evals or None)
    dataset = "train_loader.dataset"
    port.set(f"{dataset}.overlong", "split" if stage == "pt" else "truncate")
    port.set(f"{dataset}.system", keys.take("default_system"))
    port.set(f"{dataset}.target_prompts", "all" if keys.take("train_on_prompt") else None)
    port.set(f"{dataset}.target_responses", "last" if keys.take("mask_history") else None)
    port.set(f"{dataset}.chat_template_kwargs.enable_thinking", keys.take("enable_thinking"))
    trainer.port_held_out(port, keys, "val_size")
    if keys.take("packing", stage == "pt") or keys.take("neat_packing"):
        trainer.port_packing(port)
    if keys.take("template") and stage != "pt":
        port.differences.append("Chats get the model's own template, not LLaMA-Factory's. See them with `llmft data`.")
    if stage != "pt":
        port.differences.append("A long example is cut at its end, where LLaMA-Factory also shortens its prompt.")


def _source(port: Port, folder: Path, name: str, stage: str) -> dict[str, Any]:
    path = folder / "dataset_info.json"
    try:
        described = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RecipeError(
            f"cannot read {path}: {error}. Run this where LLaMA-Factory ran, or set dataset_dir."
        ) from None
    if name not in described:
        raise RecipeError(f"{path} has no data set '{name}'.{did_you_mean(name, described)}")
    keys = Keys(described[name], port, f"{path.name}: {name}.")
    source: dict[str, Any]
    file_name = keys.take("file_name")
    split = keys.take("split", "train")
    if hub_name := keys.take("hf_hub_url"):
        options = {
            ours: value for key, ours in (("subset", "name"), ("folder", "data_dir")) if (value := keys.take(key))
        }
        source = {"hf_name": hub_name, "split": split} | ({"hf_kwargs": options} if options else {})
    elif file_name:
        source = {"path": str(folder / file_name)}
    else:
        source = {}
        keys.refuse("file_name", "llmft needs this, or hf_hub_url")

    columns = Keys(keys.take("columns", {}), port, f"{path.name}: {name}.columns.")
    is_alpaca = keys.choice("formatting", {"alpaca": True, "sharegpt": False}, "alpaca")
    if stage == "pt":
        mapped = {"text": columns.take("prompt", "instruction")}
    else:
        mapped = {key: column for key in _SAME_COLUMNS if (column := columns.take(key))}
        if is_alpaca:
            mapped |= {ours: columns.take(key, ours) for key, ours in _COLUMNS.items()}
        else:
            mapped.setdefault("messages", "conversations")
        if "chosen" in mapped:
            mapped.pop("output", None)
        if history := columns.take("history"):  # llmft finds it only by its name, and only without `columns`
            if history != "history" or any(ours != column for ours, column in mapped.items()):
                columns.refuse("history", "rename the file's columns to instruction, input, output and history")
            mapped = {}
        mapped |= {"label": label} if (label := columns.take("kto_tag")) else {}
    columns.finish()
    tags = Keys(keys.take("tags", {}), port, f"{path.name}: {name}.tags.")
    for tag, usual in _USUAL_TAGS.items():
        tags.choice(tag, dict.fromkeys(usual), usual[0])
    tags.finish()
    keys.finish("ranking ms_hub_url om_hub_url file_sha1")
    return source | ({"columns": mapped} if mapped else {})

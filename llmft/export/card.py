"""The model card. It quotes a fixed list of settings, and of any path only the last name, so it can be published."""

import json
import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from llmft import storage
from llmft.checkpoint import catalog
from llmft.checkpoint.opening import Checkpoint
from llmft.config.data import Dataset
from llmft.config.recipe import Recipe
from llmft.data.samples import alpaca_prompt
from llmft.errors import LlmftError
from llmft.export.config_files import BASE_CONFIG_FOLDER
from llmft.export.source import WITHHELD, public_recipe
from llmft.export.trained import TrainedModel

_PLOT = "loss.png"
_LORA_SWITCHES = ("lora_dropout", "use_rslora", "use_dora", "lora_bias", "modules_to_save", "target_parameters")
QLORA_NOTE = (
    "The adapter was trained against a 4-bit (NF4) copy of the base and is merged into the original, unquantised "
    "weights, so the outputs differ a little from those in training."
)


def write_card(trained: TrainedModel, folder: Path, is_adapter: bool, repo_id: str | None) -> None:
    checkpoint = trained.checkpoint
    identity, recipe = checkpoint.identity, public_recipe(checkpoint)
    base = identity.base
    is_on_hub = not os.path.isabs(base.name)
    credits_base = is_on_hub and base.pretrained
    metadata = ModelCardData(
        base_model=base.name if credits_base else None,
        base_model_relation=("adapter" if is_adapter else "finetune") if credits_base else None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["llmft", identity.objective, *(["lora"] if identity.lora else [])],
    )
    origin = f"[{base.name}](https://huggingface.co/{base.name})" if is_on_hub else f"a local model, {_name(base.name)}"
    if not base.pretrained:
        summary = f"A model with the architecture of {origin}, trained from random weights with llmft."
    else:
        if is_adapter:
            kind = "A LoRA adapter for"
        elif identity.lora:
            kind = "A merged LoRA fine-tune of"
        else:
            kind = "A full fine-tune of"
        summary = f"{kind} {origin}, trained with llmft. See the base model and the data for their licences."
    if base.quantization:
        summary += (
            " The adapter was trained against a 4-bit (NF4) copy of the base." if is_adapter else f" {QLORA_NOTE}"
        )
    title = repo_id.partition("/")[2] if repo_id else _name(recipe.run_name if recipe else WITHHELD).strip("`")
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {'Fine-tuned model' if WITHHELD in title else title}",
        summary,
        "## Use",
        f"```python\n{_usage_snippet(trained, recipe, is_adapter, repo_id)}\n```",
        "## Training",
        "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in _facts(checkpoint, recipe))]),
    ]
    if plot := _plot(checkpoint):
        (folder / _PLOT).write_bytes(plot)
        parts.append(f"![The run's loss by step]({_PLOT})")
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _facts(checkpoint: Checkpoint, recipe: Recipe | None) -> list[tuple[str, Any]]:
    identity, progress = checkpoint.identity, checkpoint.progress
    facts: list[tuple[str, Any]] = [("Base revision", identity.base.revision), ("Objective", identity.objective)]
    if lora := identity.lora:
        targets = lora.get("target_modules")
        if isinstance(targets, list):  # PEFT spells out all-linear, layer by layer
            targets = sorted({re.sub(r"(?<=\.)\d+(?=\.)", "*", target) for target in targets})
        settings = {"r": lora["r"], "lora_alpha": lora["lora_alpha"], "target_modules": targets}
        settings |= {key: lora.get(key) for key in _LORA_SWITCHES}
        facts.append(("LoRA", ", ".join(f"`{key}: {json.dumps(value)}`" for key, value in settings.items() if value)))
    if recipe:
        started_from = recipe.model.pretrained_lora_id_or_path or recipe.load_path
        facts += [
            ("Started from", started_from and f"earlier training, {_name(started_from)}"),
            ("Data", _data(recipe.train_loader.dataset)),
            ("Optimizer", f"{identity.optimizer}, learning rate {recipe.optimizer.lr:g}"),
            ("Schedule", recipe.scheduler.name),
            ("Batch size", recipe.global_train_batch_size),
            ("Packing ratio", recipe.train_loader.dataset.packing_ratio),
            ("Longest example", f"{recipe.seq_len_of(recipe.train_loader)} tokens"),
            ("Precision", recipe.precision),
            ("Seed", recipe.seed),
        ]
    facts += [
        ("Trained for", f"{progress.step:,} steps, {progress.examples:,} examples, {progress.tokens:,} tokens"),
        ("Training loss, last step", None if progress.loss is None else f"{progress.loss:.4f}"),
        ("Eval loss, last evaluation", None if progress.eval_loss is None else f"{progress.eval_loss:.4f}"),
    ]
    return [(name, str(value).replace("|", "\\|")) for name, value in facts if value is not None]


def _data(dataset: Dataset) -> str:
    files = dataset.path or dataset.hf_kwargs.get("data_files") or ()
    files = files.get(dataset.split or "train", ()) if isinstance(files, dict) else files
    names = [_name(str(path)) for path in ([files] if isinstance(files, str) else files)]
    if name := dataset.hf_name:
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.exists(name)
        names = [f"`{name}`", *names] if is_hub_id else names or [_name(name)]
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more


def _name(path: str) -> str:
    """A path's last part as inline code, without the credentials or the signed query that a URL may hold."""
    without_query = path.partition("?")[0].rstrip("/")
    name = posixpath.basename(without_query).rpartition("@")[2]
    return f"`{name}`"


def _usage_snippet(trained: TrainedModel, recipe: Recipe | None, is_adapter: bool, repo_id: str | None) -> str:
    identity = trained.checkpoint.identity
    base = identity.base
    trust = ", trust_remote_code=True" if base.trust_remote_code else ""
    if is_adapter:
        classes = "AutoModelForCausalLM, AutoTokenizer, GenerationConfig"
        if base.config_overrides:
            classes = f"AutoConfig, {classes}"
        imports = ["from peft import PeftModel", f"from transformers import {classes}"]
    else:
        imports = ["from transformers import AutoModelForCausalLM, AutoTokenizer"]
    lines = [
        *imports,
        "",
        f'name = "{repo_id or "path/to/this/folder"}"',
        f"tokenizer = AutoTokenizer.from_pretrained(name{trust})",
    ]
    if is_adapter:
        arguments = '"path/to/the/base"' if os.path.isabs(base.name) else f'"{base.name}", revision="{base.revision}"'
        if base.config_overrides:
            lines.append(f'config = AutoConfig.from_pretrained(name, subfolder="{BASE_CONFIG_FOLDER}"{trust})')
            arguments += ", config=config"
        lines.append(f"base = AutoModelForCausalLM.from_pretrained({arguments}{trust})")
        if trained.is_grown:
            lines.append(f"base.resize_token_embeddings({trained.vocab_size}, mean_resizing=False)")
        lines.append("base.generation_config = GenerationConfig.from_pretrained(name)")
        lines.append("model = PeftModel.from_pretrained(base, name)")
    else:
        lines.append(f"model = AutoModelForCausalLM.from_pretrained(name{trust})")
    return "\n".join(
        [
            *lines,
            "",
            *_prompt_lines(identity.prompt_format, recipe),
            "output = model.generate(**inputs, max_new_tokens=128)",
            'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
        ]
    )


def _prompt_lines(prompt_format: dict[str, Any], recipe: Recipe | None) -> list[str]:
    if prompt_format.get("kind") != "chat":
        prompt = alpaca_prompt("Your instruction") if prompt_format.get("kind") == "alpaca" else "Your prompt"
        return [f'inputs = tokenizer({json.dumps(prompt)}, return_tensors="pt", return_token_type_ids=False)']
    messages = [{"role": "user", "content": "Your question"}]
    if system := prompt_format.get("system"):
        is_public = recipe and recipe.train_loader.dataset.system == system
        messages.insert(0, {"role": "system", "content": system if is_public else "The system message of training"})
    return [
        f"messages = {json.dumps(messages, ensure_ascii=False)}",
        'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
    ]


def _plot(checkpoint: Checkpoint) -> bytes | None:
    """The run folder's loss plot, unless the checkpoint was moved out of that folder or a later run discarded it."""
    folder, name = posixpath.split(checkpoint.path)
    with suppress(LlmftError):
        if name in (slot.name for slot in catalog.current_slots(folder or ".")):
            return storage.read_bytes(storage.join(folder, _PLOT))
    return None

"""Writes the model card.

The card may be published, so it quotes only a fixed list of settings, and of any path only the last name. The user's
text goes through `plain` or `code`, so that Markdown does not interpret it.
"""

import json
import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCardData

from llmft.checkpoint import catalog
from llmft.checkpoint.reader import Checkpoint
from llmft.checkpoint.state import Progress
from llmft.checkpoint.upgrade import files_without_a_record
from llmft.config.settings import public_settings
from llmft.data.chat.parts import with_parts
from llmft.data.prompt_format import PromptFormat
from llmft.data.rows.samples import alpaca_prompt
from llmft.errors import LlmftError
from llmft.export.config_files import BASE_CONFIG_FOLDER
from llmft.export.destination import CARD
from llmft.export.trained import TrainedModel
from llmft.export.usage import origin_of
from llmft.io import storage
from llmft.io.console import printable
from llmft.io.records import Record
from llmft.io.repository import is_hub_id
from llmft.model.loading.architectures import auto_class
from llmft.model.loading.quantized_files import FP8, MXFP4
from llmft.objectives.base import RowKind
from llmft.types.criterion import Criterion

THIS_FOLDER = "path/to/this/folder"
_WITHHELD_SYSTEM = "The system message of training"
_PLOT = "loss.png"
_DATASET = "train_loader.dataset."
_LORA_SWITCHES = ("lora_dropout", "use_rslora", "use_dora", "lora_bias", "modules_to_save", "target_parameters")
_DECODING_CONFIGS = {MXFP4: "Mxfp4Config", FP8: "FineGrainedFP8Config"}
_TWO_CLASSES_NOTE = (
    " It loads on the multimodal class that the base names and on `AutoModelForCausalLM`. Each tensor is stored under "
    "both classes' names, so PEFT's warning of unexpected keys is harmless."
)
QLORA_NOTE = (
    "The adapter was trained against a 4-bit (NF4) copy of the base and is merged into the original, unquantised "
    "weights, so the outputs differ a little from those in training."
)


def write_card(
    trained: TrainedModel, folder: Path, is_adapter: bool, repo_id: str | None, dtype: torch.dtype | None
) -> None:
    checkpoint = trained.checkpoint
    identity = checkpoint.identity
    settings = public_settings(checkpoint.recipe, identity.settings)
    base = identity.base
    credits_base = is_hub_id(base.name) and base.pretrained
    tags = ["llmft"]
    if ":" not in identity.objective:  # A plug-in's name has a colon, and is left out.
        tags.append(identity.objective)
    if identity.lora:
        tags.append("lora")
    metadata = ModelCardData(
        base_model=base.name if credits_base else None,
        base_model_relation=("adapter" if is_adapter else "finetune") if credits_base else None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-classification" if base.labels else "text-generation",
        tags=tags,
    )
    summary = _summary(trained, is_adapter, dtype)
    title = repo_id.partition("/")[2] if repo_id else _last_name(str(settings.get("run_name") or "Fine-tuned model"))
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {plain(title)}",
        summary,
        "## Use",
        f"```python\n{_usage_snippet(trained, is_adapter, repo_id)}\n```",
        *(f"A client must {advice}." for advice in trained.serving.to_pass),
        *([] if base.labels else ["It was evaluated with greedy answers. Ask a server for a temperature of 0."]),
        "## Training",
        "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in _facts(checkpoint, settings))]),
    ]
    if plot := _plot(checkpoint):
        (folder / _PLOT).write_bytes(plot)
        parts.append(f"![The run's loss by step]({_PLOT})")
    (folder / CARD).write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _summary(trained: TrainedModel, is_adapter: bool, dtype: torch.dtype | None) -> str:
    identity = trained.checkpoint.identity
    base = identity.base
    if is_hub_id(base.name):
        origin = f"[{base.name}](https://huggingface.co/{base.name})"
    elif trained.base.repository.is_run:
        origin = f"the merged model of an earlier run, {_name_as_code(base.name)}"
    else:
        origin = f"a local model, {_name_as_code(base.name)}"
    if not is_hub_id(base.name) and (first := origin_of(trained.base)):
        origin += f", which comes from [{first}](https://huggingface.co/{first})"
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
    if (scheme := trained.base.scheme) and not is_adapter:
        summary += f" {scheme.export_note(dtype or trained.base.decoded_dtype)}"
    if is_adapter and trained.base.has_two_classes:
        summary += _TWO_CLASSES_NOTE
    if base.quantization:
        summary += (
            " The adapter was trained against a 4-bit (NF4) copy of the base." if is_adapter else f" {QLORA_NOTE}"
        )
    return summary


def _facts(checkpoint: Checkpoint, settings: dict[str, Any]) -> list[tuple[str, Any]]:
    identity = checkpoint.identity
    progress = checkpoint.progress
    facts: list[tuple[str, Any]] = [("Base revision", identity.base.revision), ("Objective", identity.objective)]
    if lora := identity.lora:
        targets = lora.get("target_modules")
        if isinstance(targets, list):  # PEFT spells out all-linear layer by layer, so layer numbers become `*`.
            targets = sorted({re.sub(r"(?<=\.)\d+(?=\.)", "*", target) for target in targets})
        arguments = {"r": lora["r"], "lora_alpha": lora["lora_alpha"], "target_modules": targets}
        arguments |= {key: lora.get(key) for key in _LORA_SWITCHES}
        quoted = [code(f"{key}: {json.dumps(value)}") for key, value in arguments.items() if value]
        facts.append(("LoRA", ", ".join(quoted)))
    started_from = settings.get("model.pretrained_lora_id_or_path") or settings.get("load_path")
    lr = settings.get("optimizer.lr")
    max_seq_len = settings.get(f"{_DATASET}max_seq_len") or settings.get("max_seq_len")
    facts += [
        ("Started from", started_from and f"earlier training, {_name_as_code(started_from)}"),
        *_data_facts(settings),
        ("Optimizer", identity.optimizer + ("" if lr is None else f", learning rate {float(lr):g}")),
        ("Schedule", settings.get("scheduler.name")),
        ("Batch size", settings.get("global_train_batch_size")),
        ("Packing ratio", settings.get(f"{_DATASET}packing_ratio")),
        ("Length limit", max_seq_len and f"{max_seq_len} tokens"),
        ("Precision", settings.get("precision")),
        ("Seed", settings.get("seed")),
    ]
    facts += [
        ("Trained for", f"{progress.step:,} steps, {progress.examples:,} examples, {progress.tokens:,} tokens"),
        ("Training loss, last step", None if progress.loss is None else f"{progress.loss:.4f}"),
        *_eval_facts(progress, identity.criterion),
    ]
    return [(name, value) for name, value in facts if value is not None]


def _eval_facts(progress: Progress, criterion: Criterion) -> list[tuple[str, str]]:
    """Returns each eval loss with its label and its step, which may be earlier than the checkpoint's."""
    when = "last evaluation" if progress.eval_step is None else f"step {progress.eval_step:,}"
    losses = {f" on {plain(label)}": loss for label, loss in progress.eval_losses.items() if label != "eval"}
    losses = losses or {"": progress.eval_losses.get("eval", progress.eval_loss)}
    facts = [(f"Eval loss{label}, {when}", f"{loss:.4f}") for label, loss in losses.items() if loss is not None]
    if criterion != Criterion() and progress.eval_loss is not None:
        facts.append((f"{plain(criterion.title.capitalize())}, {when}", criterion.shown(progress.eval_loss)))
    return facts


def _data_facts(settings: dict[str, Any]) -> list[tuple[str, str | None]]:
    """Returns the table's row about the data, or one row for each source of a mixture."""

    def under(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix) and value}

    dataset = under(_DATASET)
    numbers = sorted({int(found[1]) for key in dataset if (found := re.match(r"mix\.(\d+)\.", key))})
    if not numbers:
        return [("Data", _describe_dataset(dataset) or None)]
    sources = [under(f"{_DATASET}mix.{number}.") for number in numbers]
    weights = [source.get("weight") for source in sources]
    facts: list[tuple[str, str | None]] = []
    for number, source in zip(numbers, sources, strict=True):
        details = [_describe_dataset(source if "path" in source else dataset | source) or "not named here"]
        if all(weights):
            share = float(source["weight"]) / sum(map(float, filter(None, weights)))
            details.append(f"{share:.1%} of the examples drawn")
        if limit := source.get("max_examples"):
            details.append(f"its first {int(limit):,} examples")
        facts.append((f"Data: {plain(str(source.get('label', f'source {number + 1}')))}", "; ".join(details)))
    return facts


def _describe_dataset(dataset: dict[str, Any]) -> str:
    """Names a data set's Hub id and files, given its settings by dotted key."""

    def files_under(*keys: str) -> list[str]:
        pattern = rf"({'|'.join(map(re.escape, keys))})(\.\d+)?"
        values = [value for key, value in dataset.items() if re.fullmatch(pattern, key)]
        files = (file for value in values for file in (value if isinstance(value, list) else [value]))
        return list(dict.fromkeys(_name_as_code(str(file)) for file in files if "${oc.env" not in str(file)))

    names = files_under("hf_kwargs.data_files", f"hf_kwargs.data_files.{dataset.get('split', 'train')}")
    if name := dataset.get("hf_name"):
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.exists(name)
        names = [f"`{name}`", *names] if is_hub_id else names or [_name_as_code(name)]
    else:
        names = files_under("path") or names
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more


def _name_as_code(path: str) -> str:
    return code(_last_name(path))


def _last_name(path: str) -> str:
    """Returns the last part of a path, without the credentials or the signed query that a URL may hold."""
    return posixpath.basename(path.partition("?")[0].rstrip("/")).rpartition("@")[2]


def _usage_snippet(trained: TrainedModel, is_adapter: bool, repo_id: str | None) -> str:
    identity = trained.checkpoint.identity
    base = identity.base
    trust = ", trust_remote_code=True" if base.trust_remote_code else ""
    loader = auto_class(trained.base.config, trained.base.as_wrapper, base.labels).__name__
    decoding = _DECODING_CONFIGS.get(trained.base.scheme.name) if trained.base.scheme else None
    prompt_format = PromptFormat.from_json(identity.prompt_format)
    encoder, encoder_class = (
        ("processor", "AutoProcessor") if prompt_format.has_images else ("tokenizer", "AutoTokenizer")
    )
    if is_adapter:
        classes = [
            "AutoConfig" if base.config_overrides or base.labels else None,
            loader,
            encoder_class,
            None if base.labels else "GenerationConfig",
            decoding,
        ]
        imports = ["from peft import PeftModel", f"from transformers import {', '.join(filter(None, classes))}"]
    else:
        imports = [f"from transformers import {loader}, {encoder_class}"]
    lines = [
        *imports,
        "",
        f'name = "{repo_id or THIS_FOLDER}"',
        f"{encoder} = {encoder_class}.from_pretrained(name{trust})",
    ]
    if is_adapter:
        arguments = f'"{base.name}", revision="{base.revision}"' if is_hub_id(base.name) else '"path/to/the/base"'
        if base.config_overrides or base.labels:
            lines.append(f'config = AutoConfig.from_pretrained(name, subfolder="{BASE_CONFIG_FOLDER}"{trust})')
            arguments += ", config=config"
        if decoding:  # PEFT must adapt the dequantised layers, as training did.
            arguments += f", quantization_config={decoding}(dequantize=True)"
        lines.append(f"base = {loader}.from_pretrained({arguments}{trust})")
        if trained.is_grown:
            lines.append(f"base.resize_token_embeddings({trained.vocab_size}, mean_resizing=False)")
        if not base.labels:
            lines.append("base.generation_config = GenerationConfig.from_pretrained(name)")
        lines.append("model = PeftModel.from_pretrained(base, name)")
    else:
        lines.append(f"model = {loader}.from_pretrained(name{trust})")
    if base.labels:
        return "\n".join([*lines, "", *_judging_lines(prompt_format)])
    return "\n".join(
        [
            *lines,
            "",
            *_prompt_lines(prompt_format),
            "output = model.generate(**inputs, max_new_tokens=128)",
            f'print({encoder}.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
        ]
    )


def _judging_lines(prompt_format: PromptFormat) -> list[str]:
    lines = [*_prompt_lines(prompt_format), "logits = model(**inputs).logits[0]"]
    if prompt_format.row_kind == RowKind.RANKED:
        return [*lines, "print(logits.item())"]
    return [*lines, "print(model.config.id2label[logits.argmax().item()], logits.softmax(0).max().item())"]


def _prompt_lines(prompt_format: PromptFormat) -> list[str]:
    rows = prompt_format.row_kind
    if prompt_format.kind != "chat":
        prompt = alpaca_prompt("Your instruction") if prompt_format.kind == "alpaca" else "Your prompt"
        if rows == RowKind.RANKED:
            prompt += " and its answer"
        return [f'inputs = tokenizer({json.dumps(prompt)}, return_tensors="pt", return_token_type_ids=False)']
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Your question"}]
    if rows == RowKind.RANKED:
        messages.append({"role": "assistant", "content": "Its answer"})
    if prompt_format.system or prompt_format.system_expression:
        messages.insert(0, {"role": "system", "content": prompt_format.system or _WITHHELD_SYSTEM})
    if prompt_format.has_images:
        messages = [with_parts(message, always=True) for message in messages]
        messages[-1]["content"].insert(0, {"type": "image", "path": "image.png"})
    lines = [f"messages = {printable(json.dumps(messages, ensure_ascii=False))}"]
    kwargs = prompt_format.chat_template_kwargs
    arguments = ""
    if kwargs or prompt_format.chat_template_kwargs_expression:
        withheld = "  # add training's private ones" if prompt_format.chat_template_kwargs_expression else ""
        lines.append(f"template_kwargs = {kwargs!r}{withheld}")
        arguments = ", **template_kwargs"
    encoder = "tokenizer"
    if prompt_format.has_images:
        encoder = "processor"
        arguments = f", tokenize=True, return_dict=True{arguments}"
    asking = "" if rows.is_judged else ", add_generation_prompt=True"
    return [*lines, f'inputs = {encoder}.apply_chat_template(messages{asking}, return_tensors="pt"{arguments})']


def _plot(checkpoint: Checkpoint) -> bytes | None:
    """Returns the run's loss plot, unless the checkpoint was moved out of its folder or a later run discarded it."""
    folder, name = posixpath.split(checkpoint.path)
    with suppress(LlmftError):
        record = Record(folder or ".", if_missing=lambda: files_without_a_record(folder or "."))
        if name in (slot.name for slot in catalog.current_slots(record.folder)):
            record.require_replaceable(_PLOT)  # A picture that the user put there must not be published.
            return storage.read_bytes(storage.join(folder, _PLOT))
    return None


def plain(text: str) -> str:
    """Escapes text so that Markdown shows it as it is.

    >>> print(plain("<b>my_run</b> *1*"))
    &lt;b&gt;my_run&lt;/b&gt; \\*1\\*
    """
    escaped = re.sub(r"[\\`*\[\]#!~$|]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", _one_line(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def code(text: str) -> str:
    """Formats text as inline code, in a way that is also safe inside a table's cell."""
    text = _one_line(text).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").encode(errors="backslashreplace").decode()

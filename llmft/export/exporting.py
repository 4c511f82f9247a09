"""Turns a checkpoint of any layout into a folder that stock transformers or PEFT loads, in one CPU process."""

import os
from pathlib import Path

import torch

from llmft import console
from llmft.errors import ExportError
from llmft.export import config_files
from llmft.export.adapter import AdapterWeights
from llmft.export.card import QLORA_NOTE, write_card
from llmft.export.destination import Destination, files_in
from llmft.export.merging import MergedWeights
from llmft.export.pushing import HubTarget
from llmft.export.source import base_of, checkpoint_of, recipe_at
from llmft.export.trained import TrainedModel
from llmft.export.usage import write_usage

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def export_hf(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    adapter: bool = False,
    dtype: str | torch.dtype | None = None,
    push: str | None = None,
    public: bool = False,
    overwrite: bool = False,
) -> Path | str:
    """Write merged weights, or with `adapter` a PEFT adapter, to the folder `out`.

    `source` is a recipe, a run's `save_folder` or one checkpoint. Both may be `s3://`. `dtype` defaults to the base's,
    and to float32 for an adapter. `push` also uploads to that Hub repository, which is private unless `public`.
    Returns the folder: a `Path`, or the address as a string for `s3://`.
    """
    weight_dtype = _DTYPES.get(str(dtype).removeprefix("torch."))
    if dtype is not None and weight_dtype is None:
        raise ExportError(f"--dtype: '{dtype}' is not one of {', '.join(_DTYPES)}.")
    if public and push is None:
        raise ExportError("--public has no effect without --push USER/REPO. Add that, or leave it out.")
    destination = Destination(out, overwrite)
    hub = HubTarget(push, public) if push is not None else None

    checkpoint = checkpoint_of(source)
    if adapter and not checkpoint.identity.lora:
        raise ExportError(f"{checkpoint.path} is a full fine-tune, so it has no adapter. Leave out --adapter.")
    base = base_of(checkpoint, recipe_at(source))
    destination.require_apart_from("the base model", base.name)
    destination.require_apart_from("the checkpoint", checkpoint.path)
    destination.require_apart_from("the run's folder", os.path.dirname(checkpoint.path) or ".")
    trained = TrainedModel(checkpoint, base)
    weights = (AdapterWeights if adapter else MergedWeights)(trained, weight_dtype)
    if checkpoint.identity.base.quantization and not adapter:
        console.notice(f"QLoRA: {QLORA_NOTE}")

    with destination.staged(weights.size) as staging:
        config_files.write_tokenizer(trained, staging)
        config_files.write_generation_config(trained, staging)
        if isinstance(weights, MergedWeights):
            config_files.write_merged_config(trained, staging, weight_dtype, weights.unties)
        else:
            config_files.write_overridden_base_config(trained, staging)
        write_card(trained, staging, adapter, push)
        write_usage(checkpoint, staging, is_pushed=hub is not None)
        if hub:
            hub.open()
        if adapter:
            kind = "adapter"
        elif checkpoint.identity.lora:
            kind = "merged model"
        else:
            kind = "model"
        console.say(f"Exporting the {kind} of {checkpoint.path} ({console.format_bytes(weights.size)})")
        weights.write(staging)
        names = files_in(staging)
        folder = destination.publish(staging)
        console.say(f"Wrote {destination.path}")
        if hub:
            commit_message = f"Upload the {kind} of step {checkpoint.progress.step}"
            address = hub.upload(folder, names, commit_message, destination.path)
            console.say(f"Pushed to {address} ({'public' if public else 'private'})")
    return destination.path if destination.is_remote else folder

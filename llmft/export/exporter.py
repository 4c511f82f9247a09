"""Turns a checkpoint of any layout into a folder that stock transformers or PEFT loads, in one CPU process."""

import os
import tempfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from llmft.checkpoint import catalog
from llmft.errors import ExportError
from llmft.export import config_files
from llmft.export.adapter import ADAPTER_CONFIG, AdapterWeights
from llmft.export.base_files import LICENCE_FILES
from llmft.export.card import QLORA_NOTE, write_card
from llmft.export.destination import (
    Destination,
    exported_files,
    files_in,
    is_model_file,
    listed,
    read_record,
    record_of,
)
from llmft.export.hub import HubTarget
from llmft.export.merged_weights import MergedWeights
from llmft.export.source import base_of, checkpoint_of, recipe_at
from llmft.export.trained import TrainedModel
from llmft.export.usage import origin_of, record_files, write_usage
from llmft.io import console, storage

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def export_hf(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    adapter: bool = False,
    best: bool = False,
    dtype: str | torch.dtype | None = None,
    push: str | None = None,
    public: bool = False,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Path | str:
    """Write merged weights, or with `adapter` a PEFT adapter, to the folder `out`.

    `source` is a recipe, a run's `save_folder` or one checkpoint. Both may be `s3://`. `dtype` defaults to the base's,
    and to float32 for an adapter. `push` also uploads to that Hub repository, which is private unless `public`.
    With `push` and no `out`, `source` is an export, which is uploaded as it is.
    `trust_remote_code` lets the model and the tokenizer run their own code, which a recipe as `source` can allow too.
    Returns the folder: a `Path`, or the address as a string for `s3://`.
    """
    weight_dtype = _DTYPES.get(str(dtype).removeprefix("torch."))
    if dtype is not None and weight_dtype is None:
        raise ExportError(f"--dtype: '{dtype}' is not one of {', '.join(_DTYPES)}.")
    if public and push is None:
        raise ExportError("--public has no effect without --push USER/REPO. Add that, or leave it out.")
    if _is_an_export(path := storage.normalize(source)):
        if push is None or (out is not None and storage.normalize(out) != path) or adapter or best or dtype:
            raise ExportError(
                f"{path} is an export already. Name its run to export that again; or, to upload it as it is, give "
                "only --push USER/REPO."
            )
        return _push_existing(path, push, public)
    if out is None:
        raise ExportError("OUT is missing. Name the folder to write; only an existing export is pushed without one.")
    destination = Destination(out, overwrite)
    hub = HubTarget(push, public) if push is not None else None

    checkpoint = checkpoint_of(source, best)
    if adapter and not checkpoint.identity.lora:
        raise ExportError(f"{checkpoint.path} is a full fine-tune, so it has no adapter. Leave out --adapter.")
    base = base_of(checkpoint, recipe_at(source), trust_remote_code)
    destination.require_apart_from("the base model", base.name)
    destination.require_apart_from("the checkpoint", checkpoint.path)
    destination.require_apart_from("the run's folder", os.path.dirname(checkpoint.path) or ".")
    for key, folder_name in checkpoint.identity.input_folders.items():
        destination.require_apart_from(f"the run's {key}", folder_name)
    destination.require_free()
    trained = TrainedModel(checkpoint, base)
    if base.scheme and not adapter:
        weight_dtype = weight_dtype or (None if base.config.dtype == base.decoded_dtype else base.decoded_dtype)
        console.notice(base.scheme.export_note(weight_dtype or base.decoded_dtype))
    weights = (AdapterWeights if adapter else MergedWeights)(trained, weight_dtype)
    if checkpoint.identity.base.quantization and not adapter:
        console.notice(f"QLoRA: {QLORA_NOTE}")
    for limit in weights.limits_in_servers() if isinstance(weights, AdapterWeights) and not base.labels else ():
        console.notice(f"{limit}. To serve this one there, export it merged, without --adapter")
    if adapter and base.repository.is_run:
        console.notice(f"the base of this adapter is the merged model of {base.name}. To serve it, export that run too")
    for advice in trained.serving.to_pass:
        console.notice(f"a client of this model must {advice}")

    with destination.staged(weights.size) as staging:
        config_files.write_tokenizer_and_base_files(trained, staging, adapter)
        if not base.labels:
            config_files.write_generation_config(trained, staging)
        if isinstance(weights, MergedWeights):
            config_files.write_merged_config(trained, staging, weight_dtype, weights.unties)
        else:
            config_files.write_overridden_base_config(trained, staging)
        write_card(trained, staging, adapter, push, weight_dtype)
        write_usage(checkpoint, origin_of(base), staging)
        for name in sorted(destination.foreign_among(set(LICENCE_FILES) & set(files_in(staging)))):
            console.notice(f"{destination.path} has a {name} of its own, which stays in place of the base model's")
            (staging / name).unlink()
        destination.require_free(files_in(staging))
        if hub:
            hub.open()
            hub.require_free(files_in(staging))
        if adapter:
            kind = "adapter"
        elif checkpoint.identity.lora:
            kind = "merged model"
        else:
            kind = "model"
        console.say(f"Exporting the {kind} of {checkpoint.path} ({console.format_bytes(weights.size)})")
        weights.write(staging)
        if isinstance(weights, MergedWeights) and (share := weights.kept_update.share) is not None:
            console.say(f"Rounded stochastically to 16 bits, the weights keep {share:.1%} of the update")
        names = files_in(staging)
        record_files(staging, names)
        folder = destination.publish(staging)
        console.say(f"Wrote {destination.path}")
        if hub:
            hub.upload(folder, names, f"Upload the {kind} of step {checkpoint.progress.step}", destination.path)
    return destination.path if destination.is_remote else folder


def _is_an_export(path: str) -> bool:
    """A folder that holds checkpoints counts as a run, since an export's folder may have been trained into later."""
    return storage.is_folder(path) and bool(read_record(path)) and not catalog.slots(path)


def _push_existing(folder: str, repo_id: str, public: bool) -> Path | str:
    if "files" not in read_record(folder):
        raise ExportError(
            f"the export in {folder} has no list of its files, so they cannot be told from others that are not meant "
            "to be published. Export its run again, with --push."
        )
    hub = HubTarget(repo_id, public)
    names = exported_files(folder)
    missing = set(filter(is_model_file, record_of(folder).names())) - set(names)
    is_loadable = {"config.json", ADAPTER_CONFIG} & set(names) and any(name.endswith(".safetensors") for name in names)
    if missing or not is_loadable:
        raise _not_whole(folder, f"lacks {listed(missing) or 'its config or its weights'}")

    def check_and_upload(local: Path) -> None:
        _require_whole_weights(local, names, folder)  # before the repository is created
        hub.open()
        hub.require_free(names)
        hub.upload(local, names, "Upload the export", folder)

    if not storage.is_remote(folder):
        check_and_upload(Path(folder))
        return Path(folder)
    with tempfile.TemporaryDirectory() as copy:
        for name in names:
            storage.download(storage.join(folder, name), os.path.join(copy, name))
        check_and_upload(Path(copy))
    return folder


def _require_whole_weights(folder: Path, names: list[str], origin: str) -> None:
    """Refuses weights that were cut short, which safetensors notices by checking a file's length against its header."""
    for name in names:
        if not name.endswith(".safetensors"):
            continue
        try:
            safe_open(folder / name, "pt")
        except SafetensorError:
            raise _not_whole(origin, f"has a damaged {name}") from None


def _not_whole(folder: str, reason: str) -> ExportError:
    return ExportError(f"the export in {folder} is not whole: it {reason}. Export it again, with --overwrite.")

"""Made-up training states, and ranks to save them on."""

import json
import os
from pathlib import Path

import torch

from llmft.checkpoint.manifest import FileRecord
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.saver import Saver
from llmft.checkpoint.state import BaseIdentity, Progress, RunIdentity, TrainState
from llmft.config.loader import recipe_from_keys
from llmft.distributed.topology import Topology
from llmft.io import records, storage
from llmft.types.shards import Piece, Shard, whole

IDENTITY = RunIdentity(
    run_id="abc",
    run_name="test",
    base=BaseIdentity(
        name="org/model",
        revision=None,
        fingerprint="f",
        pretrained=True,
        config_overrides={},
        trust_remote_code=False,
        quantization=None,
        quantizes_experts=False,
        spares_layers=True,
    ),
    lora=None,
    vocab_size=10,
    new_token_ids=[],
    stop_token_ids=[1],
    prompt_format={},
    data_fingerprint="d",
    objective="sft",
    optimizer="adamw",
    llmft_version="0.2.0",
    settings={},
)
TOKENIZER_FILES = {"tokenizer.json": '{"é": 1}'.encode(), "tokenizer.model": b"\xff\x00", "more/tool.jinja": b""}


def tensors_at(step):
    generator = torch.Generator().manual_seed(step)
    return {
        "model/matrix": torch.randn(7, 10, generator=generator),
        "model/experts": torch.randn(3, 4, 5, generator=generator).bfloat16(),
        "model/one_row": torch.randn(1, 6, generator=generator),
        "model/nothing": torch.empty(0, 3),
        "optimizer/exp_avg/matrix": torch.randn(7, 10, generator=generator),
        "optimizer/step/matrix": torch.tensor(step),
    }


def shard_of(tensor, rank=0, ranks=1, axis=0):
    """Uneven chunks, so that a rank may get an empty one. Scalars are replicated."""
    shape = tuple(tensor.shape)
    if not shape:
        return Shard.of_whole(tensor, is_owner=rank == 0)
    chunk = -(-shape[axis] // ranks)
    box = list(whole(shape))
    box[axis] = slice(min(rank * chunk, shape[axis]), min((rank + 1) * chunk, shape[axis]))
    return Shard(shape, (Piece(tuple(box), tensor[tuple(box)]),))


def state_at(step, tensors=None, rank=0, ranks=1, axis=0, **progress):
    shards = tensors or {name: shard_of(tensor, rank, ranks, axis) for name, tensor in tensors_at(step).items()}
    return TrainState(IDENTITY, Progress(step=step, **progress), {"seed": "${oc.env:SEED}"}, TOKENIZER_FILES, shards)


def save_steps(folder, *steps, keep=-1, **progress):
    saver = Saver(RunFolder(folder, Topology()), Topology(), keep)
    paths = [saver.save(state_at(step, **progress)) for step in steps]
    saver.wait()
    return paths


def assert_holds(checkpoint, step):
    assert checkpoint.progress.step == step
    assert set(checkpoint.shapes) == set(tensors_at(step))
    for name, expected in tensors_at(step).items():
        torch.testing.assert_close(checkpoint.read(name), expected, rtol=0, atol=0)


def join():
    keys = {"model": {"pretrained_model_name_or_path": "unread"}, "train_loader": {"dataset": {"path": "unread"}}}
    return Topology.join(recipe_from_keys(keys | {"dist_timeout": 60}).layout)


def files_below(folder):
    """Without the record."""
    paths = (os.path.relpath(f"{root}/{name}", folder) for root, _, names in os.walk(folder) for name in names)
    return sorted(path for path in paths if path != records.NAME)


def names_in(folder):
    """Without the record."""
    return [entry.name for entry in storage.list_folder(folder) if entry.name != records.NAME]


def rewrite_as_format_1(checkpoint):
    """Takes out of a checkpoint's folder what that format did not have."""
    state_file, manifest_file = Path(checkpoint, "run_state.json"), Path(checkpoint, "manifest.json")
    state, manifest = json.loads(state_file.read_text()), json.loads(manifest_file.read_text())
    for name in ("settings", "llmft_version", "means_best"):
        del state["identity"][name]
    del state["identity"]["base"]["spares_layers"], state["progress"]["eval_step"], state["progress"]["eval_losses"]
    state_file.write_text(json.dumps(state))
    manifest["files"][state_file.name] = FileRecord.of(state_file.read_bytes()).model_dump()
    manifest_file.write_text(json.dumps(manifest | {"format_version": 1}))

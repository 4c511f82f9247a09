import hashlib
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from llmft.checkpoint import tensor_files
from llmft.checkpoint.reader import newest_checkpoint, open_checkpoint
from llmft.checkpoint.run_folder import RunFolder
from llmft.checkpoint.saver import Saver
from llmft.distributed.topology import Topology
from llmft.errors import CheckpointError, StorageError
from llmft.io import storage
from llmft.types.shards import Piece, Shard
from tests.checkpoint.states import IDENTITY, TOKENIZER_FILES, assert_holds, names_in, save_steps, state_at

pytest_plugins = ["tests.support.s3"]
MODEL_FILE = "model-rank00000-000.safetensors"


def save_one(tensor, folder="run"):
    saver = Saver(RunFolder(folder, Topology()), Topology(), -1)
    saver.save(state_at(1, {"model/x": Shard.of_whole(tensor)}))
    saver.wait()
    return open_checkpoint(folder)


def edit_manifest(checkpoint, change):
    path = Path(checkpoint, "manifest.json")
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def replace_with_right_checksum(checkpoint, name, data):
    Path(checkpoint, name).write_bytes(data)
    record = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    edit_manifest(checkpoint, lambda manifest: manifest["files"].update({name: record}))


@pytest.mark.parametrize("place", ["local", "s3"])
def test_everything_comes_back(place, request):
    folder = "run" if place == "local" else request.getfixturevalue("bucket") + "/run"
    paths = save_steps(folder, 9, 10, epoch=1, offset=3, loss=0.1)
    assert paths == [f"{folder}/ep1-ba9", f"{folder}/ep1-ba10"]
    checkpoint = open_checkpoint(folder + "/")
    assert checkpoint.path == paths[1]
    assert_holds(checkpoint, 10)
    assert (checkpoint.identity, checkpoint.tokenizer_files) == (IDENTITY, TOKENIZER_FILES)
    assert (checkpoint.progress.offset, checkpoint.progress.loss) == (3, 0.1)
    assert checkpoint.recipe == {"seed": "${oc.env:SEED}"}
    assert_holds(open_checkpoint(paths[0]), 9)


def test_the_files_are_stock_safetensors_and_json():
    (path,) = save_steps("run", 1)
    for file in Path(path).iterdir():
        assert load_file(file) if file.suffix == ".safetensors" else json.loads(file.read_text())
    assert torch.equal(
        load_file(f"{path}/{MODEL_FILE}")["model/matrix@0,0"], open_checkpoint(path).read("model/matrix")
    )


@pytest.mark.parametrize("gap", [1, 24, 4096])
def test_any_box_of_a_tensor_that_spans_files(monkeypatch, gap):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 500)
    monkeypatch.setattr(tensor_files, "_LOCAL_GAP", gap)
    tensor = torch.randn(9, 5, 11).transpose(1, 2)
    checkpoint = save_one(tensor)
    assert len(list(Path(checkpoint.path).glob("*.safetensors"))) == 5
    chance = random.Random(0)
    for _ in range(100):
        box = tuple(slice(*sorted(chance.choices(range(size + 1), k=2))) for size in tensor.shape)
        assert torch.equal(checkpoint.read("model/x", box), tensor[box])


def test_only_the_overlapping_bytes_are_read(monkeypatch):
    tensor = torch.randn(8, 4096)
    checkpoint, sizes, read_ranges = save_one(tensor), [], storage.read_ranges

    def counting(path, ranges):
        sizes.extend(stop - start for start, stop in ranges)
        return read_ranges(path, ranges)

    monkeypatch.setattr(storage, "read_ranges", counting)
    box = (slice(2, 6), slice(1024, 2048))
    target = torch.nn.Parameter(torch.zeros(1024, 4, dtype=torch.float64))
    checkpoint.read_into("model/x", Shard((8, 4096), (Piece(box, target.T),)))
    assert torch.equal(target.T, tensor[box].double())
    assert sum(sizes) == tensor[box].numel() * 4


def test_a_wrong_name_shape_or_region_is_an_error():
    checkpoint = save_one(torch.zeros(4, 4))
    with pytest.raises(CheckpointError, match="holds no tensor model/y"):
        checkpoint.read("model/y")
    with pytest.raises(CheckpointError, match=r"has the shape \(4, 4\), but this run needs \(4, 2\)"):
        checkpoint.read_into("model/x", Shard.of_whole(torch.zeros(4, 2)))
    with pytest.raises(CheckpointError, match=r"does not cover model/x\[2:5, 0:4\]"):
        checkpoint.read("model/x", (slice(2, 5), slice(0, 4)))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["manifest.json", "run_state.json", "tokenizer_files.json", MODEL_FILE])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 20), flip_a_bit])
def test_damage_is_skipped_in_a_folder_and_an_error_by_path(name, damage, capsys):
    _, newest = save_steps("run", 1, 2)
    damage(Path(newest, name))
    assert_holds(open_checkpoint("run"), 1)
    assert f"warning: skipping the checkpoint ep0-ba2: {newest}/{name}" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match=f"damaged: {newest}/{name}"):
        open_checkpoint(newest)


def test_no_flipped_bit_in_a_manifest_gives_wrong_values():
    _, newest = save_steps("run", 1, 2)
    path = Path(newest, "manifest.json")
    original = path.read_bytes()
    version_digit = original.index(b'"format_version": 2') + 18
    for place in set(range(len(original))) - {version_digit}:
        path.write_bytes(original[:place] + bytes([original[place] ^ 1 << place % 8]) + original[place + 1 :])
        checkpoint = newest_checkpoint("run")
        assert_holds(checkpoint, 2 if checkpoint.path == newest else 1)


@pytest.mark.parametrize("name", [f"../ep0-ba1/{MODEL_FILE}", "/outside.safetensors", "weights.pt"])
def test_a_manifest_cannot_point_outside_its_folder(name):
    _, newest = save_steps("run", 1, 2)
    edit_manifest(newest, lambda manifest: manifest["files"].update({name: manifest["files"].pop(MODEL_FILE)}))
    with pytest.raises(CheckpointError, match="not the name of a file in a checkpoint's own folder"):
        open_checkpoint(newest)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("tokenizer_files.json", b'{"../escape": {"text": ""}}'),
        ("tokenizer_files.json", b'{"/escape": {"text": ""}}'),
        ("run_state.json", b"{}"),
        (MODEL_FILE, b"\x80\x04 a pickle and not a tensor file"),
    ],
)
def test_wrong_content_with_a_right_checksum_is_refused(name, data):
    (path,) = save_steps("run", 1)
    replace_with_right_checksum(path, name, data)
    with pytest.raises(CheckpointError, match=f"damaged: {path}/{name}"):
        open_checkpoint(path)


def test_a_newer_format_is_not_damage():
    _, newest = save_steps("run", 1, 2)
    edit_manifest(newest, lambda manifest: manifest.update(format_version=3, files="something new"))
    for source in ("run", newest):
        with pytest.raises(CheckpointError, match=r"format version 3.*upgrade"):
            open_checkpoint(source)
    with pytest.raises(CheckpointError, match="format version 3"):
        RunFolder("run", Topology()).discard_after(0)
    save_steps("run", 3, keep=1)
    assert names_in("run") == ["ep0-ba2", "ep0-ba3"]


def test_an_outage_is_not_damage(bucket, s3_server):
    save_steps(f"{bucket}/run", 1)
    s3_server.denied_methods = ("HEAD",)
    with pytest.raises(StorageError, match="credentials"):
        newest_checkpoint(f"{bucket}/run")


def test_sources_that_are_no_checkpoint():
    (path,) = save_steps("run", 1)
    shutil.move(path, "renamed")
    assert_holds(open_checkpoint("renamed"), 1)
    assert newest_checkpoint("run") is None and newest_checkpoint("absent") is None
    for source, message in (
        ("run", "run holds no whole checkpoint"),
        ("renamde", "does not exist. Did you mean 'renamed'"),
        ("renamed/manifest.json", "is a file"),
    ):
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(source)

"""Sources, destinations and the base model's identity."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from safetensors import SafetensorError
from safetensors.torch import save_file

from llmft.errors import CheckpointError, ExportError, ModelError, StorageError
from llmft.export import merged_weights
from llmft.export.destination import Destination
from llmft.export.exporter import export_hf
from llmft.io import storage
from llmft.io.records import NAME, Record
from tests.export.reference import LORA, assert_same_logits, load_merged, read_json, save_run, stored_tensors
from tests.support.running import llmft, write_yaml

pytest_plugins = ["tests.support.s3"]


def recipe_for(base, save_folder):
    model = {"pretrained_model_name_or_path": base, "lora": {}}
    return write_yaml(
        "recipe.yaml", {"model": model, "train_loader": {"dataset": {"path": "a"}}, "save_folder": save_folder}
    )


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_recipe_a_run_folder_and_a_checkpoint_give_one_export(tiny):
    save_run(tiny())
    assert export_hf(Path("run/ep0-ba3"), "deep/er/one") == Path("deep/er/one")
    export_hf("run/", "two")
    llmft("export-hf", recipe_for(tiny(), "run"), "three").ok()
    assert contents("deep/er/one") == contents("two") == contents("three")
    assert len({path.stat().st_mode for path in Path("two").iterdir()}) == 1
    with pytest.raises(CheckpointError, match=r"holds no whole checkpoint\. Train it first"):
        export_hf(recipe_for(tiny(), "untrained"), "four")


def test_from_s3_to_s3(tiny, bucket):
    model = save_run(tiny(), folder=f"{bucket}/run")
    Record(f"{bucket}/run").write("loss.png", b"plot")
    storage.write_bytes(f"{bucket}/recipe.yaml", recipe_for(tiny(), f"{bucket}/run").read_bytes())
    assert export_hf(f"{bucket}/recipe.yaml", Path(f"{bucket}/out"), adapter=True) == f"{bucket}/out"
    with pytest.raises(ExportError, match="not empty"):
        export_hf(f"{bucket}/run", f"{bucket}/out")
    export_hf(f"{bucket}/run", f"{bucket}/out", overwrite=True)
    assert os.listdir() == ["recipe.yaml"]
    for entry in storage.list_folder(f"{bucket}/out"):
        storage.write_bytes(f"copy/{entry.name}", storage.read_bytes(f"{bucket}/out/{entry.name}"))
    assert not list(Path("copy").glob("adapter*")) and Path("copy/loss.png").read_bytes() == b"plot"
    assert_same_logits(load_merged("copy"), model)


def test_nothing_is_overwritten_unasked_and_only_the_model_when_asked(tiny):
    save_run(tiny(max_shard_size="20KB"), folder="sharded")
    model = save_run(tiny())
    Path("out").mkdir()
    export_hf("sharded", "out")
    Path("out/notes.txt").write_text("mine")
    before = contents("out")
    llmft("export-hf", "run", "out").refused("out is not empty", "--overwrite")
    assert contents("out") == before
    export_hf("run", "out", overwrite=True)
    assert contents("out") == contents(export_hf("run", "clean")) | {"notes.txt": b"mine"}
    assert_same_logits(load_merged("out"), model)


def test_the_inputs_are_never_the_destination(tiny):
    save_run(shutil.copytree(tiny(), "base"))
    before = contents(".")
    for out, message in (
        ("base", "is the base model"),
        ("run", "is the run's folder"),
        ("run/ep0-ba3", "is the checkpoint"),
        ("base/config.json", "is a file"),
    ):
        with pytest.raises(ExportError, match=message):
            export_hf("run", out, overwrite=True)
    assert contents(".") == before


@pytest.mark.parametrize(
    ("failure", "raised"), [(SafetensorError("No space left"), StorageError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failure_leaves_no_half_folder_and_keeps_the_old_export(tiny, monkeypatch, failure, raised):
    save_run(tiny(max_shard_size="20KB"))
    export_hf("run", "old", adapter=True)
    before = contents(".")

    def fail_at_the_second_file(tensors, path, metadata):
        if "00002" in path.name:
            raise failure
        save_file(tensors, path, metadata)

    monkeypatch.setattr(merged_weights, "save_file", fail_at_the_second_file)
    for out in ("new", "old"):
        with pytest.raises(raised):
            export_hf("run", out, overwrite=True)
    assert contents(".") == before and sorted(os.listdir()) == ["old", "run"]


def test_what_a_killed_export_left_is_cleared_later(tiny):
    save_run(tiny())
    for name, age in ((".llmft-scratch-0000aaaa", 3600), (".llmft-scratch-0000bbbb", 0)):
        storage.write_bytes(f"{name}/{NAME}", json.dumps({"files": [], "scratch_since": time.time() - age}).encode())
        os.utime(Path(name, NAME), (time.time() - age,) * 2)
    export_hf("run", "out")
    assert sorted(os.listdir()) == [".llmft-scratch-0000bbbb", "out", "run"]


def test_a_live_export_that_has_long_been_silent_is_left_alone():
    with Destination("slow", overwrite=False).staged(0) as silent:
        os.utime(silent, (time.time() - 3600,) * 2)
        with Destination("other", overwrite=False).staged(0):
            assert silent.is_dir()
    assert os.listdir() == []


def test_too_little_space_is_reported_before_the_merge(tiny, monkeypatch):
    save_run(tiny())
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StorageError, match=r"the export needs .* KiB, and .* has 1000 B free"):
        export_hf("run", "out")


def test_options_that_cannot_apply_are_refused(tiny):
    save_run(tiny(), None)
    for options, message in (
        ({"adapter": True}, "full fine-tune.*Leave out --adapter"),
        ({"public": True}, "--public has no effect without --push"),
        ({"dtype": "int8"}, "not one of float32"),
    ):
        with pytest.raises(ExportError, match=message):
            export_hf("run", "out", **options)


@pytest.mark.parametrize("adapter", [False, True])
def test_a_changed_base_is_refused(tiny, adapter):
    save_run(shutil.copytree(tiny(), "base"))
    tensors = stored_tensors("base")
    tensors["model.norm.weight"] += 0.01
    save_file(tensors, "base/model.safetensors")
    with pytest.raises(ModelError, match="base has changed since"):
        export_hf("run", "out", adapter=adapter)


def test_a_base_that_moved_is_found_beside_the_run_or_through_a_recipe(tiny, capsys):
    model = save_run(shutil.copytree(tiny(), "project/models/base"), folder="project/runs/one")
    Path("moved").mkdir()
    shutil.move("project", "moved/project")
    assert_same_logits(load_merged(export_hf("moved/project/runs/one", "out")), model)
    assert "using the base model in" in capsys.readouterr().err
    shutil.move("moved/project/models/base", "renamed")
    with pytest.raises(ModelError, match=r"is no longer in .*project/models/base.*give a recipe"):
        export_hf("moved/project/runs/one", "again")
    assert_same_logits(load_merged(export_hf(recipe_for("renamed", "moved/project/runs/one"), "again")), model)


@pytest.mark.parametrize("name", ["README.md", "config.json", "vocab.json", "pytorch_model.bin", "llmft.json"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_that_no_export_wrote_is_never_replaced(tiny, name, overwrite):
    save_run(tiny())
    Path(name).write_text('{"mine": 1}')
    before = contents(".")
    with pytest.raises(ExportError, match=f"no export lists.*: {name}. Name another folder.$"):
        export_hf("run", ".", overwrite=overwrite)
    assert contents(".") == before


def test_an_export_is_replaced_by_its_list_of_files_and_its_owners_licence_stays(tiny):
    Path(shutil.copytree(tiny(), "base"), "LICENSE").write_text("the base's")
    Path("base/NOTICE.txt").write_text("the base's")
    save_run("base")
    usage = read_json(export_hf("run", "out", adapter=True), "llmft.json")
    assert Path("out/LICENSE").read_text() == "the base's"
    Path("out/llmft.json").write_text(json.dumps({key: usage[key] for key in usage.keys() - {"files"}}))
    llmft("export-hf", "run", "out", "--overwrite").refused("no export lists", "Name another folder")
    usage["files"].remove("LICENSE")
    Path("out/llmft.json").write_text(json.dumps(usage))
    Path("out/NOTICE.txt").unlink()
    Path("out/LICENSE").write_text("mine")
    llmft("export-hf", "run", "out", "--overwrite").ok()
    assert not list(Path("out").glob("adapter*"))
    assert (Path("out/LICENSE").read_text(), Path("out/NOTICE.txt").read_text()) == ("mine", "the base's")


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"modules_to_save": ["norm"]}, {"lora_bias": True}, {}])
def test_an_adapter_that_vllm_refuses_says_so(tiny, capsys, settings):
    save_run(tiny(), LORA | settings)
    export_hf("run", "out", adapter=True)
    assert re.findall(r"vLLM refuses an adapter with (\w+), .*merged", capsys.readouterr().err) == list(settings)


def test_names_stay_text_in_the_card(tiny):
    name = "a\x1b[31m\n# <b>b` | [c](d)"
    save_run(tiny(), recipe={"run_name": name, "train_loader": {"dataset": {"path": f"data/{name}.jsonl"}}})
    text = Path(export_hf("run", "out"), "README.md").read_text().partition("\n---\n")[2]
    page = MarkdownIt("commonmark").enable("table").render(text)
    shown = "a\\x1b[31m\\n# &lt;b&gt;b` | [c](d)"
    assert re.findall("<h1>(.*)</h1>", page) == [shown]
    assert f"<td><code>{shown}.jsonl</code></td>" in page

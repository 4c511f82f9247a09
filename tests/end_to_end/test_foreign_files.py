"""Other people's files lie in every place where llmft writes, many under its own names. All are spared."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from llmft.io import storage
from tests.support.hub import Repo
from tests.support.reference import write_recipe
from tests.support.running import llmft, read_metrics

pytest_plugins = ["tests.support.s3", "tests.support.hub"]

# It looks as much like llmft's own as one text can.
LOOKALIKE = b'{"step": 1, "set": "a", "row": "b", "target_tokens": 1, "step_seconds": 1, "prompt_ids": []}\n'
GENERATE = ["generate", "run", "--max-new-tokens=2", "--input"]
EVAL = ["eval", "run", "--max-new-tokens=2", "--output"]
GRPO = "objective={name: grpo, rewards: 'tests.support.faulty_code:reward', samples_per_prompt: 2, max_new_tokens: 2}"


def plant(*paths):
    for path in paths:
        storage.write_bytes(str(path), LOOKALIKE)
    return paths


def assert_whole(paths):
    assert [path for path in paths if not storage.exists(str(path)) or storage.read_bytes(str(path)) != LOOKALIKE] == []


@pytest.fixture
def recipe(tiny):
    return write_recipe(tiny(), eval_loader={"dataset": {"path": "train.jsonl"}}, save_interval="1ba")


def test_every_command_works_around_them(recipe, bucket, hub, monkeypatch):
    monkeypatch.setenv("LLMFT_CACHE", "cache")
    in_a_run = ["notes.txt", "samples.jsonl", ".notes.txt.0123abcd.partial", "tensorboard/mine", "ep0-ba1/notes.txt"]
    in_a_run += ["ep0-ba1/run_state.json", "ep0-ba2/model-rank00000-000.safetensors", "ep0-ba9/run_state.json"]
    in_an_export = ["notes.txt", "LICENSE", ".llmft-export-0123abcd/a", ".llmft-scratch-0123abcd/files/a"]
    in_the_cache = ["tmp_results/a", "tmpabcdefgh/a", f"{'0' * 32}/description.json", f"{'1' * 32}.partial/a"]
    planted = plant(
        *(f"{folder}/{name}" for folder in ("run", "job/a", f"{bucket}/run") for name in in_a_run),
        *(f"{folder}/{name}" for folder in ("out", f"{bucket}/out") for name in in_an_export),
        *(f"cache/data/{name}" for name in in_the_cache),
        *("job/sweep.json", "answers.jsonl.unfinished"),
    )
    hub.repos["ada/model"] = Repo(True, dict.fromkeys(["notes.txt", "LICENSE", "onnx/model.onnx"], LOOKALIKE))

    def run(*command):
        long_ago = time.time() - 400 * 24 * 3600
        for path in (*Path("cache").rglob("*"), *Path("out").rglob("*")):
            os.utime(path, (long_ago, long_ago))
        llmft(*command).ok()
        assert_whole(planted)

    for folder in ("run", f"{bucket}/run"):
        run("train", recipe, f"save_folder={folder}", "save_num_checkpoints_to_keep=1", "loggers.tensorboard={}")
        run("train", recipe, f"save_folder={folder}", "save_overwrite=true", "max_duration=2ba")
    entries = [path.parent for path in Path("cache/data").glob("*/ids*")]
    plant(entries[0] / "mine")
    run("train", recipe, "save_folder=job", "adapters={a: {}}", "save_num_checkpoints_to_keep=1", "max_seq_len=90")
    assert [list(entry.iterdir()) for entry in entries if entry.exists()] == [[entries[0] / "mine"]]  # it was pruned
    run("export-hf", "run", "out", "--overwrite", "--push", "ada/model")
    run("export-hf", "run", "out", "--overwrite", "--adapter", "--push", "ada/model")
    run("export-hf", "run", f"{bucket}/out", "--overwrite")
    run("export-hf", "run", f"{bucket}/out", "--overwrite", "--adapter")
    for output in ("each.jsonl", "each.jsonl", f"{bucket}/each.jsonl"):
        run(*EVAL, output)
    run(*GENERATE, "train.jsonl", "--output", "answers.jsonl")
    (mine,) = Path("cache/data").glob("*/mine")  # if `eval` has needed that entry again, its folder was moved aside
    assert_whole([mine])
    files = hub.repos["ada/model"].files
    assert [name for name, data in files.items() if data == LOOKALIKE] == ["notes.txt", "LICENSE", "onnx/model.onnx"]
    assert "adapter_model.safetensors" in files and "model.safetensors" not in files


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("metrics.jsonl", []),
        ("loss.png", []),
        ("llmft-files.json", []),
        ("discarded_checkpoints.json", []),
        ("ep0-ba1/manifest.json", []),
        ("samples.jsonl", [GRPO]),
        ("summary.json", ["adapters={a: {}}"]),
        ("sweep.json", ["sweep={grid: {optimizer.lr: [0.1]}}"]),
    ],
)
def test_a_run_is_refused_if_one_has_a_name_that_it_needs(recipe, name, overrides):
    planted = plant(f"run/{name}")
    llmft("train", recipe, "save_overwrite=true", *overrides).refused(name, "Move it away")
    assert_whole(planted)


def test_a_file_that_has_replaced_one_of_ours_is_not_ours(recipe):
    llmft("train", recipe).ok()
    llmft(*EVAL, "each.jsonl").ok()
    planted = plant("each.jsonl", "run/loss.png", "run/metrics.jsonl")
    llmft(*EVAL, "each.jsonl").refused("each.jsonl has been changed since")
    llmft("train", recipe, "save_overwrite=true").refused("loss.png has been changed since")
    llmft("export-hf", "run", "out").ok()
    assert not Path("out/loss.png").exists()
    assert_whole(planted)
    Path("run/loss.png").unlink()
    llmft("train", recipe, "save_overwrite=true").refused("metrics.jsonl has been changed since")


def test_an_output_is_never_another_file_or_the_commands_own_input(recipe, bucket):
    llmft("train", recipe, "max_duration=1ba").ok()
    planted = plant("mine.jsonl", f"{bucket}/mine.jsonl")
    for output in planted:
        llmft(*EVAL, output).refused("was not written by llmft")
    llmft(*GENERATE, "train.jsonl", "--output", "mine.jsonl").refused("was not written by llmft")
    assert_whole(planted)

    llmft(*GENERATE, "train.jsonl", "--output", "answers.jsonl").ok()
    llmft(*EVAL, "each.jsonl").ok()
    os.symlink("answers.jsonl", "link.jsonl")
    before = [Path(name).read_bytes() for name in ("answers.jsonl", "each.jsonl")]
    for source in ("link.jsonl", ".", "a*.jsonl"):
        llmft(*GENERATE, source, "--output", "answers.jsonl").refused("would be read as a part of the input")
    llmft(*EVAL, "each.jsonl", "eval_loader.dataset.path=each.jsonl").refused("would be read as a part of the input")
    llmft(*EVAL, "answers.jsonl").refused("was not written by `llmft eval`")
    assert [Path(name).read_bytes() for name in ("answers.jsonl", "each.jsonl")] == before


def test_a_run_folder_among_the_data_is_not_read_as_data(recipe):
    Path("data").mkdir()
    shutil.copy("train.jsonl", "data")
    command = ["train", recipe, "train_loader.dataset.path=data", "save_folder=data/run", "autoresume=true"]
    llmft(*command, "max_duration=1ba").ok()
    llmft(*command).ok()
    assert len(read_metrics("data/run")) == 3


def test_without_a_record_only_a_checkpoint_that_was_saved_there_vouches_for_a_folders_files(recipe):
    sweep = ["save_folder=job", "sweep={grid: {optimizer.lr: [0.1, 0.01]}, halve_at: 1ba}", "autoresume=true"]
    llmft("train", recipe, *sweep, "max_duration=2ba").ok()
    for record in Path("job").rglob("llmft-files.json"):
        record.unlink()
    llmft("train", recipe, *sweep).ok()
    assert json.loads(Path("job/summary.json").read_text())[0]["steps"] == 3

    shutil.copytree("job/lr-0.01/ep0-ba1", "run/ep0-ba1")
    planted = plant("run/metrics.jsonl")
    llmft("train", recipe, "autoresume=true").refused("metrics.jsonl was not written by llmft")
    assert_whole(planted)


def test_without_a_record_a_jobs_summary_vouches_for_an_adapter_that_failed_before_its_first_save(recipe):
    job = ["save_folder=job", "adapters={sound: {}, failed: {seed: 1}}", "autoresume=true"]
    llmft("train", recipe, *job, "max_duration=1ba").ok()
    shutil.rmtree("job/failed/ep0-ba1")
    for record in Path("job").rglob("llmft-files.json"):
        record.unlink()
    llmft("train", recipe, *job).ok()
    assert [line["step"] for line in read_metrics("job/failed")] == [1, 2, 3]


def test_a_push_spares_another_programs_model_and_never_sends_half_an_export(recipe, hub):
    llmft("train", recipe, "max_duration=1ba").ok()
    for name in ("README.md", "pytorch_model.bin"):
        hub.repos["ada/model"] = Repo(True, {name: LOOKALIKE})
        llmft("export-hf", "run", "out", "--push", "ada/model").refused("no export lists as its own", name)
        assert hub.repos["ada/model"].files == {name: LOOKALIKE}
    llmft("export-hf", "run", "out", "--push", "ada/new").ok()
    weights, pushed = Path("out/model.safetensors"), dict(hub.repos["ada/new"].files)
    weights.write_bytes(weights.read_bytes()[:-1])
    llmft("export-hf", "out", "--push", "ada/new").refused("has a damaged model.safetensors")
    llmft("export-hf", "out", "--push", "ada/never").refused("has a damaged model.safetensors")
    assert "ada/never" not in hub.repos
    weights.unlink()
    llmft("export-hf", "out", "--push", "ada/new").refused("lacks model.safetensors")
    assert hub.repos["ada/new"].files == pushed


def test_on_s3_the_old_export_stands_until_the_new_one_is_whole(recipe, bucket, s3_server, monkeypatch):
    def content():
        return {path: storage.read_bytes(path) for path in storage.list_files(f"{bucket}/out")}

    llmft("train", recipe, "max_duration=2ba").ok()
    llmft("export-hf", "run/ep0-ba1", f"{bucket}/out").ok()
    before = content()
    monkeypatch.setattr(s3_server, "denied_uploads", ".safetensors")
    llmft("export-hf", "run", f"{bucket}/out", "--overwrite").refused("model.safetensors")
    assert content() == before


def test_adapters_never_export_into_one_folder(recipe):
    exporting = "callbacks.hf_checkpointer.save_folder=a/b"
    llmft("train", recipe, "adapters={a: {}, b: {seed: 1}}", exporting, "max_duration=1ba").ok()
    assert sorted(str(path.parent) for path in Path("a").rglob("llmft.json")) == [
        f"a/b/{name}/huggingface/ba1" for name in "ab"
    ]

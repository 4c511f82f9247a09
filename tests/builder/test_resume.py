import json
import re
import shutil
from datetime import date, timedelta
from pathlib import Path

import pytest
import torch

from llmft import CheckpointError, StorageError, load_recipe, train
from llmft.checkpoint.reader import open_checkpoint
from llmft.io import storage
from llmft.training.updater import Updater
from tests.support.models import CHATML
from tests.support.reference import LORA, Trajectory, saved_weights, text_rows, write_recipe
from tests.support.running import llmft, read_metrics, write_jsonl

pytest_plugins = ["tests.support.s3"]
SHUFFLED = {
    "train_loader": {"dataset": {"path": "train.jsonl"}},
    "scheduler": {"name": "cosine_with_warmup", "t_warmup": "2ba"},
    "max_duration": "3ep",
    "save_interval": "1ba",
    "fsdp_config": {},
}


def lines_without_times(folder):
    return [
        {key: value for key, value in line.items() if key != "step_seconds"} for line in read_metrics(folder, "step")
    ]


def cut_back(folder, step):
    """As a kill leaves it: later steps are in the log, the last of them torn, but they were never saved."""
    shutil.copytree("unbroken", folder)
    for path in Path(folder).glob("ep*"):
        if int(path.name.partition("ba")[2]) > step:
            shutil.rmtree(path)
    with open(f"{folder}/metrics.jsonl", "a") as file:
        file.write('{"step": 10, "lo')


def test_the_same_layout_continues_bit_for_bit_with_dropout(tiny):
    evals = {"eval_loader": {"dataset": {"path": "train.jsonl"}}, "eval_first": True}
    recipe = write_recipe(tiny(attention_dropout=0.1), LORA | {"lora_dropout": 0.2}, **SHUFFLED, **evals)
    llmft("train", recipe, "save_folder=unbroken", ranks=2).ok()
    for step in (3, 4):  # an epoch's edge, and inside the second epoch
        cut_back(f"moved{step}", step)
        llmft("train", recipe, f"save_folder=moved{step}", "autoresume=true", ranks=2).ok()
        assert lines_without_times(f"moved{step}") == lines_without_times("unbroken")
        torch.testing.assert_close(saved_weights(f"moved{step}"), saved_weights("unbroken"), atol=0, rtol=0)


def test_another_layout_sees_the_same_examples(tiny):
    recipe = write_recipe(tiny(), None, **SHUFFLED)
    llmft("train", recipe, "save_folder=unbroken", "fsdp_config=null", ranks=2).ok()
    for ranks in (1, 3):
        cut_back(f"on{ranks}", 4)
        llmft("train", recipe, f"save_folder=on{ranks}", "autoresume=true", ranks=ranks).ok()
        Trajectory.of_run(f"on{ranks}").assert_matches(Trajectory.of_run("unbroken"))


def test_a_run_with_its_data_and_folder_on_s3_resumes_on_other_ranks_and_exports(tiny, bucket):
    recipe = write_recipe(tiny(), fsdp_config={}, autoresume=True)
    llmft("train", recipe).ok()
    storage.upload("train.jsonl", f"{bucket}/train.jsonl")
    on_s3 = [f"save_folder={bucket}/run", f"train_loader.dataset.path={bucket}/train.jsonl"]
    llmft("train", recipe, *on_s3, "max_duration=2ba", ranks=2).ok()
    llmft("train", recipe, *on_s3).ok()
    torch.testing.assert_close(saved_weights(f"{bucket}/run"), saved_weights("run"), atol=1e-5, rtol=0)
    lines = storage.read_bytes(f"{bucket}/run/metrics.jsonl").splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3]
    llmft("export-hf", f"{bucket}/run", "merged").ok()
    assert not Path("s3:").exists()


@pytest.fixture
def trained(tiny):
    train(write_recipe(tiny(), save_interval="1ba"))


def run(*overrides):
    return train(load_recipe("recipe.yaml", overrides))


def test_load_path_continues_in_a_new_folder_or_takes_the_weights_alone(trained):
    assert run("load_path=run/ep0-ba2", "save_folder=next") == "next/ep1-ba3"
    assert lines_without_times("next") == lines_without_times("run")[2:]
    run("load_path=run", "load_weights_only=true", "save_folder=anew", "optimizer.lr=0", "max_duration=1ba")
    assert read_metrics("anew")[0]["step"] == 1
    torch.testing.assert_close(saved_weights("anew"), saved_weights("run"), atol=0, rtol=0)


def test_a_folder_with_checkpoints_needs_a_decision(trained):
    before = lines_without_times("run")
    with pytest.raises(CheckpointError, match=r"autoresume.*save_overwrite"):
        run()
    assert run("autoresume=true") == "run/ep1-ba3"
    assert lines_without_times("run") == before
    run("save_overwrite=true", "max_duration=1ba")
    assert [path.name for path in Path("run").glob("ep*")] == ["ep0-ba1"]
    assert len(read_metrics("run")) == 1


def test_a_damaged_newest_checkpoint_is_passed_over(trained, capsys):
    expected = Trajectory.of_run()
    shard = next(Path("run/ep1-ba3").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    run("autoresume=true")
    assert shard.name in capsys.readouterr().err
    Trajectory.of_run().assert_matches(expected)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.lora.args.r=2", "adapter's shape has changed: model.lora.args.r was 4"),
        ("model.lora.args.lora_alpha=2", "lora_alpha was 8"),
        ("model.lora.args.target_modules=[q_proj]", "adapter's shape has changed"),
        ("model.lora=null", "full fine-tune"),
        ("model.pretrained_model_name_or_path=OTHER", "base model has changed"),
        ("model.config_overrides.rms_norm_eps=0.1", "base model has changed"),
        ("train_loader.dataset.path=other.jsonl", "training data has changed"),
        ("train_loader.dataset.shuffle=true", "data order's seed"),
        ("optimizer.name=decoupled_lionw", "optimizer.name was adamw"),
    ],
)
def test_a_changed_run_is_refused_and_says_what_changed(trained, tiny, override, expected):
    write_jsonl("other.jsonl", text_rows()[::-1])
    before = Path("run/metrics.jsonl").read_text()
    with pytest.raises(CheckpointError, match=expected):
        run("autoresume=true", override.replace("OTHER", str(tiny(initializer_range=0.2))))
    assert Path("run/metrics.jsonl").read_text() == before


def test_a_template_that_prints_the_date_resumes_on_another_day(tiny, monkeypatch):
    class Tomorrow(date):
        @classmethod
        def today(cls):
            return date.today() + timedelta(days=1)

    Path("dated.jinja").write_text("{{ strftime_now('%d %b') }}" + CHATML)
    write_recipe(tiny(), tokenizer={"chat_template": "dated.jinja"}, max_seq_len=200, autoresume=True)
    run("train_loader.dataset.chat=true", "save_folder=unbroken")
    run("train_loader.dataset.chat=true", "max_duration=1ba")
    monkeypatch.setattr("llmft.builder.run_spec.date", Tomorrow)
    run("train_loader.dataset.chat=true")
    assert lines_without_times("run") == lines_without_times("unbroken")
    run("train_loader.dataset.chat=true", "save_folder=later")
    assert lines_without_times("later") != lines_without_times("unbroken")


def test_save_overwrite_with_another_runs_checkpoint_leaves_nothing_of_the_old_run(trained):
    run("save_folder=other", "max_duration=2ba", "optimizer.lr=0.5")
    run("load_path=other", "save_overwrite=true")
    assert [path.name for path in Path("run").glob("ep*")] == ["ep1-ba3"]
    assert [line["step"] for line in read_metrics("run")] == [3]


def test_a_checkpoint_of_weights_only_does_not_pretend_to_resume(tiny):
    train(write_recipe(tiny(), save_weights_only=True))
    with pytest.raises(CheckpointError, match="save_weights_only"):
        run("load_path=run", "save_folder=next", "save_weights_only=false")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and "wandb" not in path.parts}


def test_a_start_that_is_refused_or_fails_in_its_first_step_changes_nothing(trained, monkeypatch):
    before = contents("run")
    llmft("train", "recipe.yaml", "save_overwrite=true", "loggers.wandb.init_kwargs.moed=1").refused("moed")
    with monkeypatch.context() as patches, pytest.raises(StorageError, match="free"):
        patches.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1))
        run("save_overwrite=true")
    monkeypatch.setattr(Updater, "update", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("save_overwrite=true", "train_loader.dataset.eval_fraction=0.2", "eval_first=true")
    assert contents("run") == before


def test_a_disk_that_cannot_hold_every_checkpoint_is_refused(trained, monkeypatch):
    size = sum(path.stat().st_size for path in Path("run/ep0-ba1").glob("*.safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=2 * size))
    with pytest.raises(StorageError, match="set save_num_checkpoints_to_keep to 1 or less"):
        run("save_folder=all", "max_duration=5ba")
    run("save_folder=one", "max_duration=5ba", "save_num_checkpoints_to_keep=1")
    assert open_checkpoint("one").progress.step == 5


@pytest.mark.parametrize(
    ("name", "content"), [("metrics.jsonl", b'{"step": 1, "loss": 2.0}\n'), ("loss.png", b"\x89PNG of another program")]
)
def test_another_programs_files_are_not_overwritten(tiny, name, content):
    storage.write_bytes(f"run/{name}", content)
    llmft("train", write_recipe(tiny()), "save_overwrite=true").refused(f"run/{name} was not written by llmft")
    assert contents("run") == {Path("run", name): content}


def test_the_checkpoint_that_load_path_names_is_never_lost(trained, capsys):
    named = ["load_path=run/ep0-ba1", "save_num_checkpoints_to_keep=1"]
    weights = saved_weights("run/ep0-ba1")
    run(*named, "autoresume=true", "max_duration=4ba")
    assert re.search(
        r"load_path is passed over.*ep1-ba3.*autoresume=false save_overwrite=true", capsys.readouterr().err
    )
    assert sorted(path.name for path in Path("run").glob("ep*")) == ["ep0-ba1", "ep1-ba4"]
    run(*named, "autoresume=false", "save_overwrite=true", "max_duration=2ba")
    assert sorted(path.name for path in Path("run").glob("ep*")) == ["ep0-ba1", "ep0-ba2"]
    run(*named, "load_weights_only=true", "save_overwrite=true")
    assert "is now run/ep0-ba1.loaded" in capsys.readouterr().err
    torch.testing.assert_close(saved_weights("run/ep0-ba1.loaded"), weights, atol=0, rtol=0)


def test_a_resume_lists_every_key_that_differs_and_no_secret(tiny, monkeypatch, capsys):
    monkeypatch.setenv("DECAY", "0.1")
    write_recipe(tiny(), autoresume=True)
    run("optimizer.weight_decay=${oc.env:DECAY}")
    monkeypatch.setenv("DECAY", "0.2")
    monkeypatch.setenv("TOKEN", "hunter2")
    capsys.readouterr()
    same = ["seed=17", "optimizer.eps=0.001"]
    changed = ["optimizer.lr=0.5", "callbacks.lr_monitor={}", "model.use_auth_token=${oc.env:TOKEN}"]
    run("optimizer.weight_decay=${oc.env:DECAY}", *same, *changed)
    assert capsys.readouterr().err.partition("checkpoint's:\n")[2].splitlines() == [
        "  callbacks.lr_monitor: turned on",
        "  model.use_auth_token: not set -> (hidden)",
        "  optimizer.lr: 0.01 -> 0.5",
        "  optimizer.weight_decay: the environment gives it another value",
    ]


def test_a_new_eval_set_is_not_judged_by_the_old_ones_best(tiny, capsys):
    write_jsonl("held.jsonl", text_rows())
    stopping = {"eval_interval": "1ba", "callbacks": {"early_stopper": {"min_delta": 100}}}
    write_recipe(tiny(), eval_loader={"dataset": {"path": "held.jsonl"}}, autoresume=True, **stopping)
    for _ in range(2):
        run("max_duration=2ba")
    assert "raise callbacks.early_stopper.patience" in capsys.readouterr().out.rpartition("Resuming")[2]
    write_jsonl("held.jsonl", [{"prompt": "Z", "response": "QXZ"}])
    assert run("max_duration=9ba") == "run/ep1-ba4"
    assert "start afresh" in capsys.readouterr().err
    assert open_checkpoint("run").progress.best_eval_loss == min(
        line["eval_loss"] for line in read_metrics("run", "eval_loss")[2:]
    )


def test_a_branch_is_a_new_run(trained):
    for folder in ("left", "right"):
        run("load_path=run/ep0-ba2", f"save_folder={folder}")
    assert len({open_checkpoint(folder).identity.run_id for folder in ("run", "left", "right")}) == 3

"""With the real client, offline."""

import json
from pathlib import Path

from llmft import load_recipe
from llmft.config.monitoring import Wandb
from llmft.distributed.topology import Topology
from llmft.training import loop
from llmft.training.loggers.wandb_logger import WandbLogger, check_login
from llmft.training.task import Hook
from tests.support.reference import write_recipe
from tests.support.running import build_task, fresh_llmft, llmft, on_ranks, read_metrics
from tests.support.wandb_files import records


def test_a_resumed_run_goes_on_in_the_same_wandb_run(tiny):
    recipe = write_recipe(tiny(), loggers={"wandb": {"project": "birds", "tags": ["a"]}}, autoresume=True)
    llmft("train", recipe, "max_duration=2ba", ranks=2).ok()
    llmft("train", recipe, "model.use_auth_token=${variables.mine}", "variables.mine=hunter2").ok()
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    found = [record for path in sorted(Path("run/wandb").glob("offline-run-*/run-*.wandb")) for record in records(path)]
    runs = [record.run for record in found if record.HasField("run")]
    assert len(runs) >= 2
    assert len({(run.run_id, run.project, run.display_name, tuple(run.tags)) for run in runs}) == 1
    assert (runs[0].project, runs[0].display_name, list(runs[0].tags)) == ("birds", "recipe", ["a"])
    rows = [
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item}
        for r in found
        if r.HasField("history")
    ]
    assert [(row["step"], row["loss"]) for row in rows] == [
        (line["step"], line["loss"]) for line in read_metrics("run")
    ]


def test_a_missing_key_is_reported_before_anything_loads(tiny, tmp_path, monkeypatch):
    for name, value in {"WANDB_MODE": "online", "WANDB_BASE_URL": "http://127.0.0.1:9", "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    fresh_llmft("train", write_recipe(tiny(), loggers={"wandb": {}})).refused("wandb login")
    assert not Path("run").exists()


def test_the_key_of_a_host_with_a_port_is_found(tmp_path, monkeypatch):
    for name, value in {"WANDB_MODE": "online", "WANDB_BASE_URL": "http://127.0.0.1:9", "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    Path(".netrc").write_text(f"machine 127.0.0.1:9\n  login user\n  password {'a' * 40}\n")
    on_ranks(check_login, Wandb()).ok()


def train_while_wandb_fails():
    with build_task(load_recipe("recipe.yaml"), Topology()) as task:
        logger = next(hook for hook in task.hooks if isinstance(hook, WandbLogger))
        breaker = Hook()
        breaker.before_training = lambda _: logger._run.finish()  # from here on, the client raises on every call
        task.hooks.append(breaker)
        loop.train([task])


def test_a_failing_client_does_not_stop_training(tiny):
    write_recipe(tiny(), loggers={"wandb": {}})
    assert on_ranks(train_while_wandb_fails).ok().stderr.count("wandb failed") == 1
    assert len(read_metrics("run")) == 3


def test_the_environment_can_name_the_run(tiny, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    monkeypatch.setenv("WANDB_NAME", "a name")
    llmft("train", write_recipe(tiny(), loggers={"wandb": {}}, max_duration="1ba")).ok()
    (path,) = Path("run/wandb").glob("offline-run-*/run-*.wandb")
    assert {(own.run.run_id, own.run.display_name) for own in records(path) if own.HasField("run")} == {
        ("theirs", "a name")
    }

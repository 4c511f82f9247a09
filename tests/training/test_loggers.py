"""TensorBoard and MLflow, with their real clients, on local files."""

from pathlib import Path

import pytest

from llmft.training.loggers.mlflow_logger import _as_a_key
from tests.support.reference import write_recipe
from tests.support.running import command_line, llmft, on_ranks, read_metrics


@pytest.fixture
def recipe(tiny):
    keys = {"eval_loader": {"dataset": {"path": "train.jsonl"}}, "autoresume": True, "save_interval": "1ba"}
    return write_recipe(tiny(), **keys)


def train_with_a_lost_step(recipe, *overrides):
    """The second step is logged, but its checkpoint is lost, so the resume repeats it."""
    llmft("train", recipe, *overrides, "max_duration=2ba", ranks=2).ok()
    Path("run/ep0-ba2/manifest.json").unlink()
    llmft("train", recipe, *overrides).ok()


def logged(key):
    return [(line["step"], pytest.approx(line[key], rel=1e-5)) for line in read_metrics("run", key)]


def test_tensorboard_shows_each_step_once_after_a_resume(recipe):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_with_a_lost_step(recipe, "loggers.tensorboard={}")
    events = EventAccumulator("run/tensorboard").Reload()
    for key in ("loss", "eval_loss"):
        assert [(event.step, event.value) for event in events.Scalars(key)] == logged(key)


@pytest.mark.parametrize("uri", ["sqlite:///mlflow.db", "mlruns"])
def test_mlflow_has_one_run_after_a_resume(recipe, uri, monkeypatch):
    from mlflow import MlflowClient

    uri = uri.replace("ml", f"{Path.cwd()}/ml")
    secret = ["model.use_auth_token=${variables.mine}", "variables.mine=hunter2"]
    train_with_a_lost_step(recipe, f"loggers.mlflow={{tracking_uri: '{uri}', tags: {{bird: owl}}}}", *secret)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("llmft").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.tags["bird"]) == ("recipe", "FINISHED", "owl")
    assert run.data.params["optimizer.lr"] == "0.01" and "hunter2" not in str(run.data.params)
    assert sorted((own.step, own.value) for own in client.get_metric_history(run.info.run_id, "loss")) == logged("loss")


def test_a_logger_that_fails_does_not_stop_the_run(recipe):
    Path("a-file").touch()
    result = llmft(
        "train", recipe, "loggers={tensorboard: {log_dir: a-file}, mlflow: {tracking_uri: a-file/runs}}"
    ).ok()
    assert (result.stderr.count("TensorBoard failed"), result.stderr.count("MLflow failed")) == (1, 1)
    assert len(read_metrics("run")) == 3


@pytest.mark.parametrize("name", ["a:b/eval_loss", "../up/loss", "/root", "a//b", "données (v2)/loss"])
def test_any_label_becomes_a_key_that_mlflow_takes(name):
    from mlflow.entities import Metric
    from mlflow.utils.validation import _validate_batch_log_data

    (metric,), _, _ = _validate_batch_log_data([Metric(_as_a_key(name), 1.0, 0, 0)], [], [])
    assert metric.key[-1] == name[-1]


def test_mlflow_takes_its_run_from_the_environment_and_catches_up_with_a_resumed_one(recipe, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri = f"{Path.cwd()}/mlruns"
    client, logging = MlflowClient(uri), f"loggers.mlflow.tracking_uri={uri}"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment := client.create_experiment("theirs"))
    llmft("train", recipe, logging, "max_duration=1ba").ok()
    llmft("train", recipe, "max_duration=2ba").ok()  # as if the server had been down
    llmft("train", recipe, logging, "optimizer.lr=0.5").ok()
    (run,) = client.search_runs([experiment])
    assert sorted((own.step, own.value) for own in client.get_metric_history(run.info.run_id, "loss")) == logged("loss")
    assert (run.data.params["optimizer.lr"], run.data.params["optimizer.lr.from_step_3"]) == ("0.01", "0.5")

    monkeypatch.setenv("MLFLOW_RUN_ID", given := client.create_run(experiment).info.run_id)
    llmft("train", recipe, logging, "save_folder=other", "max_duration=1ba").ok()
    assert "loss" in client.get_run(given).data.metrics


def train_through_an_outage(*arguments):
    from mlflow import MlflowClient

    log_batch, calls = MlflowClient.log_batch, []

    def fail_once(*args, **kwargs):
        calls.append("metrics" in kwargs)
        if calls[-1] and sum(calls) == 1:
            raise ConnectionError("503")
        return log_batch(*args, **kwargs)

    MlflowClient.log_batch = fail_once
    command_line(*arguments)


def test_a_logger_goes_on_after_an_outage(recipe, monkeypatch):
    from mlflow import MlflowClient

    uri = f"{Path.cwd()}/mlruns"
    result = on_ranks(train_through_an_outage, "train", recipe, f"loggers.mlflow.tracking_uri={uri}").ok()
    assert result.stderr.count("MLflow failed (503)") == 1
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("llmft").experiment_id])
    assert sorted((own.step, own.value) for own in client.get_metric_history(run.info.run_id, "loss")) == logged("loss")

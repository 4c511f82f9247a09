"""The user's code fails at each point where it is called. The last good step is saved, and a resume goes on from it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from llmft import load_recipe
from llmft.builder import tasks
from llmft.checkpoint.reader import open_checkpoint
from llmft.distributed.topology import Topology
from llmft.training import loop
from llmft.training.task import Hook
from tests.support.reference import Trajectory, assert_same_grpo, assert_same_samples, saved_weights, write_recipe
from tests.support.running import build_task, command_line, llmft, on_ranks, read_metrics

CODE = "tests.support.faulty_code"
GRPO = {"name": "grpo", "samples_per_prompt": 2, "max_new_tokens": 3}


def faulty(point, at=0, kind="error"):
    return {"objective": {"name": f"{CODE}:Faulty", "point": point.upper(), "at": at, "kind": kind.upper()}}


# The overrides, and the step that must be saved. A run has four steps, and evaluates after the second and the fourth.
FAULTS = {
    "before_training": (faulty("before_training"), None),
    "sums": (faulty("sums", 2, "exit"), 2),
    "weight": (faulty("weight", 3), 3),
    "after_step": (faulty("after_step", 2, "exit"), 2),
    "sums_in_evaluation": (faulty("sums_in_evaluation", 2, "cancelled"), 2),
    "last_evaluation": (faulty("sums_in_evaluation", 4), 4),
    "after_evaluation": (faulty("after_evaluation", 2, "interrupt"), 2),
    "state_dict": (faulty("state_dict", 3) | {"save_interval": "3ba"}, 3),
    "after_training": (faulty("after_training", 4, "exit"), 4),
    "export": (faulty("") | {"callbacks.hf_checkpointer": {"save_folder": "taken", "save_interval": "3ba"}}, 3),
}
REWARD_FAULTS = {
    "reward": ({"objective": GRPO | {"rewards": f"{CODE}:reward_that_fails_at_step_3"}}, 2),
    "last_reward": ({"objective": GRPO | {"rewards": f"{CODE}:reward_that_fails_in_the_last_evaluation"}}, 4),
}


def write(tiny, name="recipe.yaml", **keys):
    evaluation = {"eval_loader": {"dataset": {"path": "train.jsonl"}}, "eval_interval": "2ba"}
    return write_recipe(tiny(), name=name, max_duration="4ba", autoresume=True, **evaluation, **keys)


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    """Its adapters `sft` and `grpo` have a checkpoint of every step."""
    folder = tmp_path_factory.mktemp("unbroken")
    adapters = {"sft": {}, "grpo": {"objective": GRPO | {"rewards": f"{CODE}:reward"}}}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        llmft("train", write(tiny, adapters=adapters, save_interval="1ba")).ok()
    return folder / "run"


def arm():
    Path("armed").touch()
    Path("taken").write_text("a file, where the export needs a folder")


def disarm():
    Path("armed").unlink()
    Path("taken").unlink()


def assert_saved(folder, step, expected):
    if step is None:
        assert not list(Path(folder).glob("ep*"))
        return
    assert open_checkpoint(folder).progress.step == step
    (same_step,) = expected.glob(f"ep*-ba{step}")
    torch.testing.assert_close(saved_weights(folder), saved_weights(same_step), rtol=0, atol=1e-5)


def assert_as_if_unbroken(folder, expected):
    samples = (expected / "samples.jsonl").exists()
    (assert_same_grpo if samples else Trajectory.assert_matches)(*map(Trajectory.of_run, (folder, expected)))
    found, wanted = ([line["eval_loss"] for line in read_metrics(run, "eval_loss")] for run in (folder, expected))
    assert found == pytest.approx(wanted, rel=2e-6)
    assert open_checkpoint(folder).progress.current_eval_loss == found[-1]
    if samples:
        assert_same_samples(folder, expected)


@pytest.mark.parametrize("name", [*FAULTS, *REWARD_FAULTS])
def test_a_run_of_its_own(tiny, unbroken, name):
    (overrides, step), expected = (FAULTS | REWARD_FAULTS)[name], unbroken / ("sft" if name in FAULTS else "grpo")
    command = ["train", write(tiny), *(f"{key}={json.dumps(value)}" for key, value in overrides.items())]
    arm()
    result = llmft(*command)
    assert result.status == (2 if name == "export" else 1) and "Traceback" not in result.stderr
    assert (f"Step {step} is saved in run/ep" if step else "Nothing was saved") in result.stderr
    assert_saved("run", step, expected)
    disarm()
    llmft(*command).ok()
    assert_as_if_unbroken("run", expected)
    if name == "export":
        assert sorted(path.name for path in Path("taken/huggingface").iterdir()) == ["ba3", "ba4"]


def test_a_resume_makes_the_last_export_if_a_failure_has_prevented_it(tiny):
    recipe = write(tiny, **faulty("after_evaluation", 4), callbacks={"hf_checkpointer": {"save_folder": "out"}})
    arm()
    assert llmft("train", recipe).status == 1
    disarm()
    llmft("train", recipe).ok()
    Path("out/huggingface/ba4").rename("moved")
    llmft("train", recipe).ok()
    assert not Path("out/huggingface/ba4").exists()


def test_a_run_that_breaks_off_removes_no_checkpoint_of_the_one_that_it_replaces(tiny, unbroken):
    recipe = write_recipe(tiny(), max_duration="4ba")
    llmft("train", recipe).ok()
    arm()
    failing = f"objective={json.dumps(faulty('sums', 1)['objective'])}"
    assert "Step 1 is saved" in llmft("train", recipe, "save_overwrite=true", failing).stderr
    assert_saved("run/ep1-ba4", 4, unbroken / "sft")
    llmft("train", recipe, "save_overwrite=true", "load_path=run/ep1-ba4", "max_duration=5ba").ok()
    assert [line["step"] for line in read_metrics("run")] == [5]
    assert not Path("run/ep0-ba1").exists()


def test_the_closing_words_show_a_command_that_works(tiny):
    said = llmft("train", write(tiny, objective=GRPO | {"rewards": f"{CODE}:reward"}), "max_duration=1ba").ok().stdout
    assert "reward" in llmft(*said.partition("Compare it  llmft")[2].splitlines()[0].split()).ok().stdout


@pytest.mark.parametrize(
    ("layout", "ranks", "samples"),
    [
        ([], 1, True),
        (["fsdp_config={}"], 2, True),
        (["pp_config.pipeline_parallel_degree=2"], 2, False),
        (["tp_config.tensor_parallel_degree=2"], 2, False),
    ],
)
def test_in_a_job_each_adapter_fails_alone(tiny, unbroken, layout, ranks, samples):
    faults = FAULTS | (REWARD_FAULTS if samples else {})
    recipe = write(tiny, adapters={name: overrides for name, (overrides, _) in faults.items()} | {"sound": {}})
    arm()
    result = llmft("train", recipe, *layout, ranks=ranks)
    assert result.statuses == [1] * ranks and "Traceback" not in result.stderr
    assert f"{', '.join(sorted(faults))} failed" in result.stderr
    assert_as_if_unbroken("run/sound", unbroken / "sft")
    for name, (_, step) in faults.items():
        assert_saved(f"run/{name}", step, unbroken / ("sft" if name in FAULTS else "grpo"))
    if layout == ["fsdp_config={}"]:
        disarm()
        llmft("train", recipe).ok()
        for name in faults:
            assert_as_if_unbroken(f"run/{name}", unbroken / ("sft" if name in FAULTS else "grpo"))


def test_a_failure_on_one_rank_of_a_run_saves_the_shards_of_all(tiny, unbroken):
    arm()
    result = llmft("train", write(tiny, fsdp_config={}, **faulty("sums", 2, "exit")), ranks=2)
    assert result.statuses == [1, 1] and result.stderr.count("SystemExit: 0 (faulty_code.py") == 1
    assert_saved("run", 2, unbroken / "sft")


def test_code_that_exits_before_training_is_an_error(tiny):
    recipe = write(tiny, **faulty("load_state_dict", kind="exit"))
    llmft("train", recipe, "max_duration=1ba").ok()
    arm()
    result = llmft("train", recipe)
    assert result.status == 1 and "failed in load_state_dict: SystemExit" in result.stderr
    llmft("train", recipe, "objective.point=CONSTRUCTOR").refused("failed in its constructor", "SystemExit")
    llmft("data", recipe, f"train_loader.dataset.preprocessing_fn={CODE}:exits").refused("raised SystemExit")
    Path("quits.py").write_text("raise SystemExit(0)")
    llmft("train", recipe, "objective={name: 'quits:Loss'}").refused("'quits' cannot be imported")
    assert open_checkpoint("run").progress.step == 1


def train_with_a_bug(point):
    """An error of llmft's own or of torch, such as running out of memory, on every rank."""
    recipe = load_recipe("recipe.yaml")
    with build_task(recipe, Topology.join(recipe.layout)) as task, pytest.raises(MemoryError):

        def fail(*arguments):
            if task.progress.step == 2 and (point != "evaluation" or not torch.is_grad_enabled()):
                raise MemoryError

        if point == "update":
            update = task.updater.optimizer.update
            task.updater.optimizer.update = lambda *arguments: update(*arguments) or fail()
        else:
            modules = task.engine.scorer.named_modules()
            next(module for name, module in modules if name.endswith("layers.1.mlp")).register_forward_hook(fail)
        loop.train([task])


@pytest.mark.parametrize(("point", "ranks", "step"), [("evaluation", 2, 2), ("forward", 1, 2), ("update", 1, None)])
def test_after_a_crash_weights_are_saved_unless_it_has_torn_them(tiny, unbroken, point, ranks, step):
    if point == "evaluation":
        write(tiny, fsdp_config={})
    else:
        write_recipe(tiny(), max_duration="4ba")
    result = on_ranks(train_with_a_bug, point, ranks=ranks).ok()
    assert ("Step 2 is saved in" if step else "Nothing was saved") in result.stderr
    assert_saved("run", step, unbroken / "sft")


class TakesTheLog(Hook):
    def between_steps(self, task):
        if task.progress.step == 1 and task.engine.topology.is_first:
            Path("run/metrics.jsonl").unlink()
            Path("run/metrics.jsonl").mkdir()


def train_with(hook):
    make_hooks = tasks.make_hooks
    tasks.make_hooks = lambda *arguments: [*make_hooks(*arguments), hook()]
    command_line("train", "recipe.yaml")


def test_a_log_that_the_first_rank_cannot_write_ends_the_run_with_a_checkpoint(tiny, unbroken):
    write(tiny, fsdp_config={})
    result = on_ranks(train_with, TakesTheLog, ranks=2).refused("cannot write run/metrics.jsonl", "Step 3 is saved")
    assert result.statuses == [2, 2]
    assert_saved("run", 3, unbroken / "sft")


class NotesCheckpoints(Hook):
    def after_step(self, task, metrics):
        task.checkpoints.wait()
        if task.engine.topology.is_first:
            print(json.dumps(sorted(path.name for path in Path("run").glob("ep*"))))


def test_time_saves_too_and_only_the_newest_of_those_is_kept(tiny):
    assert load_recipe(write_recipe(tiny())).autosave_minutes == 30
    write_recipe(tiny(), max_duration="5ba", save_interval="3ba", autosave_minutes=1e-9, fsdp_config={})
    result = on_ranks(train_with, NotesCheckpoints, ranks=2).ok()
    seen = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("[")]
    assert seen == [[], ["ep0-ba1"], ["ep0-ba2"], ["ep1-ba3"], ["ep1-ba3", "ep1-ba4"]]
    assert sorted(path.name for path in Path("run").glob("ep*")) == ["ep1-ba3", "ep1-ba5"]


def test_the_save_before_the_last_evaluation_writes_no_weights_twice(unbroken):
    (last,) = (unbroken / "sft").glob("ep*-ba4")
    tensors = ["model-rank00000-000.safetensors", "optimizer-rank00000-000.safetensors"]
    assert {path.name for path in last.iterdir()} == {
        *tensors,
        "manifest.json",
        "run_state.json",
        "tokenizer_files.json",
    }


def test_a_reward_may_change_the_working_directory(tiny, unbroken):
    objective = GRPO | {"rewards": f"{CODE}:reward_that_moves"}
    llmft("train", write(tiny, objective=objective, save_interval="1ba")).ok()
    assert_as_if_unbroken("run", unbroken / "grpo")


def test_a_sweep_judges_an_adapter_that_failed_once_it_has_been_resumed(tiny):
    sweep = {"grid": {"optimizer.lr": [0.001, 0.002, 0.02]}, "halve_at": ["2ba"]}
    recipe = write(tiny, sweep=sweep, callbacks={"outage:Once": {"rate": "${optimizer.lr}"}})
    Path("outage.py").write_text(
        "import os\nfrom llmft.plugins import Callback\nclass Once(Callback):\n"
        "    def __init__(self, rate): self.rate = rate\n"
        "    def after_step(self, run, metrics): assert self.rate < 0.01 or not os.path.exists('armed')\n"
    )
    arm()
    assert llmft("train", recipe).status == 1
    disarm()
    llmft("train", recipe).ok()
    winner = json.loads(Path("run/summary.json").read_text())[0]
    assert (winner["name"], winner["steps"]) == ("lr-0.02", 4)


def test_after_the_eval_file_is_edited_all_are_ranked_on_the_new_one(tiny):
    recipe = write(tiny, sweep={"grid": {"optimizer.lr": [0.001, 0.02]}, "halve_at": ["2ba"]})
    command = ["train", recipe, f"eval_loader.dataset.path={shutil.copy('train.jsonl', 'held.jsonl')}"]
    llmft(*command).ok()
    Path("held.jsonl").write_text("".join(Path("train.jsonl").read_text().splitlines(keepends=True)[:6]))
    assert "compared only with each other" in llmft(*command, "sweep.grid.optimizer.lr=[0.001, 0.02, 0]").ok().stderr
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary[0]["name"] == "lr-0.02"
    for row in summary:
        last = read_metrics(f"run/{row['name']}", "eval_loss")[-1]
        assert (last["eval_examples"], last["eval_loss"]) == (6, row["eval_loss"])

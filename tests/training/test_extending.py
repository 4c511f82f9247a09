"""What the objective and hook interfaces offer beyond what the built-in ones use."""

from dataclasses import replace

import torch

from llmft import load_recipe
from llmft.builder import tasks
from llmft.distributed.topology import Topology
from llmft.objectives.base import Objective
from llmft.training import loop
from llmft.training.task import Hook
from tests.support.reference import (
    Trajectory,
    answer_log_prob,
    encode,
    plain_model,
    plain_training,
    write_recipe,
)
from tests.support.running import build_task, command_line, llmft, on_ranks, read_metrics


class HarderHalf(Objective):
    """Learns the examples that the model now finds harder than the step's mean."""

    name: str = "harder-half"

    def annotate(self, examples, engine):
        log_probs = engine.score(examples).sequence_log_probs[:, 0]
        return [{"counts": float(own < log_probs.mean())} for own in log_probs]

    def sums(self, scores):
        return {"loss": -(scores.sequence_log_probs[:, 0] * scores.value("counts")).sum()}


def train_the_harder_half(*overrides):
    recipe = load_recipe("recipe.yaml", overrides)
    with build_task(recipe, Topology.join(recipe.layout)) as task:
        task.objective = HarderHalf()
        task.updater = replace(task.updater, objective=task.objective)
        loop.train([task])


def test_a_statistic_over_the_whole_step_is_the_same_on_a_split_model(tiny):
    def loss_of(model, tokenizer, rows):
        pairs = [encode(tokenizer, row["prompt"], row["response"]) for row in rows]
        log_probs = torch.stack([answer_log_prob(model, *pair) for pair in pairs])
        return -(log_probs * (log_probs < log_probs.mean())).mean()

    write_recipe(tiny(), None)
    on_ranks(train_the_harder_half, "fsdp_config={}", ranks=2).ok()
    Trajectory.of_run().assert_matches(plain_training(plain_model(tiny()), tiny(), loss_of))


class LossSoFar(Hook):
    def __init__(self):
        self.total = torch.zeros(1, dtype=torch.float64)

    def after_step(self, task, metrics):
        self.total += metrics["loss"]
        metrics["loss_so_far"] = self.total.item()

    def state(self):
        return {"loss_so_far": self.total}


def command_with_the_hook(*arguments):
    built_in = tasks.make_hooks
    tasks.make_hooks = lambda *args, **kwargs: [LossSoFar(), *built_in(*args, **kwargs)]
    command_line(*arguments)


def test_a_hook_adds_a_metric_and_keeps_its_state_across_a_resume(tiny):
    recipe = write_recipe(tiny(), autoresume=True)
    on_ranks(command_with_the_hook, "train", recipe, "max_duration=2ba").ok()
    on_ranks(command_with_the_hook, "train", recipe, "fsdp_config={}", ranks=2).ok()
    lines = read_metrics("run")
    assert (len(lines), lines[-1]["loss_so_far"]) == (3, sum(line["loss"] for line in lines))
    assert "hooks/loss_so_far is left behind" in llmft("train", recipe).ok().stderr


def test_the_loop_takes_tasks_in_turn_and_each_ends_as_it_would_alone(tiny):
    recipe = write_recipe(tiny(), None)
    short, long = (load_recipe(recipe, [f"save_folder=run{n}", f"max_duration={n}ba"]) for n in (2, 3))
    with build_task(short, Topology()) as first, build_task(long, Topology()) as second:
        loop.train([first, second])
    for steps in (2, 3):
        Trajectory.of_run(f"run{steps}").assert_matches(plain_training(plain_model(tiny()), tiny(), steps=steps))

"""Plug-ins and a reward that fail on the last rank, at a chosen point, for as long as the file `armed` exists.

Recipes name them as `tests.support.faulty_code:Faulty` and so on.
"""

import asyncio
import os
import random
import sys
from contextlib import suppress

from llmft.plugins import Objective

ERRORS = {
    "error": lambda: ConnectionError("503"),
    "exit": lambda: SystemExit(0),
    "cancelled": asyncio.CancelledError,
    "interrupt": KeyboardInterrupt,
}
ARMED = os.path.abspath("armed")


def fail_if_armed(kind="error"):
    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if is_last_rank and os.path.exists(ARMED):
        raise ERRORS[kind]()


class Faulty(Objective):
    """SFT's loss. An objective is a callback too, so it has every method that llmft calls."""

    def __init__(self, point="", at=0, kind="error"):
        # llmft masks a plug-in's arguments in messages, so the recipe does not spell a point as messages do.
        self.point, self.at, self.kind, self.step = point.lower(), at, kind.lower(), 0
        self.reach("constructor")

    def reach(self, point):
        if point == self.point and self.step >= self.at:
            fail_if_armed(self.kind)

    def sums(self, scores):
        self.reach("sums" if scores.log_probs.requires_grad else "sums_in_evaluation")
        return {"loss": -scores.log_probs.sum()}

    def weight(self, target_counts):
        self.reach("weight")
        return sum(target_counts)

    def before_training(self, run):
        self.step = run.step
        self.reach("before_training")

    def after_step(self, run, metrics):
        self.step = run.step
        self.reach("after_step")

    def after_evaluation(self, run, results):
        self.reach("after_evaluation")

    def after_training(self, run):
        self.reach("after_training")

    def state_dict(self):
        self.reach("state_dict")
        return {"step": self.step}

    def load_state_dict(self, state):
        self.reach("load_state_dict")


class FaultyWhenTold(Faulty):
    """It fails at the point, and in the run folder, that `armed` names."""

    folder = None

    def before_training(self, run):
        self.folder = run.folder

    def reach(self, point):
        with suppress(FileNotFoundError), open(ARMED) as armed:
            if armed.read() == f"{point} in {self.folder}":
                fail_if_armed(random.choice(list(ERRORS)))


def reward_that_fails_when_told(completion_ids):
    fail_if_armed(random.choice(list(ERRORS)))
    return reward(completion_ids)


def reward(completion_ids):
    return [float(sum(ids) % 5) for ids in completion_ids]


def reward_that_fails_at_step_3(completion_ids, trainer_state):
    if trainer_state.global_step == 2 and len(completion_ids) > 1:
        fail_if_armed()
    return reward(completion_ids)


async def reward_that_fails_in_the_last_evaluation(completion_ids, trainer_state):
    if trainer_state.global_step == trainer_state.max_steps:
        fail_if_armed("cancelled")
    return reward(completion_ids)


def reward_that_moves(completion_ids):
    os.chdir(os.path.dirname(__file__))
    return reward(completion_ids)


def exits(row):
    sys.exit(0)

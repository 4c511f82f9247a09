"""Logs to Weights & Biases. A missing API key stops a run before it starts; after that, nothing here can stop it."""

import os
import time
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from llmft.config.monitoring import Wandb
from llmft.errors import RecipeError
from llmft.io import storage
from llmft.training.loggers.base import Logger
from llmft.training.task import Metrics, Task

_SECONDS_BETWEEN_TRIES = 1800  # a try to connect can hold training up for 90 seconds


def check_login(settings: Wandb | None) -> None:
    if settings is None:
        return
    import wandb

    wandb_settings = wandb.setup().settings
    if settings.init_kwargs.get("mode", wandb_settings.mode) in ("offline", "disabled", "dryrun"):
        return
    if not wandb.login(prompt=False, verify=False):
        raise RecipeError(
            "loggers.wandb: there is no API key. Run `wandb login` or set WANDB_API_KEY, or set WANDB_MODE=offline."
        )


class WandbLogger(Logger):
    title = "wandb"

    def __init__(self, settings: Wandb, recipe_keys: dict[str, Any], save_folder: str, run_name: str) -> None:
        self._settings = settings
        self._recipe_keys = recipe_keys
        self._save_folder = save_folder
        self._run_name = run_name
        self._run: Any = None
        self._next_try = 0.0

    def after_step(self, task: Task, metrics: Metrics) -> None:
        if self._run is None and time.monotonic() >= self._next_try and not task.stop_signal:
            with self.guarded(), suppress(RecipeError):
                self.start(task)
        super().after_step(task, metrics)

    def start(self, task: Task) -> None:
        import wandb

        self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
        settings = self._settings
        save_folder = self._save_folder
        identity = task.checkpoints.identity
        is_local = not storage.is_remote(save_folder) and "WANDB_DIR" not in os.environ
        arguments: dict[str, Any] = {
            "project": settings.project or os.environ.get("WANDB_PROJECT", "llmft"),
            "entity": settings.entity,
            "group": settings.group,
            "name": settings.name or os.environ.get("WANDB_NAME") or self._run_name,
            "tags": settings.tags or None,
            "id": os.environ.get("WANDB_RUN_ID") or identity.run_id,
            "resume": "allow",
            "config": self._recipe_keys,
            "dir": save_folder if is_local else None,
        }
        arguments |= settings.init_kwargs
        if task.name:  # one of a job's several adapters, which all log from this process
            arguments["name"] = f"{arguments['name']}-{task.name}"
            arguments["group"] = arguments["group"] or self._run_name
            if arguments["id"] != identity.run_id:
                arguments["id"] = f"{arguments['id']}-{task.name}"
            arguments["reinit"] = "create_new"
        try:
            # wandb's metadata would hold the command line, where an override may give a token.
            client = {"console": "off", "quiet": True, "x_disable_meta": True}
            client |= settings.init_kwargs.get("settings", {})
            arguments["settings"] = client
            self._run = wandb.init(**arguments)
            # wandb drops rows whose step goes back, as it may after a resume. So our step is an ordinary column.
            self._run.define_metric("*", step_metric="step")
        except (TypeError, ValidationError, wandb.errors.UsageError) as error:
            raise RecipeError(f"loggers.wandb: {error}") from None

    def log(self, line: Metrics) -> None:
        if self._run:
            self._run.log(line)

    def finish(self, has_failed: bool) -> None:
        if self._run:
            self._run.finish(exit_code=int(has_failed))

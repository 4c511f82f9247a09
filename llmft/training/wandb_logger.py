"""Weights & Biases. A missing key stops a run before it starts; after that, nothing here can stop it."""

import os
from typing import Any

from llmft import console, storage
from llmft.checkpoint.state import RunIdentity
from llmft.config.monitoring import Wandb
from llmft.config.recipe import Recipe
from llmft.errors import RecipeError


def check_login(settings: Wandb | None) -> None:
    if settings is None:
        return
    import wandb

    known = wandb.setup().settings
    if settings.init_kwargs.get("mode", known.mode) in ("offline", "disabled", "dryrun"):
        return
    from requests.utils import get_netrc_auth

    if not (known.api_key or known.identity_token_file or get_netrc_auth(known.base_url)):
        raise RecipeError(
            "loggers.wandb: there is no API key. Run `wandb login` or set WANDB_API_KEY, or set WANDB_MODE=offline."
        )


class WandbLogger:
    def __init__(self, settings: Wandb, recipe: Recipe, identity: RunIdentity) -> None:
        import wandb

        is_local = not storage.is_remote(recipe.save_folder) and "WANDB_DIR" not in os.environ
        arguments: dict[str, Any] = {
            "project": settings.project or os.environ.get("WANDB_PROJECT", "llmft"),
            "entity": settings.entity,
            "group": settings.group,
            "name": settings.name or recipe.run_name,
            "tags": settings.tags or None,
            "id": identity.run_id,
            "resume": "allow",
            "config": recipe.written,
            "dir": recipe.save_folder if is_local else None,
            "settings": {"console": "off", "quiet": True},
        }
        self._run: Any = None
        try:
            self._run = wandb.init(**arguments | settings.init_kwargs)
            # wandb drops rows whose own counter goes back, as steps do after a resume; so ours is a plain column.
            self._run.define_metric("*", step_metric="step")
        except (TypeError, wandb.errors.UsageError) as error:
            raise RecipeError(f"loggers.wandb: {error}") from None
        except Exception as error:
            self._give_up(error)

    def log(self, line: dict[str, Any]) -> None:
        try:
            if self._run:
                self._run.log(line)
        except Exception as error:
            self._give_up(error)

    def close(self, exit_code: int) -> None:
        try:
            if self._run:
                self._run.finish(exit_code=exit_code)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        console.warn(f"wandb failed ({error!s:.200}); training goes on, and metrics.jsonl has every step")
        self._run = None

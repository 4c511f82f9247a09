"""Hooks that send a run's metrics to other programs. They run on the first rank, and never stop a run."""

import importlib.util

from llmft.config.monitoring import Loggers
from llmft.config.recipe import Recipe
from llmft.errors import RecipeError
from llmft.training.loggers.base import Logger
from llmft.training.loggers.mlflow_logger import MlflowLogger
from llmft.training.loggers.tensorboard_logger import TensorBoardLogger
from llmft.training.loggers.wandb_logger import WandbLogger, check_login
from llmft.training.task import Metrics


def check_loggers(settings: Loggers) -> None:
    """Refuses a logger whose package or login is missing. It is called before anything loads."""
    for name in ("tensorboard", "mlflow"):
        if getattr(settings, name) and not importlib.util.find_spec(name):
            raise RecipeError(f"loggers.{name}: its package is not installed. Run: pip install 'llmft[{name}]'")
    check_login(settings.wandb)


def make_loggers(recipe: Recipe, kept_until_step: int, earlier_lines: list[Metrics]) -> list[Logger]:
    """Returns the loggers that the recipe asks for.

    `kept_until_step` is the last step of the run folder's history that belongs to this run. `earlier_lines` holds the
    metrics up to that step, and need not be filled until training starts.
    """
    settings = recipe.loggers
    loggers: list[Logger] = []
    if settings.wandb:
        loggers.append(WandbLogger(settings.wandb, recipe.written, recipe.save_folder, recipe.run_name))
    if settings.tensorboard:
        loggers.append(TensorBoardLogger(settings.tensorboard, recipe.save_folder, recipe.run_name, kept_until_step))
    if settings.mlflow:
        loggers.append(MlflowLogger(settings.mlflow, recipe.written, recipe.run_name, earlier_lines))
    return loggers

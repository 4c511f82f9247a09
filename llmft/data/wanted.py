"""Lists the data sets that a recipe asks for. An eval set inherits the keys that it leaves out from training."""

from dataclasses import dataclass, field
from typing import Any

from llmft.config.data import FORMAT_KEYS, Loader, MixSource
from llmft.config.recipe import Recipe
from llmft.data.encode.lengths import LengthRule
from llmft.errors import RecipeError
from llmft.objectives.base import RowKind


@dataclass(frozen=True)
class Wanted:
    """A data set without `mix`, or one source of a mixture."""

    key: str
    """The source's place in the recipe, as in `train_loader.dataset.mix.1`."""
    label: str
    """The name of the source's eval set."""
    settings: MixSource
    training_columns: dict[Any, str] = field(default_factory=dict)
    """The training data's `columns`, for an eval set that names none. They apply only if its rows have them."""

    @property
    def is_for_evaluation(self) -> bool:
        return self.key.startswith("eval")

    @property
    def ways_to_read(self) -> list[MixSource]:
        """The settings to try, in order. The first whose columns the rows have is used."""
        inherited = [self.training_columns]
        if "label" in self.training_columns:
            inherited.append({name: column for name, column in self.training_columns.items() if name != "label"})
        ways = [self.settings.model_copy(update={"columns": columns}) for columns in inherited if columns]
        return [*ways, self.settings]

    def length_rule(self, recipe: Recipe) -> LengthRule:
        """Returns the rule that fits this source's rows into `max_seq_len`.

        Scoring takes far less memory than training, so eval rows stay whole unless the source asks otherwise. Prompts
        for the model to answer are the exception, because they need room after them.
        """
        settings = self.settings
        is_default = settings.overlong == "auto" and not settings.max_seq_len
        keeps_rows_whole = self.is_for_evaluation and is_default and recipe.objective.rows != RowKind.PROMPT
        return LengthRule(recipe.length_limit(settings), settings.overlong, self.is_for_evaluation, keeps_rows_whole)


def training_sources(recipe: Recipe) -> list[Wanted]:
    return _sources_of(recipe.train_loader, "train_loader")


def eval_sources(recipe: Recipe) -> list[list[Wanted]]:
    """Returns a list of sources for each eval loader."""
    by_loader = []
    for index, loader in enumerate(recipe.eval_loader):
        key = f"eval_loader.{index}" if len(recipe.eval_loader) > 1 else "eval_loader"
        by_loader.append([_inherit_from_training(wanted, recipe) for wanted in _sources_of(loader, key, loader.label)])
    return by_loader


def _sources_of(loader: Loader, key: str, label: str | None = None) -> list[Wanted]:
    if not loader.dataset.mix:
        return [Wanted(f"{key}.dataset", label or "eval", loader.dataset.sources[0])]
    return [
        Wanted(f"{key}.dataset.mix.{index}", f"{label}/{source.label}" if label else str(source.label), source)
        for index, source in enumerate(loader.dataset.sources)
    ]


def _inherit_from_training(wanted: Wanted, recipe: Recipe) -> Wanted:
    """Fills in the keys that an eval set leaves out, so that its rows are formatted as the training rows are."""
    settings = wanted.settings
    training = recipe.train_loader.dataset
    if settings.weight:
        raise RecipeError(f"{wanted.key}.weight has no effect: evaluation counts each row once. Remove it.")
    names = [*FORMAT_KEYS, "overlong", "ignore_images"]
    if settings.chat is False:  # An inherited system message would bring the chat template back.
        names = [name for name in names if name not in ("system", "chat_template_kwargs")]
    inherited = {name: training.shared(name) for name in names if name not in settings.model_fields_set}
    if inherited.get("overlong", "auto") != "auto" and not settings.max_seq_len:
        inherited["max_seq_len"] = training.shared("max_seq_len")
    names_its_columns = "columns" in settings.model_fields_set or settings.preprocessing_fn
    columns = {} if names_its_columns else training.shared("columns")
    return Wanted(wanted.key, wanted.label, settings.model_copy(update=inherited), columns)

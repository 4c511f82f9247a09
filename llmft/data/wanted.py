"""The data sets that a recipe asks for, each with the keys that it has and those that it inherits."""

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
    """Its place in the recipe, as in `train_loader.dataset.mix.1`."""
    label: str
    """That of its eval set."""
    settings: MixSource
    training_columns: dict[Any, str] = field(default_factory=dict)
    """For an eval set that names none of its own. They apply if its rows have them."""

    @property
    def is_for_evaluation(self) -> bool:
        return self.key.startswith("eval")

    @property
    def ways_to_read(self) -> list[MixSource]:
        """The first whose columns the rows have is used."""
        unlabelled = {name: column for name, column in self.training_columns.items() if name != "label"}
        inherited = [self.training_columns, *[unlabelled] * (unlabelled != self.training_columns)]
        return [*(self.settings.model_copy(update={"columns": own}) for own in inherited if own), self.settings]

    def length_rule(self, recipe: Recipe) -> LengthRule:
        """Scoring takes far less memory than training, so eval rows stay whole. A prompt needs room after it."""
        settings = self.settings
        is_unasked = settings.overlong == "auto" and not settings.max_seq_len
        is_whole = self.is_for_evaluation and is_unasked and recipe.objective.rows != RowKind.PROMPT
        return LengthRule(recipe.length_limit(settings), settings.overlong, self.is_for_evaluation, is_whole)


def training_sources(recipe: Recipe) -> list[Wanted]:
    return _sources_of(recipe.train_loader, "train_loader")


def eval_sources(recipe: Recipe) -> list[list[Wanted]]:
    """For each eval loader."""
    by_loader = []
    for index, loader in enumerate(recipe.eval_loader):
        key = f"eval_loader.{index}" if len(recipe.eval_loader) > 1 else "eval_loader"
        by_loader.append([_like_training(wanted, recipe) for wanted in _sources_of(loader, key, loader.label)])
    return by_loader


def _sources_of(loader: Loader, key: str, label: str | None = None) -> list[Wanted]:
    if not loader.dataset.mix:
        return [Wanted(f"{key}.dataset", label or "eval", loader.dataset.sources[0])]
    return [
        Wanted(f"{key}.dataset.mix.{index}", f"{label}/{source.label}" if label else str(source.label), source)
        for index, source in enumerate(loader.dataset.sources)
    ]


def _like_training(wanted: Wanted, recipe: Recipe) -> Wanted:
    own, training = wanted.settings, recipe.train_loader.dataset
    if own.weight:
        raise RecipeError(f"{wanted.key}.weight has no effect: evaluation counts each row once. Remove it.")
    names = [*FORMAT_KEYS, "overlong"]
    if own.chat is False:  # a system message would bring the template back
        names = [name for name in names if name not in ("system", "chat_template_kwargs")]
    inherited = {name: training.shared(name) for name in names if name not in own.model_fields_set}
    if inherited.get("overlong", "auto") != "auto" and not own.max_seq_len:
        inherited["max_seq_len"] = training.shared("max_seq_len")
    names_its_columns = "columns" in own.model_fields_set or own.preprocessing_fn
    columns = {} if names_its_columns else training.shared("columns")
    return Wanted(wanted.key, wanted.label, own.model_copy(update=inherited), columns)

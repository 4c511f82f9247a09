"""Turns a recipe's loaders into tokenised training and eval sets.

Each source is found in the token cache or tokenised into it. Then rows are held out, and the sources are mixed.
"""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import date
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmft.config.recipe import Recipe
from llmft.data.chat.switches import misplaced_variables
from llmft.data.chat.templates import prints_date
from llmft.data.classes import classes_in, require_known_classes
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.holdout import held_out_masks
from llmft.data.images.processor import ImageProcessor
from llmft.data.mixture import Component, Mixture
from llmft.data.prompt_format import PromptFormat, of_mixture
from llmft.data.store.cache import prune_cache
from llmft.data.store.entries import Entry, EntryMaker
from llmft.data.store.example_set import ExampleSet
from llmft.data.tally import Counts
from llmft.data.wanted import Wanted, eval_sources, training_sources
from llmft.errors import DataError, RecipeError
from llmft.objectives.base import Objective, RowKind
from llmft.objectives.plugged import Plugged

OncePerNode = Callable[[Callable[[], list[Entry]]], list[Entry]]
"""Runs a function on one rank of each node, and gives its result to all ranks of that node."""


@dataclass(frozen=True)
class Data:
    train: ExampleSet
    evals: dict[str, ExampleSet]
    """The eval sets by label. The label is `eval` where the recipe gives none."""
    eval_weights: dict[str, float]
    """Each eval set's share, by label, in the eval loss that decides which checkpoint is best."""
    prompt_format: PromptFormat
    objective: Objective
    """The recipe's objective, with any settings that depend on the data."""
    label_counts: tuple[int, int] | None
    """How many training rows are labelled true, and how many false, if the objective takes such rows."""
    commits: dict[str, str]
    """The commit of each data set on the Hub, by the recipe key of its revision."""
    notices: list[str]
    processor: ImageProcessor | None
    """The model's image processor, or None if no example has an image."""


@dataclass(frozen=True)
class _Prepared:
    """A source and its entry in the token cache."""

    wanted: Wanted
    entry: Entry

    def examples(self) -> ExampleSet:
        examples = ExampleSet.open(Path(self.entry["folder"]), Counts(**self.entry["counts"]))
        return examples.select(np.arange(len(examples))[: self.wanted.settings.max_examples])

    def notices(self) -> list[str]:
        notices = list(self.entry["notices"])
        limit = self.wanted.settings.max_examples
        count = self.entry["counts"]["examples"]
        if limit and limit < count:
            notices.append(f"max_examples takes the first {limit:,} of {count:,} examples")
        return notices


def prepare_data(
    recipe: Recipe,
    tokenizer: HfTokenizer,
    day: date | None = None,
    once_per_node: OncePerNode = operator.call,
    positions: int | None = None,
    processor: ImageProcessor | None = None,
) -> Data:
    """Prepares the training and eval sets. Every rank must call this.

    Nodes need not share a disk, so each fills its own cache. `day` is for a template that prints the date: a run keeps
    its first day, so that it resumes on the same tokens. `positions` is the model's context length, and only completes
    the list of problems if the data is refused. `processor` is by default that of the recipe's model.
    """
    wanted = training_sources(recipe)
    by_eval_loader = eval_sources(recipe)
    day = _day_for(tokenizer, day)
    everything = [*wanted, *(source for sources in by_eval_loader for source in sources)]
    processor = processor or ImageProcessor.of(recipe.model, tokenizer)
    maker = EntryMaker(recipe, tokenizer, processor, day, positions)
    prepared = _prepare(everything, recipe, maker, tokenizer, once_per_node)
    sources = prepared[: len(wanted)]
    is_mixture = bool(recipe.train_loader.dataset.mix)

    parts, evals, notices = _hold_out(sources, recipe.seed, is_mixture)
    formats = [PromptFormat.from_json(source.entry["prompt_format"]) for source in sources]
    if is_mixture:
        mixture = _mixture(wanted, parts, recipe.seed)
        train = ExampleSet.mixed(parts, mixture)
        prompt_format, format_notices = of_mixture(formats, mixture.shares, recipe.train_loader.dataset)
        notices += [f"train data: {notice}" for notice in format_notices]
        weights = {source.label: float(source.weight) for source in mixture.components if source.label in evals}
    else:
        train = parts[0]
        prompt_format = formats[0]
        weights = dict.fromkeys(evals, 1.0)

    for source in prepared[len(wanted) :]:
        label = source.wanted.label
        evals[label] = source.examples()
        notices += [f"{label} data: {notice}" for notice in (*source.notices(), *_unlike_training(source, sources))]
        if source.wanted in by_eval_loader[0]:
            weights[label] = len(evals[label])
    for label, examples in evals.items():
        if seen := int(np.isin(examples.digests, train.digests).sum()):
            notices.append(f"{label} data: {seen:,} of its {len(examples):,} examples are also in the training data")
    objective, label_counts = _for_labels(recipe.objective, train)
    if objective.rows == RowKind.CLASS:
        objective = objective if getattr(objective, "labels", ()) else objective.for_classes(classes_in(train))
        require_known_classes(objective.head_labels, [train, *evals.values()])
    has_images = check_images(recipe, [train, *evals.values()], processor)
    if recipe.model.train_vision != "none" and not train.has_images.any():
        raise RecipeError(
            "model.train_vision: the training data has no images. Remove the key. To go on with text from a "
            "checkpoint that has trained its tower, export it, and name the export as the model."
        )
    return Data(
        train,
        evals,
        eval_weights={label: weight / sum(weights.values()) for label, weight in weights.items()},
        prompt_format=replace(
            prompt_format,
            has_images=bool(train.has_images.any()),
            date=str(day) if day else None,
            rows=recipe.objective.rows.name if isinstance(objective, Plugged) or objective.rows.is_judged else None,
            stop_token_ids=tuple(sorted({id_ for source in sources for id_ in source.entry["stop_token_ids"]})),
        ),
        objective=objective,
        label_counts=label_counts,
        commits={_revision_key(source.wanted): source.entry["commit"] for source in prepared if source.entry["commit"]},
        notices=notices,
        processor=processor if has_images else None,
    )


def check_images(recipe: Recipe, sets: Collection[ExampleSet], processor: ImageProcessor) -> bool:
    """Returns whether any example has images, after refusing what cannot go with them."""
    if not any(examples.has_images.any() for examples in sets):
        return False
    objective = recipe.objective
    if objective.teaching:
        raise RecipeError(f"objective.name: {objective.name} takes no images, since its teacher would not see them.")
    if objective.sampling and objective.sampling.server:
        raise RecipeError("objective.server: images are not sent to a server. Remove it, to sample in the run itself.")
    for examples in sets:
        for index in map(int, np.flatnonzero(~examples.has_images)):
            if any(processor.token_id in tokens.ids for tokens in examples[index]):
                raise DataError(
                    f"{examples.place(index)}: the row has no image, but spells out the token that stands for one. "
                    "Give it an image, or remove the token."
                )
    return True


def prepare_eval_sets(
    recipe: Recipe,
    tokenizer: HfTokenizer,
    processor: ImageProcessor,
    day: date | None,
    once_per_node: Callable[..., Any],
) -> tuple[dict[str, ExampleSet], list[str]]:
    """Returns the sets of `eval_loader` by label, and the notices about them. The training data is not read."""
    wanted = [source for sources in eval_sources(recipe) for source in sources]
    maker = EntryMaker(recipe, tokenizer, processor, _day_for(tokenizer, day), None)
    prepared = _prepare(wanted, recipe, maker, tokenizer, once_per_node)
    notices = [f"{source.wanted.label} data: {notice}" for source in prepared for notice in source.notices()]
    sets = {source.wanted.label: source.examples() for source in prepared}
    check_images(recipe, sets.values(), processor)
    if recipe.objective.rows == RowKind.CLASS:
        require_known_classes(recipe.objective.head_labels, sets.values())
    return sets, notices


def _day_for(tokenizer: HfTokenizer, day: date | None) -> date | None:
    return (day or date.today()) if prints_date(tokenizer) else None


def _revision_key(wanted: Wanted) -> str:
    return f"{wanted.key.replace('eval_loader.dataset', 'eval_loader.0.dataset')}.hf_kwargs.revision"


def _prepare(
    wanted: list[Wanted], recipe: Recipe, maker: EntryMaker, tokenizer: HfTokenizer, once_per_node: OncePerNode
) -> list[_Prepared]:
    for name in misplaced_variables(tokenizer, recipe.tokenizer.kwargs):
        raise RecipeError(
            f"tokenizer.kwargs.{name} would not reach the chat template. Give the template's variables in "
            "train_loader.dataset.chat_template_kwargs."
        )

    def fill_cache() -> list[Entry]:
        """Reads every source even after an error, so that one start reports the problems of them all."""
        entries = []
        errors: list[DataError | RecipeError] = []
        for source in wanted:
            try:
                entries.append(maker.entry(source))
            except (DataError, RecipeError) as error:
                errors.append(error)
        if errors:
            errors[0].args = ("\n".join(dict.fromkeys(map(str, errors))),)
            raise errors[0]
        prune_cache()
        return entries

    return [_Prepared(source, entry) for source, entry in zip(wanted, once_per_node(fill_cache), strict=True)]


def _hold_out(
    sources: list[_Prepared], seed: int, is_mixture: bool
) -> tuple[list[ExampleSet], dict[str, ExampleSet], list[str]]:
    """Returns what is left of each source to train on, the eval sets by label, and the notices about the sources."""
    opened = [(source.wanted, source.examples()) for source in sources]
    parts = []
    evals = {}
    notices = []
    for source, (wanted, examples), is_held_out in zip(sources, opened, held_out_masks(opened, seed), strict=True):
        source_notices = source.notices()
        parts.append(examples.select(np.flatnonzero(~is_held_out)))
        if wanted.settings.eval_fraction:
            evals[wanted.label] = examples.select(np.flatnonzero(is_held_out))
        elif is_held_out.any():
            source_notices.append(
                f"{is_held_out.sum():,} examples are left out, because another source holds out their prompts"
            )
        subject = f"train data ({wanted.label})" if is_mixture else "train data"
        notices += [f"{subject}: {notice}" for notice in source_notices]
    return parts, evals, notices


def _mixture(wanted: list[Wanted], parts: list[ExampleSet], seed: int) -> Mixture:
    components = []
    for source, examples in zip(wanted, parts, strict=True):
        settings = source.settings
        weight = Fraction(str(settings.weight or len(examples)))  # Through `str`, 0.1 is exactly a tenth.
        components.append(Component(source.label, len(examples), weight, settings.order_seed(seed), examples.runs))
    return Mixture(tuple(components))


def _for_labels(objective: Objective, train: ExampleSet) -> tuple[Objective, tuple[int, int] | None]:
    """Returns the objective as fitted to the balance of labels, and the numbers of true and of false rows."""
    if objective.rows != RowKind.LABELLED:
        return objective, None
    labels = np.array([train.values(index)["label"] for index in range(len(train))], np.int64)

    def drawn(has_label: NDArray[np.int64]) -> float:
        return float(train.mixture.expected_by_source(has_label).sum() if train.mixture else has_label.sum())

    true_count = int(labels.sum())
    return objective.for_labels(drawn(labels), drawn(1 - labels)), (true_count, len(labels) - true_count)


def _unlike_training(source: _Prepared, trained: list[_Prepared]) -> list[str]:
    """Returns a notice if an eval set has a prompt format that no training source has."""
    kind = source.entry["prompt_format"]["kind"]
    training_kinds = dict.fromkeys(other.entry["prompt_format"]["kind"] for other in trained)
    if kind in training_kinds:
        return []
    return [f"its rows are formatted as {kind}, but the training rows as {' and '.join(training_kinds)}"]

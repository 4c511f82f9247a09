"""From a recipe's loaders to tokenised examples."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from fractions import Fraction
from pathlib import Path

import numpy as np

from llmft.config.data import Loader, MixSource
from llmft.config.recipe import Recipe
from llmft.data.cache import prune_cache
from llmft.data.chat.switches import misplaced_variables
from llmft.data.chat.templates import prints_date
from llmft.data.entries import Entry, EntryMaker
from llmft.data.mixture import Component, Mixture
from llmft.data.prompt_format import PromptFormat, of_mixture
from llmft.data.store import ExampleSet
from llmft.data.tally import Counts
from llmft.data.tokenizer import HfTokenizer
from llmft.errors import DataError, RecipeError
from llmft.objectives.plugged import Plugged

OncePerNode = Callable[[Callable[[], list[Entry]]], list[Entry]]
"""Runs a function on one rank of each node, and gives its result to all ranks of that node."""


@dataclass(frozen=True)
class Data:
    train: ExampleSet
    evals: dict[str, ExampleSet]
    """By label, which is `eval` where the recipe gives none."""
    stop_token_ids: list[int]
    """The tokens that end answers in the training data."""
    prompt_format: PromptFormat
    """For `encode_prompt`."""
    notices: list[str]
    changes: list[str] = field(default_factory=list)
    """Each way in which the first release misread this training data, with the first place. See `Change`."""


@dataclass(frozen=True)
class _Wanted:
    """A data set without `mix`, or one source of a mixture."""

    key: str
    """Its place in the recipe."""
    label: str
    """That of its eval set."""
    settings: MixSource


@dataclass(frozen=True)
class _Prepared:
    wanted: _Wanted
    entry: Entry

    def examples(self) -> ExampleSet:
        examples = ExampleSet.open(Path(self.entry["folder"]), Counts(**self.entry["counts"]))
        return examples.select(np.arange(len(examples))[: self.wanted.settings.max_examples])

    def notices(self) -> list[str]:
        limit, count = self.wanted.settings.max_examples, self.entry["counts"]["examples"]
        limited = [f"max_examples takes the first {limit:,} of {count:,} examples"] if limit and limit < count else []
        return [*self.entry["notices"], *limited]


def prepare_data(
    recipe: Recipe, tokenizer: HfTokenizer, day: date | None = None, once_per_node: OncePerNode = operator.call
) -> Data:
    """In a job of several ranks, all must call this. Nodes need not share a disk, so each fills its own cache.

    `day` is for a template that prints the date. A run keeps its first day, so that it resumes on the same tokens.
    """
    day = (day or date.today()) if prints_date(tokenizer) else None
    wanted = _sources_of(recipe.train_loader, "train_loader")
    prepared = _prepare([*wanted, *_eval_sources(recipe)], recipe, tokenizer, day, once_per_node)
    sources, eval_sources = prepared[: len(wanted)], prepared[len(wanted) :]
    is_mixture = bool(recipe.train_loader.dataset.mix)

    notices = [
        f"tokenizer.kwargs.{name} does not reach the chat template, and has no effect. Give the template's variables "
        "in train_loader.dataset.chat_template_kwargs"
        for name in misplaced_variables(tokenizer, recipe.tokenizer.kwargs)
    ]
    parts, evals = [], {}
    for source in sources:
        examples, settings, about = source.examples(), source.wanted.settings, source.notices()
        is_plain = source.entry["prompt_format"]["kind"] == "plain"
        if is_plain and tokenizer.chat_template and "chat" not in settings.model_fields_set:
            about.append(
                "each response directly follows its prompt, without the tokenizer's chat template. For a chat "
                f"model, set {source.wanted.key}.chat: true; to keep it so, set it to false"
            )
        if settings.eval_fraction:
            examples, evals[source.wanted.label] = _hold_out(examples, source.wanted, recipe.seed)
        parts.append(examples)
        notices += [f"train data{f' ({settings.label})' if is_mixture else ''}: {notice}" for notice in about]
    formats = [source.entry["prompt_format"] for source in sources]
    train, prompt_format = parts[0], formats[0]
    if is_mixture:
        mixture = _mixture(wanted, parts, recipe.seed)
        train = ExampleSet.mixed(parts, mixture)
        prompt_format, about = of_mixture(formats, mixture.shares, recipe.train_loader.dataset)
        notices += [f"train data: {notice}" for notice in about]

    for source in eval_sources:
        if (label := source.wanted.label) in evals:
            raise RecipeError(
                f"{source.wanted.key}: a source of train_loader is held out as '{label}' too. Rename one."
            )
        evals[label] = source.examples()
        notices += [f"{label} data: {notice}" for notice in (*source.notices(), *_unlike_training(source, sources))]
    for label, examples in evals.items():
        if seen := int(np.isin(examples.digests, train.digests).sum()):
            notices.append(f"{label} data: {seen:,} of its {len(examples):,} examples are also in the training data")
    return Data(
        train,
        evals,
        stop_token_ids=sorted({id_ for source in sources for id_ in source.entry["stop_token_ids"]}),
        prompt_format=prompt_format | ({"date": str(day)} if day else {}) | _kind_of_row(recipe),
        notices=notices,
        changes=[change for source in sources for change in source.entry["changes"]],
    )


def prepare_eval_sets(recipe: Recipe, tokenizer: HfTokenizer) -> dict[str, ExampleSet]:
    """As in `prepare_data`, but of the training data, only sources that an eval set is held out of are read."""
    day = date.today() if prints_date(tokenizer) else None
    held = [wanted for wanted in _sources_of(recipe.train_loader, "train_loader") if wanted.settings.eval_fraction]
    evals = {}
    for source in _prepare([*held, *_eval_sources(recipe)], recipe, tokenizer, day, operator.call):
        examples = source.examples()
        is_held_out = source.wanted in held
        evals[source.wanted.label] = _hold_out(examples, source.wanted, recipe.seed)[1] if is_held_out else examples
    return evals


def _kind_of_row(recipe: Recipe) -> dict[str, str]:
    """Only a plug-in's code knows which it takes, and whoever reads the checkpoint must not import that."""
    return {"rows": recipe.objective.rows.name} if isinstance(recipe.objective, Plugged) else {}


def _sources_of(loader: Loader, key: str, label: str | None = None) -> list[_Wanted]:
    if not loader.dataset.mix:
        return [_Wanted(f"{key}.dataset", label or "eval", *loader.dataset.sources)]
    return [
        _Wanted(f"{key}.dataset.mix.{index}", f"{label}/{source.label}" if label else str(source.label), source)
        for index, source in enumerate(loader.dataset.sources)
    ]


def _eval_sources(recipe: Recipe) -> list[_Wanted]:
    found = []
    for index, loader in enumerate(recipe.eval_loader):
        key = f"eval_loader.{index}" if len(recipe.eval_loader) > 1 else "eval_loader"
        found += _sources_of(loader, key, loader.label)
    for wanted in found:
        if wanted.settings.weight:
            raise RecipeError(f"{wanted.key}.weight has no effect: evaluation counts each row once. Remove it.")
    return found


def _prepare(
    wanted: list[_Wanted], recipe: Recipe, tokenizer: HfTokenizer, day: date | None, once_per_node: OncePerNode
) -> list[_Prepared]:
    def fill_cache() -> list[Entry]:
        maker = EntryMaker(recipe, tokenizer, day)
        entries = [maker.entry(source.settings, source.key) for source in wanted]
        prune_cache()
        return entries

    return [_Prepared(source, entry) for source, entry in zip(wanted, once_per_node(fill_cache), strict=True)]


def _hold_out(examples: ExampleSet, wanted: _Wanted, seed: int) -> tuple[ExampleSet, ExampleSet]:
    """A split document is held out whole, unless it is the only one."""
    rows = examples.row_numbers if examples.row_numbers[-1] else np.arange(len(examples))
    total = int(rows[-1]) + 1
    count = max(round(wanted.settings.eval_fraction * total), 1)
    if count >= total:
        raise DataError(
            f"{wanted.key}.eval_fraction: holding out {count} of {total} rows leaves none to train on. Lower it, or "
            "add rows."
        )
    # The raw stream is stable across NumPy's versions. The jump keeps it apart from the one that orders epoch 0.
    order = np.argsort(np.random.PCG64(seed).jumped().random_raw(total), kind="stable")
    is_held_out = np.isin(rows, order[:count])
    return examples.select(np.flatnonzero(~is_held_out)), examples.select(np.flatnonzero(is_held_out))


def _mixture(wanted: list[_Wanted], parts: list[ExampleSet], seed: int) -> Mixture:
    components = []
    for source, examples in zip(wanted, parts, strict=True):
        settings = source.settings
        weight = Fraction(str(settings.weight or len(examples)))  # through text, so that 0.1 is exactly a tenth
        components.append(Component(source.label, len(examples), weight, settings.order_seed(seed)))
    return Mixture(tuple(components))


def _unlike_training(source: _Prepared, trained: list[_Prepared]) -> list[str]:
    """Notices for an eval set that is formatted as no training data is."""
    own, formats = source.entry["prompt_format"], [other.entry["prompt_format"] for other in trained]
    alike = [other for other in formats if other["kind"] == own["kind"]]
    if not alike:
        kinds = " and ".join(dict.fromkeys(other["kind"] for other in formats))
        return [f"its rows are formatted as {own['kind']}, but the training rows as {kinds}"]
    return [
        f"train_loader.dataset.{name} does not apply here; set {source.wanted.key}.{name}"
        for name in ("system", "chat_template_kwargs")
        if not own.get(name) and all(other.get(name) for other in alike)
    ]

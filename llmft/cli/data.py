"""`llmft data`: prints the tokenised examples that the model will be trained on, as a report or as JSON Lines."""

import json
import os
import sys
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from llmft.builder.start import preview_start
from llmft.config.recipe import Recipe
from llmft.data import showing
from llmft.data.encode.tokenizer import HfTokenizer, load_tokenizer
from llmft.data.order import StepOrder
from llmft.data.preparation import Data, prepare_data
from llmft.data.shares import describe_labels, describe_shares
from llmft.data.showing import Piece
from llmft.data.store.example_set import ExampleSet
from llmft.io import console
from llmft.types.examples import Image, Sequences

_SIDES = ("chosen", "rejected")
_NO_TARGET = -100
_SHOWN_CHARACTERS = 600
_BAR_WIDTH = 40
_DATA_KEYS: dict[str, Any] = {
    **dict.fromkeys(["train_loader", "eval_loader", "tokenizer", "max_seq_len", "seed", "max_duration"], True),
    **dict.fromkeys(["global_train_batch_size", "train_subset_num_batches", "load_path"], True),
    "objective": {"name"},
    "model": {"pretrained_lora_id_or_path"},
}
"""The keys that an adapter may override and that the report depends on. Adapters that agree on them share a report."""


def show_data(recipe: Recipe, as_json: bool) -> None:
    for notice in recipe.notices:
        console.notice(notice)
    if not recipe.adapter_recipes:
        _show(recipe, as_json)
    first_with_data: dict[object, str] = {}
    for name, adapter_recipe in recipe.adapter_recipes.items():
        if not as_json:
            first = first_with_data.setdefault(adapter_recipe.model_dump_json(include=_DATA_KEYS), name)
            if first != name:
                console.say(f"=== Adapter {name} has the data and the steps of {first}")
                continue
            console.say(f"=== Adapter {name}")
        with console.about(name):
            _show(adapter_recipe, as_json, {"adapter": name})


def _show(recipe: Recipe, as_json: bool, extra_columns: dict[str, str] | None = None) -> None:
    recipe, saved_files = preview_start(recipe)
    tokenizer = load_tokenizer(recipe, saved_files).tokenizer
    data = prepare_data(recipe, tokenizer)
    for notice in data.notices:
        console.notice(notice)
    if not console.is_first_rank():
        return
    try:
        if as_json:
            _print_json(data.train, extra_columns or {}, recipe.objective.rows.is_judged)
        else:
            _print_report(recipe, tokenizer, data)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Without the redirection, Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_json(examples: ExampleSet, extra_columns: dict[str, str], is_judged: bool) -> None:
    print(f"train: {examples.summary()}", file=sys.stderr)
    for index in range(len(examples)):
        sides = [
            {"input_ids": tokens.ids.tolist(), "labels": np.where(tokens.is_target, tokens.ids, _NO_TARGET).tolist()}
            for tokens in examples[index]
        ]
        if is_judged:  # the last token is only a placeholder
            label = {key: value for key, value in examples.values(index).items() if key == "label"}
            sides = [{"input_ids": side["input_ids"][:-1], **label} for side in sides]
        for side, tokens in zip(sides, examples[index], strict=True):
            if tokens.images:
                side["images"] = [_described(image) for image in tokens.images]
        columns = sides[0] if len(sides) == 1 else dict(zip(_SIDES, sides, strict=True))
        print(json.dumps(extra_columns | columns))


def _described(image: Image) -> dict[str, Any]:
    path = image.source if isinstance(image.source, str) else None
    return {"path": path, "digest": image.digest, "size": image.size, "start": image.start, "stop": image.stop}


def _print_report(recipe: Recipe, tokenizer: HfTokenizer, data: Data) -> None:
    screen = Console(soft_wrap=True, markup=False, emoji=False, highlight=False)

    def show(line: str | Text = "") -> None:
        if screen.is_terminal:
            screen.print(_encodable(line) if isinstance(line, str) else line)
        else:
            print(_encodable(str(line)))

    train = data.train
    show("The model learns the text between [[ and ]].")
    for index, title in showing.shown_examples(train).items():
        sides = showing.learned_pieces(tokenizer, train, index, recipe.objective.rows.is_judged)
        for line in _example_lines(train[index], sides, console.printable(title)):
            show(line)
    show()
    show("\n".join(_histogram(train, recipe.length_limit_of(recipe.train_loader))))
    show()
    order = StepOrder.of(recipe, train.lengths, train.mixture, train.runs)
    steps = order.steps_in(recipe.max_duration)
    show(console.printable(f"train: {train.summary()}"))
    if labels := describe_labels(data):
        show(f"  labels: {labels}")
    for label, share in describe_shares(train, order, steps).items():
        show(console.printable(f"  {label}: {share}"))
    for label, examples in data.evals.items():
        # The prefix tells an eval set from the mixture's source that has the same label.
        name = f"eval {label}" if train.mixture and label != "eval" else label
        show(console.printable(f"{name}: {examples.summary()}"))
    show(
        f"steps: {steps:,} for {recipe.max_duration} "
        f"({order.steps_per_epoch:,} an epoch, of up to {order.step_size:,} examples each)"
    )


def _example_lines(example: Sequences, sides: list[list[Piece]], title: str) -> list[Text]:
    lines = []
    for side, tokens, pieces in zip(_SIDES, example, sides, strict=False):
        name = f"{title}, {side}" if len(example) == 2 else title
        heading = f"--- {name}: {len(tokens.ids):,} tokens, {console.counted(int(tokens.is_target.sum()), 'target')}"
        text = Text()
        for piece, is_target in pieces:
            shown = _encodable(console.printable(showing.shortened(piece, _SHOWN_CHARACTERS)))
            text.append(f"[[{shown}]]" if is_target else shown, style="bold green" if is_target else None)
        lines += [Text(), Text(heading, style="bold"), text]
    return lines


def _histogram(examples: ExampleSet, max_seq_len: int | None) -> list[str]:
    lengths = examples.sequence_lengths
    lines = [
        f"Length in tokens: shortest {lengths.min():,}, median {np.median(lengths):,.0f}, longest {lengths.max():,}"
        + (f" (max_seq_len {max_seq_len:,})" if max_seq_len else "")
    ]
    bins = showing.length_bins(examples)
    most = max(count for _, _, count in bins)
    for low, high, count in bins:
        bar = "#" * int(np.ceil(count / most * _BAR_WIDTH))
        lines.append(f"{low:>8,} to {high:<8,}{bar:<{_BAR_WIDTH}} {count:,}")
    return lines


def _encodable(text: str) -> str:
    """Escapes the characters that standard output's encoding cannot print."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)

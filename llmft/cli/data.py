"""`llmft data`: prints the tokenised examples that the model will be trained on, as a report or as JSON Lines."""

import json
import os
import sys
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from llmft.builder.start import preview_start
from llmft.config.recipe import Recipe
from llmft.data.encode.tokenizer import HfTokenizer, load_tokenizer
from llmft.data.images.marks import as_text
from llmft.data.order import StepOrder
from llmft.data.preparation import Data, prepare_data
from llmft.data.shares import describe_labels, describe_shares
from llmft.data.store.example_set import ExampleSet
from llmft.io import console
from llmft.types.examples import Image, Sequences, Tokens

_SIDES = ("chosen", "rejected")
_NO_TARGET = -100
_SHOWN_CHARACTERS = 600
_CONTEXT_TOKENS = 8
_HISTOGRAM_BINS = 10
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
            _print_json(data.train, extra_columns or {})
        else:
            _print_report(recipe, tokenizer, data)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Without the redirection, Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_json(examples: ExampleSet, extra_columns: dict[str, str]) -> None:
    print(f"train: {examples.summary()}", file=sys.stderr)
    for index in range(len(examples)):
        sides = [
            {"input_ids": tokens.ids.tolist(), "labels": np.where(tokens.is_target, tokens.ids, _NO_TARGET).tolist()}
            for tokens in examples[index]
        ]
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
    for index, title in _shown_examples(train).items():
        for line in _example_lines(tokenizer, train[index], title):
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


def _shown_examples(train: ExampleSet) -> dict[int, str]:
    """Returns titles by example index: the first, middle and last example, or the first of each source of a mixture."""
    if not train.mixture:
        return {index: f"Example {index + 1:,} of {len(train):,}" for index in (0, len(train) // 2, len(train) - 1)}
    return {
        int(start): console.printable(f"Example 1 of {source.size:,} in {source.label}")
        for start, source in zip(train.mixture.starts[:-1], train.mixture.components, strict=True)
    }


def _example_lines(tokenizer: HfTokenizer, example: Sequences, title: str) -> list[Text]:
    lines = []
    for side, tokens in zip(_SIDES, example, strict=False):
        name = f"{title}, {side}" if len(example) == 2 else title
        heading = f"--- {name}: {len(tokens.ids):,} tokens, {int(tokens.is_target.sum()):,} targets"
        lines += [Text(), Text(heading, style="bold"), _highlighted(tokenizer, tokens)]
    return lines


def _highlighted(tokenizer: HfTokenizer, tokens: Tokens) -> Text:
    """Decodes a sequence, with each run of targets between [[ and ]]."""
    text = Text()
    end = 0
    for is_target, run in groupby(tokens.is_target):
        start = end
        end = start + len(list(run))
        # Decoded alone, a run would lose the space that SentencePiece puts on its first token. So it is decoded
        # together with a few earlier tokens, whose text is then cut off.
        context_start = max(start - _CONTEXT_TOKENS, 0)
        with_context = tokens.ids[context_start:end].tolist()
        images = [image.moved(-context_start) for image in tokens.images if image.start >= start]
        before = tokenizer.decode(with_context[: start - end], clean_up_tokenization_spaces=False)
        decoded = as_text(tokenizer, with_context, images, clean_up_tokenization_spaces=False)
        piece = decoded[len(before) :] if decoded.startswith(before) else tokenizer.decode(tokens.ids[start:end])
        if len(piece) > _SHOWN_CHARACTERS + 100:
            half = _SHOWN_CHARACTERS // 2
            piece = f"{piece[:half]} (... {len(piece) - 2 * half:,} characters not shown ...) {piece[-half:]}"
        piece = _encodable(console.printable(piece))
        text.append(f"[[{piece}]]" if is_target else piece, style="bold green" if is_target else None)
    return text


def _histogram(examples: ExampleSet, max_seq_len: int | None) -> list[str]:
    lengths = examples.sequence_lengths.ravel()
    shortest = int(lengths.min())
    longest = int(lengths.max())
    width = (longest - shortest) // _HISTOGRAM_BINS + 1
    counts = np.bincount((lengths - shortest) // width)
    lines = [
        f"Length in tokens: shortest {shortest:,}, median {np.median(lengths):,.0f}, longest {longest:,}"
        + (f" (max_seq_len {max_seq_len:,})" if max_seq_len else "")
    ]
    for index, count in enumerate(counts):
        low = shortest + index * width
        bar = "#" * int(np.ceil(count / counts.max() * _BAR_WIDTH))
        lines.append(f"{low:>8,} to {min(low + width - 1, longest):<8,}{bar:<{_BAR_WIDTH}} {count:,}")
    return lines


def _encodable(text: str) -> str:
    """Escapes the characters that standard output's encoding cannot print."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)

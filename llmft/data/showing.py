"""Turns tokenised examples back into what people can read, for `llmft data`, `llmft eval` and `llmft report`."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.images.marks import as_text
from llmft.data.store.example_set import ExampleSet
from llmft.types.examples import Tokens

_CONTEXT_TOKENS = 8
_HISTOGRAM_BINS = 10


class Piece(NamedTuple):
    text: str
    is_target: bool


def shown_examples(train: ExampleSet) -> dict[int, str]:
    """Returns titles by example index: the first, middle and last example, or the first of each source of a mixture."""
    if not train.mixture:
        return {index: f"Example {index + 1:,} of {len(train):,}" for index in (0, len(train) // 2, len(train) - 1)}
    return {
        int(start): f"Example 1 of {source.size:,} in {source.label}"
        for start, source in zip(train.mixture.starts[:-1], train.mixture.components, strict=True)
    }


def pieces_of(tokenizer: HfTokenizer, tokens: Tokens) -> list[Piece]:
    """Decodes a sequence, with a piece for each run of targets and for each run between them."""
    pieces = []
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
        text = decoded[len(before) :] if decoded.startswith(before) else tokenizer.decode(tokens.ids[start:end])
        pieces.append(Piece(text, bool(is_target)))
    return pieces


def learned_pieces(tokenizer: HfTokenizer, examples: ExampleSet, index: int, is_judged: bool) -> list[list[Piece]]:
    """Returns the pieces of each of an example's sequences. A judged text's target is its class, or its rank."""
    sides = [pieces_of(tokenizer, tokens) for tokens in examples[index]]
    if not is_judged:
        return sides
    targets = ["scores higher", "scores lower"] if len(sides) == 2 else [examples.values(index)["label"]]
    return [[text, Piece(" ", False), Piece(target, True)] for (text, _), target in zip(sides, targets, strict=True)]


def shortened(text: str, most: int) -> str:
    """Leaves out the middle of a text that has well over `most` characters."""
    half = most // 2
    if len(text) <= most + 100:
        return text
    return f"{text[:half]} (... {len(text) - 2 * half:,} characters not shown ...) {text[-half:]}"


def length_bins(examples: ExampleSet) -> list[tuple[int, int, int]]:
    """Returns a histogram of the sequences' lengths: each bin's shortest and longest length, and its count."""
    lengths = examples.sequence_lengths.ravel()
    shortest = int(lengths.min())
    longest = int(lengths.max())
    width = (longest - shortest) // _HISTOGRAM_BINS + 1
    counts = np.bincount((lengths - shortest) // width).tolist()
    lows = range(shortest, longest + 1, width)
    return [(low, min(low + width - 1, longest), count) for low, count in zip(lows, counts, strict=True)]


def last_answer(sequence: Tokens) -> tuple[list[int], list[int]]:
    """Returns the tokens before the last run of targets, and the tokens of that run."""
    stop = int(np.flatnonzero(sequence.is_target)[-1]) + 1
    start = int(np.flatnonzero(~sequence.is_target[:stop])[-1]) + 1
    return sequence.ids[:start].tolist(), sequence.ids[start:stop].tolist()

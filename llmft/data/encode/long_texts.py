"""Tokenises texts of any length in little memory.

A tokenizer needs hundreds of bytes for each character that it is given at once. So a long text goes through it in
windows that overlap, and these are joined where both give the same tokens, far from the edge of either:

    window 1   a b c d e f g h i?
    window 2           e?f g h i j k l
    joined     a b c d e f g h i j k l
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmft.data.encode.tokenizer import HfTokenizer

WINDOW = 100_000
"""In characters."""
_OVERLAP = 3_000


class Encoded(NamedTuple):
    ids: NDArray[np.int32]
    offsets: Any
    """Each token's start and end in the text, if they were asked for and the tokenizer knows them. Otherwise None."""


def encode_texts(tokenizer: HfTokenizer, texts: list[str], with_offsets: bool = False) -> list[Encoded]:
    """Without the special tokens that the tokenizer would add."""
    is_fast = tokenizer.is_fast
    long = {at: _in_windows(tokenizer, text) for at, text in enumerate(texts) if is_fast and len(text) > WINDOW}
    if not texts:
        return []
    batch = _tokenize(tokenizer, ["" if long.get(at) else text for at, text in enumerate(texts)])
    return [
        long.get(at)
        or Encoded(np.array(ids, np.int32), batch.encodings[at].offsets if with_offsets and is_fast else None)
        for at, ids in enumerate(batch["input_ids"])
    ]


def _tokenize(tokenizer: HfTokenizer, texts: list[str]) -> Any:
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)


def _in_windows(tokenizer: HfTokenizer, text: str) -> Encoded | None:
    """None if two windows disagree, as they may inside one endless word. The text is then tokenised whole."""

    def window(start: int) -> NDArray[np.int32]:
        """A row for each token: its id, start and end."""
        (encoding,) = _tokenize(tokenizer, [text[start : start + WINDOW]]).encodings
        return np.column_stack([encoding.ids, np.reshape(encoding.offsets, (-1, 2)) + start]).astype(np.int32)

    parts, tokens, end = [], window(0), WINDOW
    while end < len(text):
        middle = [end - 2 * _OVERLAP // 3, end - _OVERLAP // 3]
        # Starting where a token starts keeps both windows in step inside a run such as `=====`.
        last_before_overlap = np.searchsorted(tokens[:, 1], end - _OVERLAP) - 1
        if last_before_overlap < 1:
            return None
        start = int(tokens[last_before_overlap, 1])
        following = window(start)
        own, other = (slice(*np.searchsorted(rows[:, 1], middle)) for rows in (tokens, following))
        if not len(tokens[own]) or not np.array_equal(tokens[own], following[other]):
            return None
        parts.append(tokens[: own.start])
        tokens, end = following[other.start :], start + WINDOW
    joined = np.concatenate([*parts, tokens])
    return Encoded(joined[:, 0], joined[:, 1:])

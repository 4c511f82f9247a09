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
"""The size of a window, in characters."""
_OVERLAP = 3_000


class Encoded(NamedTuple):
    ids: NDArray[np.int32]
    offsets: Any
    """Each token's start and end in the text, if they were asked for and the tokenizer knows them. Otherwise None."""


def encode_texts(tokenizer: HfTokenizer, texts: list[str], with_offsets: bool = False) -> list[Encoded]:
    """Tokenises the texts, without the special tokens that the tokenizer would add."""
    is_fast = tokenizer.is_fast
    if not texts:
        return []
    windowed = [_in_windows(tokenizer, text) if is_fast and len(text) > WINDOW else None for text in texts]
    batch = _tokenize(tokenizer, ["" if windowed[at] else text for at, text in enumerate(texts)])
    encoded = []
    for at, ids in enumerate(batch["input_ids"]):
        offsets = batch.encodings[at].offsets if with_offsets and is_fast else None
        encoded.append(windowed[at] or Encoded(np.array(ids, np.int32), offsets))
    return encoded


def _tokenize(tokenizer: HfTokenizer, texts: list[str]) -> Any:
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)


def _in_windows(tokenizer: HfTokenizer, text: str) -> Encoded | None:
    """Returns None if two windows disagree, as they may inside one endless word. The text is then tokenised whole."""

    def window(start: int) -> NDArray[np.int32]:
        """Returns a row for each token: its id, start and end."""
        (encoding,) = _tokenize(tokenizer, [text[start : start + WINDOW]]).encodings
        return np.column_stack([encoding.ids, np.reshape(encoding.offsets, (-1, 2)) + start]).astype(np.int32)

    parts = []
    tokens = window(0)
    end = WINDOW
    while end < len(text):
        middle = [end - 2 * _OVERLAP // 3, end - _OVERLAP // 3]
        # Starting where a token starts keeps both windows in step inside a run such as `=====`.
        last_before_overlap = np.searchsorted(tokens[:, 1], end - _OVERLAP) - 1
        if last_before_overlap < 1:
            return None
        start = int(tokens[last_before_overlap, 1])
        following = window(start)
        # Both windows must have the same tokens in the middle third of their overlap.
        in_current = slice(*np.searchsorted(tokens[:, 1], middle))
        in_following = slice(*np.searchsorted(following[:, 1], middle))
        if not len(tokens[in_current]) or not np.array_equal(tokens[in_current], following[in_following]):
            return None
        parts.append(tokens[: in_current.start])
        tokens = following[in_following.start :]
        end = start + WINDOW
    joined = np.concatenate([*parts, tokens])
    return Encoded(joined[:, 0], joined[:, 1:])

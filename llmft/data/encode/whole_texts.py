"""Tokenises what a classifier or a reward model judges, exactly as a user of its export would.

A text goes through `tokenizer(text)`, and a conversation through `apply_chat_template`. transformers reads the head's
output at the last token that is not padding, so any such tokens at the end are left off here.
"""

from collections.abc import Sequence
from datetime import date
from functools import cached_property

import numpy as np

from llmft.data.chat.messages import Conversation
from llmft.data.chat.renderer import ChatRenderer
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.readers.rows import BadRow
from llmft.data.rows.samples import Completion, Sample
from llmft.types.examples import Tokens


def padding_id(tokenizer: HfTokenizer) -> int:
    """The token with which an export pads. Many causal models have none of their own."""
    return int(tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id)


def to_be_judged(ids: Sequence[int]) -> Tokens:
    """Appends a placeholder as the only target, so that the head runs at the text's last token."""
    return Tokens(np.array([*ids, ids[-1]], np.int32), np.arange(len(ids) + 1) == len(ids))


class WholeTexts:
    def __init__(self, tokenizer: HfTokenizer, day: date | None) -> None:
        self._tokenizer = tokenizer
        self._day = day

    def ids(self, sample: Sample) -> list[int]:
        """Returns the sample's tokens, without padding at the end. Raises `BadRow` if the template refuses it."""
        if isinstance(sample, Conversation):
            text = self._renderer.template_for(sample).render(sample.messages, sample.tools)
        else:
            text = sample.prompt + sample.response if isinstance(sample, Completion) else sample.text
        encoded = self._tokenizer(text, add_special_tokens=not isinstance(sample, Conversation), verbose=False)
        return self.without_padding(encoded["input_ids"])

    def without_padding(self, ids: list[int]) -> list[int]:
        places = np.flatnonzero(np.array(ids) != padding_id(self._tokenizer))
        if not len(places):
            raise BadRow("the text has no token but the one that pads, so there is nothing to judge.")
        return ids[: places[-1] + 1]

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer, self._day, {})

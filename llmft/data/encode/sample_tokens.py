"""Tokenises samples a batch at a time, and finds their answers among the tokens."""

import bisect
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llmft.data.chat.masks import Answer, Rendered
from llmft.data.chat.templates import shared_length
from llmft.data.encode.long_texts import WINDOW, encode_texts
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.prompt_format import encode_plain
from llmft.data.rows.samples import Completion, Document

RenderedSample = Rendered | Completion | Document
"""A sample as the text that the tokenizer gets."""

_Ids = NDArray[np.int32]
_ANCHORS = ("\n", "\ue000", "0", ".")
"""Characters that seldom share a token with what follows them."""


class Span(NamedTuple):
    """An answer's place among the tokens, as `ids[start:end]`."""

    start: int
    end: int
    is_learned: bool


class Tokenized(NamedTuple):
    ids: _Ids
    answers: list[Span]


class SampleTokenizer:
    def __init__(self, tokenizer: HfTokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos = int(tokenizer.eos_token_id)

    def tokenize(self, samples: list[RenderedSample]) -> Iterator[Tokenized]:
        """Tokenises the samples of each kind together, and yields the results in the order of `samples`."""
        by_kind = {
            Rendered: self._chats([sample for sample in samples if isinstance(sample, Rendered)]),
            Completion: self._completions([sample for sample in samples if isinstance(sample, Completion)]),
            Document: self._documents([sample for sample in samples if isinstance(sample, Document)]),
        }
        return (next(by_kind[type(sample)]) for sample in samples)

    def _chats(self, samples: list[Rendered]) -> Iterator[Tokenized]:
        encoded = encode_texts(self._tokenizer, [sample.text for sample in samples], with_offsets=True)
        for sample, (ids, offsets) in zip(samples, encoded, strict=True):
            spans = []
            shares_a_token = False
            for answer in sample.answers:
                if offsets is None:
                    span, joined_text = self._span_without_offsets(ids.tolist(), sample.text, answer)
                else:
                    span, joined_text = self._span(ids, offsets, sample.text, answer)
                spans.append(span)
                shares_a_token |= answer.is_learned and bool(joined_text)
            yield self._in_parts(sample) if shares_a_token else Tokenized(ids, spans)

    def _in_parts(self, sample: Rendered) -> Tokenized:
        """Tokenises prompts and answers separately, for a conversation in which they would share a token.

        At inference a prompt is tokenised alone, so the answer must follow those very ids.
        """
        answer_edges = [edge for answer in sample.answers for edge in (answer.start, answer.end)]
        edges = sorted({0, len(sample.text), *answer_edges})
        first, *later = (sample.text[start:end] for start, end in pairwise(edges))
        parts = [*self._encode([first]), *self._encode_continuations(later)]
        token_at = dict(zip(edges, accumulate(map(len, parts), initial=0), strict=True))
        spans = [Span(token_at[answer.start], token_at[answer.end], answer.is_learned) for answer in sample.answers]
        return Tokenized(np.concatenate(parts), spans)

    def _span(self, ids: _Ids, offsets: Any, text: str, answer: Answer) -> tuple[Span, str]:
        """Returns the answer's tokens, and any text of the prompt that lies in the first of them."""
        # A token that straddles an edge of the answer holds part of it, and so belongs to it.
        start = bisect.bisect_right(offsets, answer.start, key=lambda offset: offset[1])
        end = bisect.bisect_left(offsets, answer.end, key=lambda offset: offset[0])
        # The exception is a control token of the prompt that only absorbed the answer's leading space.
        if start < end and ids[start] in self._control_ids and text[offsets[start][0] : answer.start].strip():
            start += 1
        joined_text = text[offsets[start - 1][1] : answer.start] if start else ""
        return Span(start, end, answer.is_learned), joined_text

    def _span_without_offsets(self, ids: list[int], text: str, answer: Answer) -> tuple[Span, str]:
        """Finds the answer's tokens by tokenising prefixes, since a slow tokenizer has no offsets."""
        before, through = (found.tolist() for found in self._encode([text[: answer.start], text[: answer.end]]))
        start = shared_length(before, ids)
        shared = shared_length(through, ids)
        ends_inside_a_token = shared < len(through)
        span = Span(start, shared + 1 if ends_inside_a_token else shared, answer.is_learned)
        return span, self._tokenizer.decode(before[start:])

    def _completions(self, samples: list[Completion]) -> Iterator[Tokenized]:
        prompts = self._encode_starts([sample.prompt for sample in samples])
        responses = [sample.response for sample in samples]
        for text, prompt, response in zip(responses, prompts, self._encode_continuations(responses), strict=True):
            ids = self._with_eos(np.concatenate([prompt, response]), text)
            yield Tokenized(ids, [Span(len(prompt), len(ids), is_learned=True)])

    def _documents(self, samples: list[Document]) -> Iterator[Tokenized]:
        texts = [sample.text for sample in samples]
        for ids in map(self._with_eos, self._encode_starts(texts), texts):
            yield Tokenized(ids, [Span(0, len(ids), is_learned=True)])

    def _encode(self, texts: list[str]) -> list[_Ids]:
        return [encoded.ids for encoded in encode_texts(self._tokenizer, texts)]

    def _encode_starts(self, texts: list[str]) -> list[_Ids]:
        """Tokenises texts that start a sequence, as `encode_plain` does.

        A long text is tokenised in windows, so only its head goes through `encode_plain`, to get its BOS.
        """
        heads = [text if len(text) <= WINDOW else text[:100] for text in texts]
        encoded = [np.array(ids, np.int32) for ids in encode_plain(self._tokenizer, heads)]
        for at, text in enumerate(texts):
            if len(text) > WINDOW:
                head, whole = self._encode([heads[at], text])
                encoded[at] = np.concatenate([encoded[at][: max(len(encoded[at]) - len(head), 0)], whole])
        return encoded

    @cached_property
    def _adds_a_space(self) -> bool:
        """Whether the tokenizer puts a space before every text, as SentencePiece does."""
        return bool(self._tokenizer.decode(np.concatenate(self._encode(["a", "b"])).tolist()).strip() != "ab")

    def _encode_continuations(self, texts: list[str]) -> list[_Ids]:
        """Tokenises each text as if it stood in the middle of another, without a space added before it.

        The text is tokenised after an anchor, whose tokens take that space. If the two merge, the next anchor is tried.
        """
        continued = self._encode(texts)
        if not self._adds_a_space:
            return continued
        left = list(range(len(texts)))
        for anchor in _ANCHORS:
            anchor_ids, *anchored = self._encode([anchor, *(anchor + texts[at] for at in left)])
            merged = []
            for at, ids in zip(left, anchored, strict=True):
                if np.array_equal(ids[: len(anchor_ids)], anchor_ids):
                    continued[at] = ids[len(anchor_ids) :]
                else:
                    merged.append(at)
            left = merged
        return continued

    def _with_eos(self, ids: _Ids, text: str) -> _Ids:
        """Appends an EOS, unless `text`, with which the ids end, has one.

        A line break may follow the text's EOS, since templates write one there.
        """
        if len(ids) and ids[-1] == self.eos:
            return ids
        if text[-1000:].rstrip().endswith(self._eos_text) and self.eos in ids[-1000:]:
            return ids
        return np.append(ids, np.int32(self.eos))

    @cached_property
    def _eos_text(self) -> str:
        return str(self._tokenizer.eos_token)

    @cached_property
    def _control_ids(self) -> set[int]:
        return {id_ for id_, token in self._tokenizer.added_tokens_decoder.items() if token.content.strip()}

"""Turns samples into token ids and a mask of their targets, a batch at a time, within `max_seq_len`."""

import bisect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import NamedTuple

import numpy as np

from llmft.config.data import Dataset
from llmft.data.chat.masks import AnswerFinder, Rendered
from llmft.data.chat.messages import Conversation
from llmft.data.chat.templates import Template, shared_length
from llmft.data.prompting import appends_eos, encode_plain
from llmft.data.readers.rows import BadRow
from llmft.data.samples import Completion, Document, Sample
from llmft.data.tally import Tally
from llmft.data.tokenizer import HfTokenizer
from llmft.errors import DataError
from llmft.examples import Sequences, Tokens

RenderedSample = Rendered | Completion | Document
"""A sample as the text that the tokenizer gets."""


class _Span(NamedTuple):
    """An answer's place among the tokens, as `ids[start:end]`."""

    start: int
    end: int
    is_learned: bool


_Tokenized = tuple[list[int], list[_Span]]
"""A sample's token ids, and the answers among them."""


@dataclass
class Encoder:
    """Renders samples one by one, then tokenises them in batches.

    A `place` says where a row came from, as in `train.jsonl, line 7`. A row's `sides` are its samples: one for
    supervised fine-tuning, or the chosen and the rejected one for a preference pair.
    """

    tokenizer: HfTokenizer
    dataset: Dataset
    max_seq_len: int
    tally: Tally
    day: date | None = None
    kinds: Counter[str] = field(default_factory=Counter)
    """How many of the kept samples are in each prompt format: chat, alpaca, plain or text."""
    stop_token_ids: set[int] = field(default_factory=set)
    """The tokens that ended an answer, at which generation should stop."""

    def format(self, sample: Sample, place: str) -> RenderedSample:
        """Applies the chat template to a conversation; other samples are text already. Raises `BadRow`."""
        if not isinstance(sample, Conversation):
            return sample
        rendered = self._finder.find(sample)
        notes = set(rendered.notes)
        if any(self._special_token_pattern.search(message["content"]) for message in sample.messages):
            if getattr(self.tokenizer, "sanitize_control_tokens", False):
                raise BadRow(
                    "a message spells out a special token, which this tokenizer would escape. Remove it, or set "
                    "tokenizer.kwargs.sanitize_control_tokens: false to read it as that token."
                )
            notes.add("a message spells out a special token, which is read as that token")
        if rendered.answers and sample.messages[-1]["role"] != "assistant":
            notes.add("the conversation goes on after its last answer, and nothing is learned from that part")
        for note in sorted(notes):
            self.tally.note(note, place)
        return rendered

    def encode(self, batch: list[tuple[str, tuple[RenderedSample, ...]]]) -> Iterator[tuple[str, Sequences | BadRow]]:
        """Yields each row's place with its example or its fault. A row that is dropped is only counted."""
        samples = [sample for _, sides in batch for sample in sides]
        chats = self._tokenize_chats([sample for sample in samples if isinstance(sample, Rendered)])
        completions = self._tokenize_completions([sample for sample in samples if isinstance(sample, Completion)])
        documents = self._tokenize_documents([sample for sample in samples if isinstance(sample, Document)])
        by_kind = {Rendered: chats, Completion: completions, Document: documents}
        for place, sides in batch:
            encoded = [next(by_kind[type(sample)]) for sample in sides]
            example = tuple(self._with_targets(ids, answers) for ids, answers in encoded)
            if len(encoded) == 2 and not _share_their_prompt(encoded):
                yield place, BadRow("the chat template renders the prompt differently for chosen and for rejected.")
            elif kept := self._truncate_or_drop(example, place):
                self._record_format(sides)
                yield place, kept

    @cached_property
    def _finder(self) -> AnswerFinder:
        return AnswerFinder(Template(self.tokenizer, self.day))

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def _eos(self) -> int:
        return int(self.tokenizer.eos_token_id)

    def _tokenize_chats(self, samples: list[Rendered]) -> Iterator[_Tokenized]:
        encoded = self._tokenize([sample.text for sample in samples])
        control_ids = set(self._finder.template.tokens.values())
        for index, sample in enumerate(samples):
            ids = encoded["input_ids"][index]
            offsets = encoded.encodings[index].offsets if self.tokenizer.is_fast else None
            spans = []
            for answer in sample.answers:
                if offsets is None:
                    start, end = self._span_without_offsets(ids, sample.text, answer.start, answer.end)
                else:
                    # A token that straddles an edge of the answer holds part of it, and so belongs to it.
                    start = bisect.bisect_right(offsets, answer.start, key=lambda offset: offset[1])
                    end = bisect.bisect_left(offsets, answer.end, key=lambda offset: offset[0])
                    # The exception is a control token of the prompt that only absorbed the answer's leading space.
                    if start < end and ids[start] in control_ids and offsets[start][0] < answer.start:
                        part_in_prompt = sample.text[offsets[start][0] : answer.start]
                        if part_in_prompt.strip():
                            start += 1
                spans.append(_Span(start, end, answer.is_learned))
            yield ids, spans

    def _span_without_offsets(self, ids: list[int], text: str, start: int, end: int) -> tuple[int, int]:
        """Finds the tokens of `text[start:end]` by tokenising prefixes, since a slow tokenizer has no offsets."""
        before, through = self._tokenize([text[:start], text[:end]])["input_ids"]
        shared = shared_length(through, ids)
        ends_inside_a_token = shared < len(through)
        return shared_length(before, ids), shared + 1 if ends_inside_a_token else shared

    def _tokenize_completions(self, samples: list[Completion]) -> Iterator[_Tokenized]:
        if appends_eos(self.tokenizer):
            self.tally.tell("the tokenizer ends every text with EOS; that is left off prompts, so do the same later")
        prompts = encode_plain(self.tokenizer, [sample.prompt for sample in samples])
        responses = self._tokenize([sample.response for sample in samples])["input_ids"]
        for prompt, response in zip(prompts, responses, strict=True):
            ids = prompt + self._with_eos(response)
            yield ids, [_Span(len(prompt), len(ids), is_learned=True)]

    def _tokenize_documents(self, samples: list[Document]) -> Iterator[_Tokenized]:
        for ids in map(self._with_eos, encode_plain(self.tokenizer, [sample.text for sample in samples])):
            yield ids, [_Span(0, len(ids), is_learned=True)]

    def _tokenize(self, texts: list[str]) -> HfTokenizer:
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)

    def _with_eos(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self._eos] else [*ids, self._eos]

    def _with_targets(self, ids: list[int], answers: list[_Span]) -> Tokens:
        is_target = np.zeros(len(ids), np.bool_)
        learned = [answer for answer in answers if answer.is_learned]
        if self.dataset.target_responses == "last":
            learned = learned[-1:]
        for answer in learned:
            is_target[answer.start : answer.end] = True
        if (policy := self.dataset.target_prompts) != "none":
            min_length = int(policy.partition(">=")[2] or 0)  # the policy is `all` or `length>=N`
            prompt_start = 0
            for answer in answers:
                if answer.start - prompt_start >= min_length:
                    is_target[prompt_start : answer.start] = True
                prompt_start = answer.end
        is_target[:1] = False  # no token comes before the first to predict it from
        return Tokens(np.array(ids, np.int32), is_target)

    def _truncate_or_drop(self, example: Sequences, place: str) -> Sequences | None:
        """Cuts the example to `max_seq_len`, or returns None if it is dropped. Either way it is counted."""
        counts, limit = self.tally.counts, self.max_seq_len
        length = max(len(tokens.ids) for tokens in example)
        if length > limit and self.dataset.overlong == "error":
            raise DataError(
                f"{place}: the example has {length:,} tokens, and max_seq_len is {limit:,}. Raise max_seq_len, or set "
                "overlong to truncate or drop."
            )
        if length > limit and self.dataset.overlong == "drop":
            counts.overlong += 1
            self.tally.note(f"dropped, because they are longer than max_seq_len ({limit:,})", place)
            return None
        cut = tuple(Tokens(tokens.ids[:limit], tokens.is_target[:limit]) for tokens in example)
        if not all(tokens.is_target.any() for tokens in cut):
            counts.without_targets += 1
            if all(tokens.is_target.any() for tokens in example):
                self.tally.note(f"dropped, because the prompt leaves no room in max_seq_len ({limit:,})", place)
            else:
                self.tally.note("dropped, because there is no assistant answer to learn", place)
            return None
        if len(cut) == 2 and np.array_equal(cut[0].ids, cut[1].ids):
            counts.identical += 1
            extent = "" if np.array_equal(example[0].ids, example[1].ids) else f" within max_seq_len ({limit:,})"
            self.tally.note(f"dropped, because chosen and rejected are identical{extent}", place)
            return None
        if length > limit:
            counts.truncated += 1
            self.tally.note(f"truncated to max_seq_len ({limit:,}), so their end is not learned", place)
        counts.kept += 1
        return cut

    def _record_format(self, sides: tuple[RenderedSample, ...]) -> None:
        """Notes the prompt format and the stop tokens of a kept row, so that generation can use the same."""
        for sample in sides:
            if not isinstance(sample, Rendered):
                if isinstance(sample, Document):
                    self.kinds["text"] += 1
                else:
                    self.kinds["alpaca" if sample.is_alpaca else "plain"] += 1
                self.stop_token_ids.add(self._eos)
                continue
            self.kinds["chat"] += 1
            for text in sorted(sample.end_texts):
                if text in self._finder.template.tokens:
                    self.stop_token_ids.add(self._finder.template.tokens[text])
                else:
                    self.tally.tell(
                        f"the chat template ends answers with {text!r}, which is not one token, so generation cannot "
                        "stop there. List it, and the template's other control tokens, in tokenizer.add_tokens"
                    )


def _share_their_prompt(sides: list[_Tokenized]) -> bool:
    """Whether chosen and rejected have the same tokens up to the first learned answer."""
    length = min((answer.start for _, answers in sides for answer in answers if answer.is_learned), default=0)
    (chosen, _), (rejected, _) = sides
    return chosen[:length] == rejected[:length]

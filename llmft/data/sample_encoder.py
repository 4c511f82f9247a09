"""Turns a batch of samples into examples: token ids and a mask of their targets, within `max_seq_len`."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property

import numpy as np

from llmft.config.data import DatasetKeys
from llmft.data import lengths
from llmft.data.chat.masks import Rendered
from llmft.data.chat.messages import Conversation
from llmft.data.chat.renderer import ChatRenderer, kwargs_key
from llmft.data.long_texts import encode_texts
from llmft.data.prompting import appends_eos
from llmft.data.readers.rows import BadRow
from llmft.data.sample_tokens import RenderedSample, SampleTokenizer, Tokenized
from llmft.data.samples import Completion, Document, ReadRow, Sample
from llmft.data.store import Block, Values
from llmft.data.tally import RowNotes, Tally
from llmft.data.tokenizer import HfTokenizer
from llmft.examples import Sequences, Tokens

Batch = list[tuple[str, ReadRow | BadRow]]
"""Each row's place, as in `train.jsonl, line 7`, with its samples or its fault."""


@dataclass
class Formats:
    """How the kept rows were formatted, so that generation can do the same."""

    kinds: Counter[str] = field(default_factory=Counter)
    """How many samples are in each prompt format: chat, alpaca, plain or text."""
    stop_token_ids: set[int] = field(default_factory=set)
    """The tokens that ended an answer."""
    template_kwargs: set[str] = field(default_factory=set)
    """The conversations' arguments, as JSON. Only enough are kept to show whether they are all the same."""

    def extend(self, later: "Formats") -> None:
        self.kinds += later.kinds
        self.stop_token_ids |= later.stop_token_ids
        if len(self.template_kwargs) < 2:
            self.template_kwargs |= later.template_kwargs


@dataclass
class EncodedBatch:
    rows: int
    block: Block | None = None
    faults: list[tuple[str, BadRow]] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    formats: Formats = field(default_factory=Formats)


@dataclass
class Encoder:
    """No batch depends on another, so any process may encode any of them."""

    tokenizer: HfTokenizer
    dataset: DatasetKeys
    max_seq_len: int
    day: date | None = None
    only_prompts: bool = False
    """Each example is a prompt, and then one target that holds the answer's place."""

    def encode(self, batch: Batch) -> EncodedBatch:
        result = EncodedBatch(len(batch))
        rows = self._render(batch, result)
        samples = [sample for _, sides, _ in rows for sample in sides]
        if any(isinstance(sample, Completion) for sample in samples) and appends_eos(self.tokenizer):
            result.tally.tell("the tokenizer ends every text with EOS; that is left off prompts, so do the same later")
        tokenized = self._sample_tokenizer.tokenize(samples)
        kept: list[tuple[str, list[Sequences], Values]] = []
        for notes, sides, values in rows:
            encoded = [next(tokenized) for _ in sides]
            if len(encoded) == 2 and not _share_their_prompt(*encoded):
                fault = BadRow("the chat template renders the prompt differently for chosen and for rejected.")
                result.faults.append((notes.place, fault))
                continue
            for change in (change for side in encoded for change in side.changes):
                notes.changed(change)
            example, is_document = tuple(map(self._with_targets, encoded)), isinstance(sides[0], Document)
            if self.only_prompts:
                example = (self._prompt_of(sides[0], encoded[0]),)
            if pieces := lengths.fit(example, is_document, self.max_seq_len, self.dataset.overlong, notes):
                kept.append((notes.place, pieces, values))
                for sample, side in zip(sides, encoded, strict=True):
                    self._record_format(sample, side, result.formats, notes)
        result.block = Block.of(kept) if kept else None
        return result

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer, self.day, self.dataset.chat_template_kwargs)

    @cached_property
    def _sample_tokenizer(self) -> SampleTokenizer:
        return SampleTokenizer(self.tokenizer)

    def _render(self, batch: Batch, result: EncodedBatch) -> list[tuple[RowNotes, list[RenderedSample], Values]]:
        """Applies the chat template to conversations; other samples are text already."""
        rows: list[tuple[RowNotes, list[RenderedSample], Values]] = []
        for place, row in batch:
            notes = RowNotes(result.tally, place)
            try:
                if isinstance(row, BadRow):
                    raise row
                rows.append((notes, [self._as_text(sample, notes) for sample in row.sides], row.values))
            except BadRow as fault:
                result.faults.append((place, fault))
                if not self.dataset.skip_bad_rows:
                    return []
        return rows

    def _as_text(self, sample: Sample, notes: RowNotes) -> RenderedSample:
        return self._renderer.render(sample, notes) if isinstance(sample, Conversation) else sample

    def _prompt_of(self, sample: RenderedSample, tokenized: Tokenized) -> Tokens:
        if isinstance(sample, Rendered):  # the generation prompt may differ from what precedes an answer in training
            ids = encode_texts(self.tokenizer, [self._renderer.generation_prompt(sample.conversation)])[0].ids
        else:
            ids = tokenized.ids[: tokenized.answers[0].start]
        return Tokens(np.append(ids, np.int32(self._sample_tokenizer.eos)), np.arange(len(ids) + 1) == len(ids))

    def _with_targets(self, tokenized: Tokenized) -> Tokens:
        is_target = np.zeros(len(tokenized.ids), np.bool_)
        learned = [answer for answer in tokenized.answers if answer.is_learned]
        if self.dataset.target_responses == "last":
            learned = learned[-1:]
        for answer in learned:
            is_target[answer.start : answer.end] = True
        if (policy := self.dataset.target_prompts) != "none":
            min_length = int(policy.partition(">=")[2] or 0)  # the policy is `all` or `length>=N`
            prompt_start = 0
            for answer in tokenized.answers:
                if answer.start - prompt_start >= min_length:
                    is_target[prompt_start : answer.start] = True
                prompt_start = answer.end
        is_target[:1] = False  # no token comes before the first to predict it from
        return Tokens(tokenized.ids, is_target)

    def _record_format(self, sample: RenderedSample, tokenized: Tokenized, formats: Formats, notes: RowNotes) -> None:
        if not isinstance(sample, Rendered):
            if isinstance(sample, Document):
                formats.kinds["text"] += 1
            else:
                formats.kinds["alpaca" if sample.is_alpaca else "plain"] += 1
            formats.stop_token_ids.add(self._sample_tokenizer.eos)
            return
        formats.kinds["chat"] += 1
        formats.template_kwargs.add(kwargs_key(sample.conversation.template_kwargs))
        if not self.only_prompts:
            self._renderer.check_prompt(sample, tokenized.joined_text, notes)
        for text in sorted(sample.end_texts):
            if text in self._renderer.template.tokens:
                formats.stop_token_ids.add(self._renderer.template.tokens[text])
            else:
                notes.tally.tell(
                    f"the chat template ends answers with {text!r}, which is not one token, so generation cannot "
                    "stop there. List it, and the template's other control tokens, in tokenizer.add_tokens"
                )


def _share_their_prompt(chosen: Tokenized, rejected: Tokenized) -> bool:
    """Whether both have the same tokens up to the first learned answer."""
    length = min((answer.start for answer in (*chosen.answers, *rejected.answers) if answer.is_learned), default=0)
    return np.array_equal(chosen.ids[:length], rejected.ids[:length])

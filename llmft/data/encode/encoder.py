"""Turns a batch of samples into examples: token ids and a mask of their targets, within `max_seq_len`."""

import hashlib
import json
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmft.config.data import DatasetKeys
from llmft.data.chat.masks import Rendered
from llmft.data.chat.messages import Conversation
from llmft.data.chat.renderer import ChatRenderer, kwargs_key
from llmft.data.encode.lengths import LengthRule, Unfitted
from llmft.data.encode.long_texts import encode_texts
from llmft.data.encode.sample_tokens import RenderedSample, SampleTokenizer, Tokenized
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.encode.whole_texts import WholeTexts, to_be_judged
from llmft.data.images import files, marks
from llmft.data.images.processor import ImageProcessor
from llmft.data.prompt_format import appends_eos
from llmft.data.readers.rows import BadRow
from llmft.data.rows.continuations import unlearned
from llmft.data.rows.samples import Completion, Document, ReadRow, Sample
from llmft.data.store.example_set import Block, KeptRow
from llmft.data.tally import RowNotes, Tally
from llmft.objectives.base import RowKind
from llmft.types.examples import DERIVED, Image, ImageSource, Tokens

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
    """The conversations' template arguments, as JSON. Only enough are kept to show whether they are all the same."""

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
    image_files: list[str] = field(default_factory=list)
    """The state of each image's file just before it was read, as `files.state_of` gives it."""


@dataclass
class Encoder:
    """Renders, tokenises and fits batches. No batch depends on another, so any process may encode any of them."""

    tokenizer: HfTokenizer
    dataset: DatasetKeys
    length_rule: LengthRule
    kind: RowKind
    processor: ImageProcessor
    day: date | None
    _images: dict[ImageSource, Image] = field(default_factory=dict, init=False, repr=False)
    """The images of the batch that is being encoded, so that each is decoded once however many rows have it."""

    def encode(self, batch: Batch) -> EncodedBatch:
        self._images = {}
        result = EncodedBatch(len(batch))
        kept = self._encode_judged(batch, result) if self.kind.is_judged else self._encode_with_answers(batch, result)
        result.block = Block.of(kept) if kept else None
        return result

    def _encode_with_answers(self, batch: Batch, result: EncodedBatch) -> list[KeptRow]:
        """Returns the rows that are kept, with their answers marked as targets. All else is recorded in `result`."""
        rows = self._render(batch, result)
        samples = [sample for _, _, examples in rows for sides in examples for sample in sides]
        if any(isinstance(sample, Completion) for sample in samples) and appends_eos(self.tokenizer):
            result.tally.tell("the tokenizer ends every text with EOS; that is left off prompts, so do the same later")
        tokenized = self._sample_tokenizer.tokenize(samples)
        kept = []
        for notes, row, examples in rows:
            encoded = [[next(tokenized) for _ in sides] for sides in examples]
            is_text = isinstance(row.sides[0], Document)
            try:
                unfitted = list(map(self._example, examples, encoded))
                pieces = self.length_rule.fit(unfitted, is_text, self.tokenizer.bos_token_id, notes)
            except BadRow as fault:
                result.faults.append((notes.place, fault))
                continue
            if pieces:
                values = self._with_turns(row.values, examples, encoded)
                prompt_digest = self._prompt_digest(row.sides[0])
                kept.append(KeptRow(notes.place, pieces, values, prompt_digest, stays_together=not is_text))
                for sample in (sample for sides in examples for sample in sides):
                    self._record_format(sample, result.formats, notes)
        return kept

    def _encode_judged(self, batch: Batch, result: EncodedBatch) -> list[KeptRow]:
        """Does the same for rows that a head judges whole, in which no answers need to be found."""
        result.formats.stop_token_ids.add(self.tokenizer.eos_token_id)
        kept = []
        for place, row in batch:
            notes = RowNotes(result.tally, place)
            try:
                if isinstance(row, BadRow):
                    raise row
                texts = self.length_rule.start_of_each(list(map(self._whole_texts.ids, row.sides)), notes)
                sequences = tuple(to_be_judged(self._whole_texts.without_padding(ids)) for ids in texts)
                ends = [max(len(tokens.ids) for tokens in sequences)]
                pieces = self.length_rule.fit([Unfitted(sequences, ends)], is_text=False, bos=None, notes=notes)
            except BadRow as fault:
                result.faults.append((place, fault))
                continue
            if pieces:
                sample = row.sides[0]
                kept.append(KeptRow(place, pieces, row.values, self._prompt_digest(sample), stays_together=False))
                result.formats.kinds[_kind_of(sample)] += 1
                if isinstance(sample, Conversation):
                    result.formats.template_kwargs.add(kwargs_key(sample.template_kwargs))
        return kept

    @cached_property
    def _whole_texts(self) -> WholeTexts:
        return WholeTexts(self.tokenizer, self.day)

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer, self.day, self.dataset.chat_template_kwargs)

    @cached_property
    def _sample_tokenizer(self) -> SampleTokenizer:
        return SampleTokenizer(self.tokenizer)

    def _render(self, batch: Batch, result: EncodedBatch) -> list[tuple[RowNotes, ReadRow, list[list[RenderedSample]]]]:
        """Returns the good rows with their rendered examples, and adds the faults of the others to `result`."""
        rows = []
        for place, row in batch:
            notes = RowNotes(result.tally, place)
            try:
                if isinstance(row, BadRow):
                    raise row
                self._open_images(row, result)
                examples = self._as_texts(row.sides, notes)
                rows.append((notes, row, [list(map(self._expanded, sides)) for sides in examples]))
            except BadRow as fault:
                result.faults.append((place, fault))
        return rows

    def _open_images(self, row: ReadRow, result: EncodedBatch) -> None:
        conversations = (side for side in row.sides if isinstance(side, Conversation))
        for source in (source for side in conversations for source in marks.sources_of(side.messages)):
            if source not in self._images:
                if isinstance(source, str):
                    result.image_files.append(files.state_of(source))
                self._images[source] = self.processor.open(source)

    def _images_of(self, sample: RenderedSample) -> list[Image]:
        messages = sample.conversation.messages if isinstance(sample, Rendered) else []
        return [self._images[source] for source in marks.sources_of(messages)]

    def _expanded(self, sample: RenderedSample) -> RenderedSample:
        """Puts each image's tokens in place of its placeholder, and moves the answers accordingly."""
        if not (isinstance(sample, Rendered) and (images := self._images_of(sample))):
            return sample
        texts = self.processor.texts_for(sample.text, images)

        def moved(place: int) -> int:
            return place + sum(len(text) - len(self.processor.placeholder) for start, text in texts if start < place)

        answers = [replace(answer, start=moved(answer.start), end=moved(answer.end)) for answer in sample.answers]
        return replace(sample, text=self.processor.expand(sample.text, images), answers=answers)

    def _as_texts(self, sides: tuple[Sample, ...], notes: RowNotes) -> list[list[RenderedSample]]:
        """Returns the sides of each of the row's examples. Only a conversation needs rendering to become text."""
        conversations = [self._with_target_responses(side) for side in sides if isinstance(side, Conversation)]
        if not conversations:
            return [[side for side in sides if not isinstance(side, Conversation)]]
        if self.kind == RowKind.PROMPT:
            return [[self._renderer.prompt(conversations[0], notes)]]
        if self.kind == RowKind.SINGLE:
            return [[piece] for piece in self._renderer.in_pieces(conversations[0], notes)]
        return [list(self._renderer.each_in_one(conversations, notes))]

    def _with_target_responses(self, conversation: Conversation) -> Conversation:
        """Applies `target_responses`: with `last`, only the last learned answer stays learned."""
        messages = conversation.messages
        learned = [at for at, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight") != 0]
        if self.dataset.target_responses == "all" or not learned:
            return conversation
        return replace(conversation, messages=unlearned(messages[: learned[-1]]) + messages[learned[-1] :])

    def _example(self, sides: list[RenderedSample], encoded: list[Tokenized]) -> Unfitted:
        if self.kind == RowKind.PROMPT:
            prompt = self._prompt_of(sides[0], encoded[0])
            return Unfitted((prompt,), [len(prompt.ids)])
        if len(encoded) == 2 and not _share_their_prompt(*encoded):
            raise BadRow("the chat template renders the prompt differently for chosen and for rejected.")
        ends = [answer.end for side in encoded for answer in side.answers if answer.is_learned]
        sequences = tuple(map(self._with_targets, sides, encoded))
        return Unfitted(sequences, ends if self.kind == RowKind.SINGLE else sorted(ends)[-1:])

    def _with_turns(
        self, values: dict[str, Any] | None, examples: list[list[RenderedSample]], encoded: list[list[Tokenized]]
    ) -> dict[str, Any] | None:
        """Adds to a row's values where each learned answer is, if the row has kept its columns for `eval_metrics`.

        A turn is its message's index, its start and end among the tokens, and a checksum of the tokens before it. The
        checksum shows which of the row's pieces the turn lies in.
        """
        if values is None or "columns" not in values.get(DERIVED, {}):
            return values
        turns = []
        for (sample, *_), (tokenized, *_) in zip(examples, encoded, strict=True):
            messages = [answer.message for answer in sample.answers] if isinstance(sample, Rendered) else [0]
            for message, span in zip(messages, tokenized.answers, strict=True):
                if span.is_learned:
                    turns.append((message, span.start, span.end, checksum(tokenized.ids[: span.start])))
        whole = examples[-1][0]
        added: dict[str, Any] = {"turns": turns}
        if isinstance(whole, Rendered):
            added["conversation"] = marks.as_stored(whole.conversation)
        elif isinstance(whole, Completion):
            added |= {"prompt": values[DERIVED]["prompt"] or whole.prompt, "answer": whole.response}
        return values | {DERIVED: values[DERIVED] | added}

    def _prompt_digest(self, sample: Sample) -> int:
        """Hashes only what the row itself asks, so that the hash is the same in a source with another format."""
        if isinstance(sample, Conversation):
            asking = (message for message in sample.messages if message["role"] not in ("assistant", "tool"))
            texts = [message["content"] for message in asking if message["content"] != self.dataset.system]
            if sources := marks.sources_of(sample.messages):  # All questions about an image are held out together.
                texts = [self._images[source].digest for source in sources]
        else:
            texts = [sample.text if isinstance(sample, Document) else sample.prompt or sample.response]
        serialised = json.dumps([text.strip() for text in texts]).encode()
        return int.from_bytes(hashlib.blake2b(serialised, digest_size=8).digest())

    def _prompt_of(self, sample: RenderedSample, tokenized: Tokenized) -> Tokens:
        """Returns the ids of a prompt for the model to answer, followed by an EOS as their only target."""
        images = self._images_of(sample)
        if isinstance(sample, Rendered):  # The generation prompt may differ from what precedes an answer in training.
            text = self.processor.expand(self._renderer.generation_prompt(sample.conversation), images)
            ids = encode_texts(self.tokenizer, [text])[0].ids
        else:
            ids = tokenized.ids[: tokenized.answers[0].start]
        with_eos = np.append(ids, np.int32(self._sample_tokenizer.eos))
        return Tokens(with_eos, np.arange(len(ids) + 1) == len(ids), images=self.processor.place(ids, images))

    def _with_targets(self, sample: RenderedSample, tokenized: Tokenized) -> Tokens:
        is_target = np.zeros(len(tokenized.ids), np.bool_)
        for answer in tokenized.answers:
            is_target[answer.start : answer.end] = answer.is_learned
        if (policy := self.dataset.target_prompts) != "none":
            min_length = int(policy.partition(">=")[2] or 0)  # The policy is `all` or `length>=N`.
            repeated = sample.repeated_answers if isinstance(sample, Rendered) else 0
            prompt_start = tokenized.answers[repeated - 1].end if repeated else 0
            for answer in tokenized.answers[repeated:]:
                if answer.start - prompt_start >= min_length:
                    is_target[prompt_start : answer.start] = True
                prompt_start = answer.end
        is_target[:1] = False  # No token comes before the first to predict it from.
        images = self.processor.place(tokenized.ids, self._images_of(sample))
        for image in images:
            is_target[image.start : image.stop] = False
        return Tokens(tokenized.ids, is_target, images=images)

    def _record_format(self, sample: RenderedSample, formats: Formats, notes: RowNotes) -> None:
        """Adds a kept sample's prompt format, template arguments and stop tokens to `formats`."""
        if self.kind == RowKind.PROMPT and self.tokenizer.chat_template:
            # A prompt that is text may have been through the template already, and any sample may end in a tool call.
            formats.stop_token_ids.update(self._renderer.template.stop_token_ids)
        formats.kinds[_kind_of(sample)] += 1
        if not isinstance(sample, Rendered):
            formats.stop_token_ids.add(self._sample_tokenizer.eos)
            return
        formats.template_kwargs.add(kwargs_key(sample.conversation.template_kwargs))
        for text in sorted(sample.end_texts):
            if text in self._renderer.template.tokens:
                formats.stop_token_ids.add(self._renderer.template.tokens[text])
            else:
                notes.tally.tell(
                    f"the chat template ends answers with {text!r}, which is not one token, so generation cannot "
                    "stop there. List it, and the template's other control tokens, in tokenizer.add_tokens"
                )


def checksum(ids: NDArray[np.int32]) -> int:
    return zlib.crc32(ids.tobytes())


def _kind_of(sample: Sample | Rendered) -> str:
    """Names the sample's prompt format."""
    if isinstance(sample, Completion):
        return "alpaca" if sample.is_alpaca else "plain"
    return "text" if isinstance(sample, Document) else "chat"


def _share_their_prompt(chosen: Tokenized, rejected: Tokenized) -> bool:
    """Whether both have the same tokens up to the first learned answer."""
    length = min((answer.start for answer in (*chosen.answers, *rejected.answers) if answer.is_learned), default=0)
    return np.array_equal(chosen.ids[:length], rejected.ids[:length])

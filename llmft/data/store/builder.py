"""Builds a store in one pass over a source: each row is tokenised and written, or counted as left out."""

import json
from collections import defaultdict
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

from llmft.data.chat.messages import Conversation
from llmft.data.chat.templates import Template
from llmft.data.encode.encoder import Batch, Encoder, Formats
from llmft.data.encode.lengths import LengthRule, TooLong, beyond_positions
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.images.marks import sources_of
from llmft.data.images.processor import ImageProcessor
from llmft.data.readers.files import WrongEncoding
from llmft.data.readers.rows import BadRow, EmptyRow, ReadOptions, Row
from llmft.data.readers.sources import Source
from llmft.data.rows.column_advice import plain
from llmft.data.rows.columns import UnknownColumns
from llmft.data.rows.samples import Completion, ReadRow, Sample, SampleReader
from llmft.data.store.example_set import ExampleWriter
from llmft.data.store.workers import map_in_order
from llmft.data.tally import Tally
from llmft.data.wanted import Wanted
from llmft.errors import DataError, RecipeError
from llmft.io.progress import showing_progress
from llmft.objectives.base import Objective

_BATCH_CHARACTERS = 200_000
_BATCH_ROWS = 1000
_CHARACTERS_LIKE_AN_IMAGE = 12_000
"""An image counts as this much text towards the size of a batch."""
_BAD_ROWS_SHOWN = 3
_KINDS_OF_FAULT_SHOWN = 8
_MOST_FAULTS = 1000
"""With so many bad rows the file as a whole is wrong, and reading on would only delay saying so."""


class StoreBuilder:
    """Reads rows as samples and writes the store in this process. In between, workers on all cores tokenise."""

    def __init__(
        self,
        source: Source,
        tokenizer: HfTokenizer,
        processor: ImageProcessor,
        wanted: Wanted,
        length_rule: LengthRule,
        objective: Objective,
        day: date | None,
        keeps_columns: bool,
    ) -> None:
        dataset = wanted.settings
        self._source = source
        self._dataset = dataset
        self._key = wanted.key
        self._length_rule = length_rule
        self._processor = processor
        self._encoder = Encoder(tokenizer, dataset, length_rule, objective.rows, processor, day)
        # Reading runs ahead of encoding. With a tally for each, the notices' order does not depend on how far.
        self._tally = Tally()
        self._encoding_tally = Tally()
        template = Template(tokenizer, day) if tokenizer.chat_template else None
        self._readers = [
            SampleReader(
                keys,
                wanted.key,
                objective.rows,
                objective.name,
                template,
                self._tally,
                processor,
                keeps_columns=keeps_columns,
            )
            for keys in wanted.ways_to_read
        ]
        self._first_fault = ""
        self._faults: list[tuple[str, BadRow]] = []
        self._reading_error: DataError | RecipeError | None = None
        self.options = ReadOptions(
            is_header=lambda names: any(reader.columns.fits(names) for reader in self._readers),
            encoding=dataset.encoding,
            delimiter=dataset.delimiter,
            sample_by=dataset.sample_by,
            names_columns=bool(self._readers[-1].columns.mapped - {"text"}),
            splits_documents=length_rule.splits_texts,
        )

    def write(self, folder: Path, positions: int | None) -> None:
        """Writes the store, or raises one `DataError` for all that is wrong with the rows.

        `positions` is the model's context length, if that is known.
        """
        formats = Formats()
        with (
            ExampleWriter(folder) as writer,
            showing_progress(f"Tokenising {self._source.name}", total=None) as advance,
            closing(self._batches()) as batches,
            closing(map_in_order(self._encoder.encode, batches)) as encoded,
        ):
            for batch in encoded:
                for place, fault in batch.faults:
                    self._record_fault(place, fault)
                if batch.block:
                    writer.write(batch.block)
                writer.note_image_files(batch.image_files)
                self._encoding_tally.extend(batch.tally)
                formats.extend(batch.formats)
                advance(batch.rows)
                if len(self._faults) >= _MOST_FAULTS:
                    break
            if self._reading_error and not self._faults:
                raise self._reading_error
            self._tally.extend(self._encoding_tally)
            if problems := self._problems(positions):
                raise DataError("\n".join(problems))
            if not self._tally.counts.kept:
                raise self._no_rows_error()
            writer.finish(self._description(formats))

    def _batches(self) -> Generator[Batch, None, None]:
        """Yields the rows as samples, in batches that are small enough to tokenise in one call."""
        batch: Batch = []
        characters = 0
        try:
            for row in self._source.rows(self.options, self._tally):
                read = self._read(row)
                if isinstance(read, BadRow):
                    batch.append((row.place, read))
                    # After either of these faults, every later row would have the same one.
                    if isinstance(read, WrongEncoding):
                        break
                    if isinstance(read, UnknownColumns) and not self._dataset.skip_bad_rows:
                        break
                elif read.sides:
                    batch.append((row.place, read))
                    characters += sum(map(_characters, read.sides)) + len(str(read.values or ""))
                if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
                    yield batch
                    batch = []
                    characters = 0
            else:
                self._readers[0].columns.check_all_were_found()
        except (DataError, RecipeError) as error:
            # The error is raised later, since an earlier row may yet turn out to be bad when it is encoded.
            self._reading_error = error
        yield batch

    def _read(self, row: Row) -> ReadRow | BadRow:
        if isinstance(row.content, BadRow):
            return row.content
        try:
            if not row.content:
                raise EmptyRow
            if len(self._readers) > 1:  # The first row shows whether the file has the training data's columns.
                self._readers = [self._reader_for(row.content)]
            return self._readers[0].read(row.content, row.place, row.folder)
        except BadRow as fault:
            return fault
        except EmptyRow:
            self._tally.counts.empty += 1
            self._tally.note("left out, because a prompt or an answer is empty", row.place)
            return ReadRow(())

    def _reader_for(self, row: dict[str, Any]) -> SampleReader:
        """Returns the first reader whose named columns are all in the row, or else the last."""
        names = {None, *map(plain, row)}  # None matches a reader that names no label.
        for reader in self._readers:
            if {*reader.columns.mapped, *reader.columns.images, reader.columns.label} <= names:
                return reader
        return self._readers[-1]

    def _record_fault(self, place: str, fault: BadRow) -> None:
        """Counts a bad row as skipped if the recipe allows that, and otherwise as a reason to refuse the data."""
        if isinstance(fault, WrongEncoding | TooLong) or not self._dataset.skip_bad_rows:
            self._faults.append((place, fault))
            return
        tally = self._encoding_tally
        self._first_fault = self._first_fault or f"{place}: {fault}"
        tally.counts.skipped += 1
        if tally.counts.skipped <= _BAD_ROWS_SHOWN:
            tally.tell(f"skipped {place}: {fault}")
        else:
            tally.note("more bad rows were skipped", place)

    def _problems(self, positions: int | None) -> list[str]:
        """Returns the lines of the error that refuses the data. There are none if it can be trained on."""
        places: dict[str, list[str]] = defaultdict(list)
        for place, fault in self._faults:
            places[str(fault)].append(place)
        lines = []
        for text, (first, *others) in islice(places.items(), _KINDS_OF_FAULT_SHOWN):
            more = f" and {len(others) - _BAD_ROWS_SHOWN:,} more" if len(others) > _BAD_ROWS_SHOWN else ""
            also = f" Also: {'; '.join(others[:_BAD_ROWS_SHOWN])}{more}." if others else ""
            lines.append(f"{first}: {text}{also}")
        if len(places) > _KINDS_OF_FAULT_SHOWN:
            over = "over " if len(self._faults) >= _MOST_FAULTS else ""
            lines.append(f"In all, {over}{len(self._faults):,} rows are bad.")
        if any(type(fault) is BadRow for _, fault in self._faults):
            lines[-1] += f" To skip such rows, set {self._key}.skip_bad_rows."
        longest = self._tally.longest
        if any(isinstance(fault, TooLong) for _, fault in self._faults):
            lines.append(f"The longest example has {longest:,} tokens. Raise max_seq_len, or choose another overlong.")
        if reading_error := str(self._reading_error or ""):
            lines.append(reading_error)
        if refusal := self._length_rule.refusal(self._tally, self._key):
            lines.append(refusal)
        if lines and positions and longest > positions:
            if (self._length_rule.limit or longest) <= positions:
                lines.append(f"The model has only {positions} positions, so max_seq_len cannot be more.")
            else:
                lines.append(f"max_seq_len: {beyond_positions(longest, positions)}.")
        return lines

    def _description(self, formats: Formats) -> dict[str, Any]:
        tally = self._tally
        kwargs = self._dataset.chat_template_kwargs
        kinds = [kind for kind, _ in formats.kinds.most_common()]
        if len(kinds) > 1:
            tally.tell(f"the rows are formatted in several ways ({', '.join(kinds)}); generation uses {kinds[0]}")
        if kwargs and "chat" not in kinds:
            tally.tell("chat_template_kwargs has no effect, because no row goes through the chat template")
        if len(formats.template_kwargs) == 1:
            kwargs = json.loads(*formats.template_kwargs)
        elif formats.template_kwargs:
            tally.tell(f"the rows differ in their chat_template_kwargs; generation uses the data set's, {kwargs}")
        prompt_format: dict[str, Any] = {"kind": kinds[0], "system": self._dataset.system}
        if kwargs and kinds[0] == "chat":
            prompt_format["chat_template_kwargs"] = kwargs
        self._length_rule.tell_share_lost(tally, "text" in kinds)
        return {
            "key": self._key,
            "counts": asdict(tally.counts),
            "notices": tally.notices(),
            "stop_token_ids": sorted(formats.stop_token_ids),
            "prompt_format": prompt_format,
            "processor": self._processor.digest if self._readers[0].has_met_images else None,
        }

    def _no_rows_error(self) -> DataError:
        counts = self._tally.counts
        if not (counts.empty or counts.dropped or counts.skipped):
            return DataError(f"{self._key}: {self._source.name} has no rows.")
        reasons = [notice for notice in self._tally.notices() if notice.startswith(("dropped", "left out"))]
        if self._first_fault:
            reasons.append(self._first_fault)
        fix = " Raise max_seq_len." if any("max_seq_len" in reason for reason in reasons) else ""
        return DataError(
            f"{self._key}: no row of {self._source.name} is left to learn from ({counts.line()}): "
            f"{'; '.join(reasons).rstrip('.')}.{fix}"
        )


def _characters(sample: Sample) -> int:
    """Estimates the work of encoding a sample, in characters, by which batches are sized."""
    if isinstance(sample, Conversation):
        # Tools, and messages with more than a role and a content, such as calls, can be most of the text.
        others = [
            sample.tools,
            [message for message in sample.messages if len(message) > 2 and "images" not in message],
        ]
        images = _CHARACTERS_LIKE_AN_IMAGE * len(sources_of(sample.messages))
        return sum(len(message["content"]) for message in sample.messages) + len(str(others)) + images
    if isinstance(sample, Completion):
        return len(sample.prompt) + len(sample.response)
    return len(sample.text)

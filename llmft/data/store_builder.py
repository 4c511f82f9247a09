"""Builds a store in one pass over a source: each row is tokenised and written, or counted as left out."""

import json
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from llmft.config.data import DatasetKeys
from llmft.console import printable
from llmft.data import lengths
from llmft.data.chat.messages import Conversation
from llmft.data.columns import UnknownColumns
from llmft.data.readers.files import WrongEncoding
from llmft.data.readers.rows import BadRow, EmptyRow, ReadOptions, Row
from llmft.data.readers.sources import Source
from llmft.data.sample_encoder import Batch, Encoder, Formats
from llmft.data.samples import Completion, ReadRow, Sample, SampleReader
from llmft.data.store import ExampleWriter
from llmft.data.tally import Tally
from llmft.data.tokenizer import HfTokenizer
from llmft.data.workers import map_in_order
from llmft.errors import DataError, RecipeError
from llmft.objectives.base import Objective, RowKind

_BATCH_CHARACTERS = 200_000
_BATCH_ROWS = 1000
_BAD_ROWS_SHOWN = 3


class StoreBuilder:
    """This process reads rows as samples and writes the store. In between, all cores render and tokenise."""

    def __init__(
        self,
        source: Source,
        tokenizer: HfTokenizer,
        dataset: DatasetKeys,
        key: str,
        max_seq_len: int,
        objective: Objective,
        day: date | None,
    ) -> None:
        self._source, self._dataset, self._key = source, dataset, key
        self._encoder = Encoder(tokenizer, dataset, max_seq_len, day, only_prompts=objective.rows == RowKind.PROMPT)
        # Reading runs ahead of encoding. With a tally for each, the notices' order does not depend on how far.
        self._tally, self._encoding_tally = Tally(), Tally()
        has_template = bool(tokenizer.chat_template)
        self._reader = SampleReader(dataset, key, objective.rows, objective.name, has_template, self._tally)
        self._first_fault = ""
        self._reading_error: DataError | RecipeError | None = None
        self.options = ReadOptions(
            is_header=self._reader.columns.fits,
            encoding=dataset.encoding,
            delimiter=dataset.delimiter,
            sample_by=dataset.sample_by,
            names_columns=bool(self._reader.columns.mapped - {"text"}),
            splits_documents=dataset.overlong == "split",
        )

    def write(self, folder: Path) -> None:
        formats = Formats()
        with (
            ExampleWriter(folder) as writer,
            _progress(self._source.name) as advance,
            closing(self._batches()) as batches,
            closing(map_in_order(self._encoder.encode, batches)) as encoded,
        ):
            for batch in encoded:
                for place, fault in batch.faults:
                    self._skip(place, fault)
                if batch.block:
                    writer.write(batch.block)
                self._encoding_tally.extend(batch.tally)
                formats.extend(batch.formats)
                advance(batch.rows)
            if self._reading_error:
                raise self._reading_error
            self._tally.extend(self._encoding_tally)
            if not self._tally.counts.kept:
                raise self._no_rows_error()
            writer.finish(self._description(formats))

    def _batches(self) -> Generator[Batch, None, None]:
        """The rows as samples, in batches that are small enough to tokenise in one call."""
        batch: Batch = []
        characters = 0
        try:
            for row in self._source.rows(self.options, self._tally):
                read = self._read(row)
                if isinstance(read, BadRow):
                    batch.append((row.place, read))
                    if not self._dataset.skip_bad_rows:
                        break
                elif read.sides:
                    batch.append((row.place, read))
                    characters += sum(map(_characters, read.sides)) + len(str(read.values or ""))
                if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
                    yield batch
                    batch, characters = [], 0
            self._reader.columns.check_all_were_found()
        except (DataError, RecipeError) as error:  # it waits, since a row before it may yet turn out to be bad
            self._reading_error = error
        yield batch

    def _read(self, row: Row) -> ReadRow | BadRow:
        if isinstance(row.content, BadRow):
            return row.content
        try:
            if not row.content:
                raise EmptyRow
            return self._reader.read(row.content, row.place)
        except BadRow as fault:
            return fault
        except EmptyRow:
            self._tally.counts.empty += 1
            self._tally.note("left out, because a prompt or an answer is empty", row.place)
            return ReadRow(())

    def _skip(self, place: str, fault: BadRow) -> None:
        """Counts a bad row as skipped, or raises if the recipe does not allow skipping."""
        if isinstance(fault, WrongEncoding):
            raise DataError(f"{place}: {fault}") from None
        if not self._dataset.skip_bad_rows:
            hint = "" if isinstance(fault, UnknownColumns) else f" To skip such rows, set {self._key}.skip_bad_rows."
            raise DataError(f"{place}: {fault}{hint}") from None
        tally = self._encoding_tally
        self._first_fault = self._first_fault or f"{place}: {fault}"
        tally.counts.skipped += 1
        if tally.counts.skipped <= _BAD_ROWS_SHOWN:
            tally.tell(f"skipped {place}: {fault}")
        else:
            tally.note("more bad rows were skipped", place)

    def _description(self, formats: Formats) -> dict[str, Any]:
        tally, kwargs = self._tally, self._dataset.chat_template_kwargs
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
        lengths.tell_share_lost(tally, self._encoder.max_seq_len, "text" in kinds and self._dataset.overlong != "split")
        return {
            "key": self._key,
            "counts": asdict(tally.counts),
            "notices": tally.notices(),
            "changes": tally.changes(),
            "stop_token_ids": sorted(formats.stop_token_ids),
            "prompt_format": prompt_format,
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
    if isinstance(sample, Conversation):
        # Tools and calls can be most of a conversation's text.
        others = [sample.tools, [message for message in sample.messages if len(message) > 2]]
        return sum(len(message["content"]) for message in sample.messages) + len(str(others))
    return len(sample.prompt) + len(sample.response) if isinstance(sample, Completion) else len(sample.text)


@contextmanager
def _progress(name: str) -> Iterator[Callable[[int], None]]:
    # Only the rank that holds the cache's lock gets here, so there is never more than one bar.
    columns = (TextColumn("Tokenising {task.description}", markup=False), BarColumn())
    with Progress(
        *columns,
        TextColumn("{task.completed:,} rows"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task(printable(name), total=None)
        yield lambda rows: progress.advance(task, rows)

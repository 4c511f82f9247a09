"""Builds a store in one pass over a source: each row is tokenised and written, or counted as left out."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from llmft.config.data import Dataset
from llmft.console import printable
from llmft.data.columns import UnknownColumns
from llmft.data.readers.rows import BadRow, EmptyRow, Row
from llmft.data.readers.sources import Source
from llmft.data.sample_encoder import Encoder, RenderedSample
from llmft.data.samples import Completion, SampleReader
from llmft.data.store import ExampleWriter
from llmft.data.tally import Tally
from llmft.data.tokenizer import HfTokenizer
from llmft.errors import DataError
from llmft.objectives.base import Objective

_BATCH_CHARACTERS = 200_000
_BATCH_ROWS = 1000
_BAD_ROWS_SHOWN = 3


@dataclass
class StoreBuilder:
    source: Source
    tokenizer: HfTokenizer
    dataset: Dataset
    key: str
    max_seq_len: int
    objective: Objective
    day: date | None
    _tally: Tally = field(default_factory=Tally)
    _first_fault: str = ""

    def write(self, folder: Path) -> None:
        tally = self._tally
        encoder = Encoder(self.tokenizer, self.dataset, self.max_seq_len, tally, self.day)
        with ExampleWriter(folder) as writer, _progress(self.source.name) as advance:
            for batch in self._batches(encoder):
                examples, places = [], []
                for place, example in encoder.encode(batch):
                    if isinstance(example, BadRow):
                        self._skip(place, example)
                    else:
                        examples.append(example)
                        places.append(place)
                writer.write(examples, places)
                advance(len(batch))
            if not tally.counts.kept:
                raise self._no_rows_error()
            kinds = [kind for kind, _ in encoder.kinds.most_common()]
            if len(kinds) > 1:
                tally.tell(f"the rows are formatted in several ways ({', '.join(kinds)}); generation uses {kinds[0]}")
            writer.finish(
                {
                    "counts": asdict(tally.counts),
                    "notices": tally.notices(),
                    "stop_token_ids": sorted(encoder.stop_token_ids),
                    "prompt_format": {"kind": kinds[0], "system": self.dataset.system},
                }
            )

    def _batches(self, encoder: Encoder) -> Iterator[list[tuple[str, tuple[RenderedSample, ...]]]]:
        """Yields rendered rows with their places, in batches that are small enough to tokenise in one call."""
        has_template = bool(self.tokenizer.chat_template)
        reader = SampleReader(self.dataset, self.key, self.objective, has_template=has_template, tally=self._tally)
        batch: list[tuple[str, tuple[RenderedSample, ...]]] = []
        characters = 0
        for row in self.source.rows(reader.columns.fits, self._tally):
            if sides := self._render_row(row, reader, encoder):
                batch.append((row.place, sides))
                characters += sum(map(_characters, sides))
            if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
                yield batch
                batch, characters = [], 0
        reader.columns.check_all_were_found()
        yield batch

    def _render_row(self, row: Row, reader: SampleReader, encoder: Encoder) -> tuple[RenderedSample, ...] | None:
        """The row's samples as text, or None if the row is empty or is skipped."""
        try:
            if isinstance(row.content, BadRow):
                raise row.content
            if not row.content:
                raise EmptyRow
            return tuple(encoder.format(sample, row.place) for sample in reader.read(row.content, row.place))
        except BadRow as fault:
            self._skip(row.place, fault)
        except EmptyRow:
            self._tally.counts.empty += 1
            self._tally.note("left out, because a prompt or an answer is empty", row.place)
        return None

    def _skip(self, place: str, fault: BadRow) -> None:
        """Counts a bad row as skipped, or raises if the recipe does not allow skipping."""
        if not self.dataset.skip_bad_rows:
            hint = "" if isinstance(fault, UnknownColumns) else f" To skip such rows, set {self.key}.skip_bad_rows."
            raise DataError(f"{place}: {fault}{hint}") from None
        self._first_fault = self._first_fault or f"{place}: {fault}"
        self._tally.counts.skipped += 1
        if self._tally.counts.skipped <= _BAD_ROWS_SHOWN:
            self._tally.tell(f"skipped {place}: {fault}")
        else:
            self._tally.note("more bad rows were skipped", place)

    def _no_rows_error(self) -> DataError:
        counts = self._tally.counts
        if not (counts.empty or counts.dropped or counts.skipped):
            return DataError(f"{self.key}: {self.source.name} has no rows.")
        reasons = [notice for notice in self._tally.notices() if notice.startswith(("dropped", "left out"))]
        if self._first_fault:
            reasons.append(self._first_fault)
        fix = " Raise max_seq_len." if any("max_seq_len" in reason for reason in reasons) else ""
        return DataError(
            f"{self.key}: no row of {self.source.name} is left to learn from ({counts.line()}): "
            f"{'; '.join(reasons).rstrip('.')}.{fix}"
        )


def _characters(sample: RenderedSample) -> int:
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

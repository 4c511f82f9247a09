"""Reads a data file as prompts to answer. Every row is kept, in file order, with its own columns."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llmft.config.data import DatasetKeys
from llmft.config.objective import first_name_for
from llmft.data.chat.messages import Conversation
from llmft.data.chat.templates import Template
from llmft.data.encode.lengths import LengthRule
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.encode.whole_texts import WholeTexts
from llmft.data.images.processor import ImageProcessor
from llmft.data.prompt_format import PromptFormat
from llmft.data.readers.preprocessing import Preprocessed, import_function
from llmft.data.readers.rows import BadRow, EmptyRow, ReadOptions, Row
from llmft.data.readers.sources import Source
from llmft.data.rows.column_advice import plain
from llmft.data.rows.columns import UnknownColumns
from llmft.data.rows.extras import IMAGE_COLUMNS
from llmft.data.rows.samples import Completion, Sample, SampleReader
from llmft.data.tally import RowNotes, Tally
from llmft.errors import DataError
from llmft.objectives.base import RowKind
from llmft.types.examples import Image

KEY = "dataset"


class PromptRow(NamedTuple):
    place: str
    columns: dict[str, Any]
    ids: list[int] | None
    """The prompt's token ids, or None if the row has no prompt."""
    images: tuple[Image, ...] = ()
    rejected_ids: list[int] | None = None
    """The rejected side of a pair that a reward model scores. `ids` is then the chosen side."""


class PromptFile:
    def __init__(
        self,
        source: Source,
        dataset: DatasetKeys,
        tokenizer: HfTokenizer,
        processor: ImageProcessor,
        trained: PromptFormat,
        tools: list[dict[str, Any]],
    ) -> None:
        """`tools` are offered to rows that have none of their own."""
        self._tools = tools
        self._source = source
        self._dataset = dataset
        self._tokenizer = tokenizer
        self._processor = processor
        self._trained = trained
        self._whole_texts = WholeTexts(tokenizer, trained.day)
        self._chat = PromptFormat("chat", chat_template_kwargs=dataset.chat_template_kwargs)

    def rows(self, tally: Tally) -> Iterator[PromptRow]:
        """Raises `DataError` for a bad row, unless `skip_bad_rows` is set."""
        dataset = self._dataset
        source = self._source
        readers = _Readers(dataset, self._tokenizer, self._processor, tally, self._trained.row_kind)
        remembered = _Remembering(source)
        if isinstance(dataset.preprocessing_fn, str):
            function = import_function(dataset.preprocessing_fn, f"{KEY}.preprocessing_fn")
            source = Preprocessed(remembered, function, seed=0)
        options = ReadOptions(readers.fits, dataset.encoding, dataset.delimiter, dataset.sample_by)
        for row in source.rows(options, tally):
            content = {} if isinstance(row.content, BadRow) else row.content
            prompt = PromptRow(row.place, content if remembered.latest is None else remembered.latest, ids=None)
            try:
                if isinstance(row.content, BadRow):
                    raise row.content
                prompt = self._with_ids(prompt, readers.read(content, row.place, row.folder))
            except EmptyRow:
                tally.note("the prompt is empty, so the prediction is null", row.place)
            except BadRow as fault:
                if not dataset.skip_bad_rows:
                    raise DataError(f"{row.place}: {fault}") from None
                tally.note("the row is bad, so the prediction is null", row.place)
            yield prompt

    def _with_ids(self, row: PromptRow, sides: tuple[Sample, ...]) -> PromptRow:
        if not self._trained.row_kind.is_judged:
            ids, images = self._encode(sides[0])
            return row._replace(ids=ids, images=images)
        rule = LengthRule(self._dataset.max_seq_len, self._dataset.overlong)
        texts = rule.start_of_each(list(map(self._whole_texts.ids, sides)), RowNotes())
        ids, *rejected = map(self._whole_texts.without_padding, texts)
        return row._replace(ids=ids, rejected_ids=rejected[0] if rejected else None)

    def _encode(self, sample: Sample) -> tuple[list[int], tuple[Image, ...]]:
        """The reader has already added the system message, and wrapped a row with Alpaca's columns in its prompt."""
        if isinstance(sample, Conversation):
            prompt = replace(sample, messages=sample.messages[:-1], tools=sample.tools or self._tools)
            return self._chat.encode_with_images(self._tokenizer, self._processor, prompt)
        assert isinstance(sample, Completion)
        needs_wrapping = self._trained.kind == "alpaca" and not sample.is_alpaca
        plain_format = PromptFormat("alpaca" if needs_wrapping else "plain")
        return plain_format.encode(self._tokenizer, [{"role": "user", "content": sample.prompt}]), ()


@dataclass
class _Remembering:
    """A source that keeps a copy of its latest row, as the file has it. A `preprocessing_fn` may change the row."""

    source: Source
    latest: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return self.source.name

    def digest(self, options: ReadOptions) -> str:
        return self.source.digest(options)

    def rows(self, options: ReadOptions, tally: Tally) -> Iterator[Row]:
        for row in self.source.rows(options, tally):
            self.latest = {} if isinstance(row.content, BadRow) else copy.deepcopy(row.content)
            yield row


class _Readers:
    """Reads each row in the first way that fits it, since a file of questions need not have training's columns."""

    def __init__(
        self, dataset: DatasetKeys, tokenizer: HfTokenizer, processor: ImageProcessor, tally: Tally, trained: RowKind
    ) -> None:
        named: dict[str, str] = dict(dataset.columns.items())
        if isinstance(dataset.preprocessing_fn, dict):
            named = dataset.preprocessing_fn | named
        if "text" in named and not trained.is_judged:
            named.setdefault("prompt", named.pop("text"))
        unpaired = {field: column for field, column in named.items() if field not in ("chosen", "rejected", "label")}
        template = Template(tokenizer) if tokenizer.chat_template else None

        def reader(rows: RowKind, columns: dict[str, str]) -> SampleReader:
            keys = dataset.model_copy(update={"columns": columns, "preprocessing_fn": None})
            return SampleReader(keys, KEY, rows, first_name_for(rows), template, tally, processor, needs_classes=False)

        single = RowKind.CLASS if trained.is_judged else RowKind.PROMPT
        self._readers = [reader(single, unpaired), reader(single, {})]
        # A pair may hold its prompt only inside its two answers.
        self._pairs = reader(RowKind.RANKED if trained.is_judged else RowKind.PAIR, named if "chosen" in named else {})

    def fits(self, names: Iterable[str]) -> bool:
        names = list(names)
        if "text" in map(plain, names):
            return True
        return any(reader.columns.fits(names) for reader in (*self._readers, self._pairs))

    def read(self, row: dict[str, Any], place: str, folder: str) -> tuple[Sample, ...]:
        if not row:
            raise EmptyRow
        if self._pairs.columns.fits(row):
            return self._pairs.read(row, place, folder).sides
        for reader in self._readers:
            if reader.reads(row):
                return reader.read(row, place, folder).sides
        texts = [value for name, value in row.items() if plain(name) == "text" or len(row) == 1]
        if texts:
            media = {name: value for name, value in row.items() if plain(name) in IMAGE_COLUMNS}
            return self._readers[-1].read(media | {"prompt": texts[0]}, place, folder).sides
        raise UnknownColumns(
            f"no column is known to hold the prompt. The columns are: {', '.join(map(str, row))}. Name it by adding "
            f"{KEY}.columns.prompt=NAME to the command."
        )

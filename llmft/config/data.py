"""The `train_loader` and `eval_loader` sections."""

import re
from collections import Counter
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from llmft.types.section import Count, Fraction, Integer, Positive, Section, Seed, Text, Texts

ColumnField = Literal[
    "prompt",
    "response",
    "messages",
    "tools",
    "system",
    "instruction",
    "input",
    "output",
    "text",
    "chosen",
    "rejected",
    "label",
    "image",
    "images",
]

WHERE_KEYS = {"path", "rows", "hf_name", "split", "hf_kwargs"}
STORED_ROWS = re.compile(r"[0-9a-f]{32}\.(jsonl|parquet)")
"""The name under which rows from Python lie in the cache."""
FORMAT_KEYS = ("chat", "system", "chat_template_kwargs", "target_responses", "target_prompts", "sample_by")
"""These decide what a row becomes. An eval set takes them from the training data, unless it has its own."""
# `apply_chat_template` keeps these for itself, so they would never reach the template.
_NOT_TEMPLATE_VARIABLES = re.compile(
    r"messages|conversations?|tools|chat_template|add_generation_prompt|continue_final_message|tokenize|padding"
    r"|truncation|max_length|return_\w+|tokenizer_kwargs|self"
)


def check_template_kwargs(kwargs: dict[str, Any]) -> None:
    for name in kwargs:
        if name == "continue_final_message":
            raise ValueError(f"a `prompt` that ends with an assistant message is continued without '{name}'; remove it")
        if _NOT_TEMPLATE_VARIABLES.fullmatch(name):
            raise ValueError(f"'{name}' is set by llmft, and is no switch of a chat template; remove it")


class DatasetKeys(Section):
    """The keys that a data set and a source of a mixture have in common."""

    path: Texts | None = None
    """A file, glob, folder or list of them; local or `s3://`."""
    rows: Text | None = None
    """Instead of `path`, in Python: a list of dicts, or a `datasets.Dataset`. A stored recipe has their digest."""
    hf_name: Text | None = None
    """Instead of `path`: a name or folder for `datasets.load_dataset`."""
    split: Text | None = None
    """The split of `hf_name`. Default: `train`, or `test` in an eval loader."""
    hf_kwargs: dict[str, Any] = {}
    """More arguments of `datasets.load_dataset`."""
    encoding: Text | None = None
    """The files' text encoding, such as `cp1250`. Default: the one that the bytes suggest."""
    delimiter: Text | None = None
    """The character between a table's cells, or `tab`. It makes a `.txt` file a table. Default: as the header shows."""
    sample_by: Literal["line", "paragraph", "document"] | None = None
    """What one row of a text file is. Default: `document` for `.md`, and `line` for `.txt`."""
    ignore_images: bool = False
    """Leave out the rows' image columns, although the model takes images."""
    columns: dict[ColumnField, Text] = {}
    """Maps a field to your column, as in `{prompt: question, response: answer}`. `a.b` is the key b in column a."""
    preprocessing_fn: Text | dict[str, Text] | None = None
    """`module:function`, which returns a row, a list of rows or None for each row; or a map like `columns`."""
    chat: bool | None = None
    """Send prompt/response rows through the chat template. Default: if there is one, unless a prompt is templated."""
    system: Text | None = None
    """A system message for rows that have none. Implies `chat`."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, as in `{enable_thinking: false}`. A row's column of this name wins."""
    max_seq_len: Count | None = None
    """Default: the top-level `max_seq_len`."""
    overlong: Literal["auto", "truncate", "drop", "error", "split"] = "auto"
    """For an example that is longer than `max_seq_len`. `auto` splits a text, keeps a chat's whole turns, drops any
    other row, and refuses to lose over 5% of the answers. `split` splits a text, and truncates other rows."""
    skip_bad_rows: bool = False
    """Skip and count malformed rows instead of stopping."""
    target_responses: Literal["all", "last"] = "all"
    """Which assistant turns carry loss."""
    target_prompts: str = "none"
    """Which prompts carry loss: `none`, `all`, or `length>=N`."""
    eval_fraction: Fraction = 0.0
    """The share of the training rows to hold out for evaluation, when there is no `eval_loader`."""
    hold_out_by: Literal["prompt", "row"] = "prompt"
    """`prompt` holds out all rows of a prompt together, so that none of them is trained on."""
    shuffle: bool = True
    """Draw a new order each epoch. Evaluation always runs in file order."""
    shuffle_seed: Seed | None = None
    """Default: `seed`."""
    packing_ratio: Literal["auto"] | Annotated[Positive, Field(ge=1)] | None = None
    """Multiplies the examples in a step. `auto` is `max_seq_len` over the mean example length."""
    eos_token_id: Integer | None = None
    """If given, must equal the tokenizer's."""
    bos_token_id: Integer | None = None
    """If given, must equal the tokenizer's."""

    @field_validator("rows", mode="before")
    @classmethod
    def _come_from_python(cls, value: Any) -> Any:
        if value is not None and not STORED_ROWS.fullmatch(str(value)):
            raise ValueError("only Python can give rows, as a list or a Dataset; put them in a file, and use path")
        return value

    @field_validator("target_prompts", "target_responses", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("target_prompts")
    @classmethod
    def _is_a_policy(cls, value: str) -> str:
        if not re.fullmatch(r"none|all|length>=\d+", value):
            raise ValueError(f"expected none, all or length>=N, got '{value}'")
        return value

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"'{name}' is no text encoding; write one such as utf-8, cp1250 or shift_jis") from None
        return name

    @field_validator("delimiter")
    @classmethod
    def _is_one_character(cls, delimiter: str | None) -> str | None:
        if delimiter in ("tab", "\\t"):  # YAML reads \t as a tab only between double quotes
            return "\t"
        if delimiter is not None and (len(delimiter) > 1 or delimiter in '"\r\n'):
            raise ValueError(f"expected tab, or one character that is no quote or line break, got {delimiter!r}")
        return delimiter

    @field_validator("chat_template_kwargs")
    @classmethod
    def _reach_the_template(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        check_template_kwargs(kwargs)
        return kwargs

    def order_seed(self, default: int) -> int | None:
        """Returns the seed of the data order, or None for the file's order. `default` is the top-level `seed`."""
        if not self.shuffle:
            return None
        return default if self.shuffle_seed is None else self.shuffle_seed

    def _check_where(self, start: str = "") -> None:
        if sum(map(bool, (self.path, self.hf_name, self.rows))) != 1:
            others = "rows, " if self.rows else ""
            raise ValueError(
                f"{start}give exactly one of {others}path (your files) and hf_name (a data set for `datasets`)"
            )
        if not self.hf_name and (self.split or self.hf_kwargs):
            raise ValueError(f"{start}split and hf_kwargs belong to hf_name; with path, name the split's file directly")


class MixSource(DatasetKeys):
    label: Text | None = None
    """Names this source in reports and metrics. Default: the name of its file or data set."""
    weight: Positive | None = None
    """Its share of the examples drawn, relative to the other weights. Without weights, an epoch has every row once."""
    max_examples: Count | None = None
    """Use only its first this many examples. `eval_fraction` is held out of those."""


class Dataset(DatasetKeys):
    mix: tuple[MixSource, ...] | None = None
    """Several data sets to draw from. Each inherits the keys beside `mix`."""

    @property
    def sources(self) -> list[MixSource]:
        """Each source of `mix` with its label and the keys that it inherits; without `mix`, this data set alone."""
        beside = {name: getattr(self, name) for name in self.model_fields_set - {"mix"}}
        if not self.mix:
            return [MixSource.model_construct(**beside)]
        sources = []
        taken = {source.label for source in self.mix}
        for source in self.mix:
            # A source that says where its rows are does not also inherit the other way of saying so.
            replaced: set[str] = set()
            if source.path or source.rows:
                replaced = WHERE_KEYS
            elif source.hf_name:
                replaced = {"path", "rows"}
            inherited = beside.keys() - source.model_fields_set - replaced
            source = source.model_copy(update={name: beside[name] for name in inherited})
            label = source.label or _default_label(source, taken)
            taken.add(label)
            sources.append(source.model_copy(update={"label": label}))
        return sources

    def shared(self, name: str) -> Any:
        """Returns the value of a key if all sources agree on it, or else the value beside `mix`."""
        value, *others = (getattr(source, name) for source in self.sources)
        return value if all(other == value for other in others) else getattr(self, name)

    @property
    def holds_out(self) -> bool:
        """Whether any source has an `eval_fraction`."""
        return any(source.eval_fraction for source in self.sources)

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        if self.mix is None:
            self._check_where()
            return self
        if not self.mix:
            raise ValueError("mix is empty; list its data sets, or remove it")
        for index, (written, source) in enumerate(zip(self.mix, self.sources, strict=True)):
            source._check_where(f"in mix.{index}, ")
            if written.packing_ratio:
                raise ValueError(f"mix.{index}.packing_ratio sets the size of every step; write it beside mix")
            if (source.weight is None) != (self.mix[0].weight is None):
                lacking = index if source.weight is None else 0
                raise ValueError(f"mix.{lacking} has no weight; give one to every source, or to none")
        for name in sorted(WHERE_KEYS):
            if (value := getattr(self, name)) and all(getattr(source, name) != value for source in self.sources):
                raise ValueError(f"no source of mix uses the {name} beside it; remove it, or make it a source")
        label, count = Counter(source.label for source in self.sources).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} sources of mix have the label '{label}'; give each one of its own")
        return self


def _default_label(source: MixSource, taken: set[str | None]) -> str:
    """Names a source after its file. `data/train.jsonl.gz` gives `train`, or `train-2` if that is taken."""
    where = source.path[0] if source.path else source.hf_name or ""
    name = PurePosixPath(re.split(r"[*?\[]", where)[0]).name.partition(".")[0].strip("-_") or "source"
    labels = (f"{name}-{number}" if number > 1 else name for number in range(1, len(taken) + 2))
    return next(label for label in labels if label not in taken)


class Loader(Section):
    name: Literal["finetuning"] = "finetuning"
    """Always `finetuning`."""
    label: Text | None = None
    """Names an eval loader when there are several."""
    dataset: Dataset
    drop_last: bool = False
    """Leave out an epoch's last, short step. Evaluation always counts every row."""


def written_sections(recipe_keys: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the keys of `train_loader.dataset` in a recipe as written, and then those of each source of its `mix`.

    A section that is absent, or is only an expression, is empty.
    """

    def section(value: Any) -> dict[str, Any]:
        return value if isinstance(value, dict) else {}

    dataset = section(section(recipe_keys.get("train_loader")).get("dataset"))
    mix = dataset.get("mix")
    return [dataset, *map(section, mix if isinstance(mix, list) else ())]

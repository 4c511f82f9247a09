"""The `train_loader` and `eval_loader` sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from llmft.config.section import Count, Fraction, Integer, Positive, Section, Seed, Text, Texts

ColumnField = Literal[
    "prompt", "response", "messages", "tools", "system", "instruction", "input", "output", "text", "chosen", "rejected"
]


class Dataset(Section):
    path: Texts | None = None
    """A file, glob, folder or list of them; local or `s3://`."""
    hf_name: Text | None = None
    """Instead of `path`: a name or folder for `datasets.load_dataset`."""
    split: Text | None = None
    """The split of `hf_name`. Default: `train`, or `test` in an eval loader."""
    hf_kwargs: dict[str, Any] = {}
    """More arguments of `datasets.load_dataset`."""
    columns: dict[ColumnField, Text] = {}
    """Maps a field to your column, as in `{prompt: question, response: answer}`."""
    preprocessing_fn: Text | dict[str, Text] | None = None
    """`module:function`, called on each row; or a map like `columns`."""
    chat: bool = False
    """Send prompt/response rows through the chat template."""
    system: Text | None = None
    """A system message for rows that have none. Implies `chat`."""
    max_seq_len: Count | None = None
    """Default: the top-level `max_seq_len`."""
    overlong: Literal["truncate", "drop", "error"] = "truncate"
    """What to do with an example that is longer than `max_seq_len`."""
    skip_bad_rows: bool = False
    """Skip and count malformed rows instead of stopping."""
    target_responses: Literal["all", "last"] = "all"
    """Which assistant turns carry loss."""
    target_prompts: str = "none"
    """Which prompts carry loss: `none`, `all`, or `length>=N`."""
    eval_fraction: Fraction = 0.0
    """The share of the training rows to hold out for evaluation, when there is no `eval_loader`."""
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

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.path) == bool(self.hf_name):
            raise ValueError("give exactly one of path (your files) and hf_name (a data set for `datasets`)")
        if self.path and (self.split or self.hf_kwargs):
            raise ValueError("split and hf_kwargs belong to hf_name; with path, name the split's file directly")
        return self


class Loader(Section):
    name: Literal["finetuning"] = "finetuning"
    """Always `finetuning`."""
    label: Text | None = None
    """Names an eval loader when there are several."""
    dataset: Dataset
    drop_last: bool = False
    """Leave out an epoch's last, short step. Evaluation always counts every row."""

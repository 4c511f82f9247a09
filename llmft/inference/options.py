"""The options of `eval` and `generate`, in a form that can be sent to other ranks. This module needs no torch."""

import json
from typing import Any, Self

from pydantic import BaseModel

from llmft.config.parallel import Fsdp, Layout
from llmft.io.user_code import trust_names_in


class Options(BaseModel):
    source: str
    recipe_keys: dict[str, Any] | None = None
    """The user's recipe, if it was given in Python. `source` is then its `save_folder`."""
    overrides: list[str] = []
    best: bool = False
    trust_remote_code: bool = False
    precision: str | None = None
    max_new_tokens: int = 512
    output: str | None = None

    @property
    def layout(self) -> Layout:
        """FSDP works for every model. `ModelLoader` uses tensor parallelism instead where the model allows it."""
        return Layout(precision=self.precision, kernels="unfused", fsdp_config=Fsdp())

    def vouch_for_its_code(self) -> None:
        trust_names_in([*self.overrides, json.dumps(self.recipe_keys, ensure_ascii=False)])

    def to_message(self) -> dict[str, Any]:
        return self.model_dump()

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> Self:
        return cls.model_validate(message)


class EvalOptions(Options):
    as_json: bool = False
    scores_only: bool = False
    server: str | None = None
    server_model: str | None = None


class GenerateOptions(Options):
    """With `input`, the `overrides` say how to read that file."""

    prompt: str | None = None
    images: list[str] = []
    system: str | None = None
    tools: list[dict[str, Any]] = []
    input: str | None = None
    is_from_python: bool = False
    """Whether `input` holds the prompts of `llmft.generate`, and is no file of the user's."""
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

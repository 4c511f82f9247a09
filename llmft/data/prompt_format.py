"""Records how training turned a prompt into tokens, so that inference does the same and can parse the answer.

Checkpoints and exports store the format as JSON:

    {"kind": "chat", "system": "Be brief.", "chat_template_kwargs": {"enable_thinking": false}}
"""

import datetime
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any, Literal, Self

from llmft.config import yaml_parsing
from llmft.config.data import Dataset, written_sections
from llmft.config.environment import Unresolved, leaves, resolve_the_rest
from llmft.config.recipe import Recipe
from llmft.data.chat.answers import AnswerParser, ParsedAnswer
from llmft.data.chat.messages import Conversation, Message
from llmft.data.chat.renderer import kwargs_key
from llmft.data.chat.templates import Template
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.images.marks import sources_of
from llmft.data.images.processor import ImageProcessor
from llmft.data.readers.rows import BadRow
from llmft.data.rows.samples import Completion, Sample, alpaca_prompt, with_system
from llmft.errors import RecipeError
from llmft.objectives.base import RowKind
from llmft.types.examples import Image

USAGE_FILE = "llmft.json"
"""The file in which an export has its format."""
_STORED = (
    "kind",
    "system",
    "chat_template_kwargs",
    "date",
    "rows",
    "has_images",
    "system_expression",
    "chat_template_kwargs_expression",
)


@dataclass(frozen=True)
class PromptFormat:
    kind: Literal["chat", "alpaca", "plain", "text"] = "plain"
    system: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    date: str | None = None
    """The day that the template printed in training, if it prints one."""
    rows: str | None = None
    """The name of the objective's `RowKind`. It is kept only for a head, and for a plug-in, whose code may be gone."""
    has_images: bool = False
    """Whether the training data had images."""
    system_expression: str | None = None
    """A value that came from `${oc.env:...}` may be a secret, so files hold its expression instead."""
    chat_template_kwargs_expression: str | dict[str, Any] | None = None
    stop_token_ids: tuple[int, ...] = ()
    """The tokens that end an answer in the training data. Files store them outside this format's JSON."""
    _templates: dict[Any, Template] = field(default_factory=dict, init=False, repr=False, compare=False)
    _parsers: dict[Any, AnswerParser] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_json(cls, stored: dict[str, Any], stop_token_ids: Iterable[int] = ()) -> Self:
        known = {name: stored[name] for name in _STORED if stored.get(name)}
        return cls(**known, stop_token_ids=tuple(stop_token_ids))

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED if getattr(self, name) or name == "system"}

    @property
    def day(self) -> "datetime.date | None":
        return datetime.date.fromisoformat(self.date) if self.date else None

    @property
    def row_kind(self) -> RowKind:
        return RowKind[self.rows or "SINGLE"]

    def stops(self, tokenizer: HfTokenizer) -> tuple[int, ...]:
        """Returns every token at which an answer ends. The tokenizer's EOS always does."""
        return tuple(dict.fromkeys([*self.stop_token_ids, tokenizer.eos_token_id]))

    def encode(
        self,
        tokenizer: HfTokenizer,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        template_kwargs: dict[str, Any] | None = None,
        expand: Callable[[str], str] = str,
    ) -> list[int]:
        """Returns the ids after which the model answers `messages`. Raises `BadRow` if they cannot be formatted.

        `template_kwargs` come from a row, and override those of training. `expand` puts in the tokens of images.
        """
        if self.kind == "chat":
            template = self._template(tokenizer, self.chat_template_kwargs | (template_kwargs or {}))
            text = template.render(with_system(messages, self.system), tools, prompt=True)
            return list(tokenizer(expand(text), add_special_tokens=False, verbose=False)["input_ids"])
        if len(messages) != 1 or messages[0]["role"] != "user":
            raise BadRow("this model was trained on single prompts without a chat template; give it one user message.")
        prompt = messages[0]["content"]
        return encode_plain(tokenizer, [alpaca_prompt(prompt) if self.kind == "alpaca" else prompt])[0]

    def encode_with_images(
        self, tokenizer: HfTokenizer, processor: ImageProcessor, conversation: Conversation
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Like `encode`, for messages that may have images."""
        messages = conversation.messages
        images = list(map(processor.open, sources_of(messages)))
        if images and self.kind != "chat":
            raise BadRow("this model was trained without a chat template, and images need one.")
        expand = partial(processor.expand, images=images)
        ids = self.encode(tokenizer, messages, conversation.tools, conversation.template_kwargs, expand)
        return ids, processor.place(ids, images)

    def to_judge(self, messages: list[Message]) -> Sample:
        """Returns the messages as a sample in the form that this classifier or reward model was trained on."""
        if self.kind == "chat":
            return Conversation(with_system(messages, self.system), template_kwargs=self.chat_template_kwargs)
        prompt, *answers = (message["content"] for message in messages if message["role"] != "system")
        return Completion(alpaca_prompt(prompt) if self.kind == "alpaca" else prompt, "".join(answers))

    def parse(
        self,
        tokenizer: HfTokenizer,
        prompt_ids: list[int],
        answer_ids: list[int],
        tools: list[dict[str, Any]] | None = None,
    ) -> ParsedAnswer:
        """Parses an answer, given without its stop token. Only a chat model's answer has reasoning and tool calls."""
        if self.kind != "chat":
            return ParsedAnswer(tokenizer.decode(answer_ids, skip_special_tokens=True))
        return self.parser(tokenizer).parse(tokenizer.decode(prompt_ids), tokenizer.decode(answer_ids), tools)

    def parser(self, tokenizer: HfTokenizer) -> AnswerParser:
        if tokenizer not in self._parsers:
            template = self._template(tokenizer, self.chat_template_kwargs) if tokenizer.chat_template else None
            self._parsers[tokenizer] = AnswerParser(tokenizer, template)
        return self._parsers[tokenizer]

    def _template(self, tokenizer: HfTokenizer, kwargs: dict[str, Any]) -> Template:
        """Templates are cached, because building one takes longer than rendering a prompt."""
        key = tokenizer, kwargs_key(kwargs)
        if key not in self._templates:
            self._templates[key] = Template(tokenizer, kwargs=kwargs)
        return self._templates[key]

    def without_environment(self, recipe: Recipe) -> "PromptFormat":
        """Returns a copy that is safe to store: values from the environment are replaced by their expressions."""
        public = self
        dataset = recipe.train_loader.dataset
        written = written_sections(resolve_the_rest(recipe.written))
        for settings, keys in zip([dataset, *(dataset.mix or ())], written, strict=False):
            system = keys.get("system")
            if _is_private(system) and settings.system and public.system == settings.system:
                public = replace(public, system=None, system_expression=system)
            kwargs = keys.get("chat_template_kwargs")
            used = public.chat_template_kwargs
            names = [name for name, value in settings.chat_template_kwargs.items() if used.get(name) == value]
            if isinstance(kwargs, dict):
                names = [name for name in names if _is_private(kwargs.get(name))]
                kwargs = {name: kwargs[name] for name in names}
            if names and _is_private(kwargs):
                others = {name: value for name, value in used.items() if name not in names}
                public = replace(public, chat_template_kwargs=others, chat_template_kwargs_expression=kwargs)
        return public

    def with_environment(self) -> "PromptFormat":
        """Returns a copy in which the stored expressions are resolved from the present environment."""
        restored = self
        if self.system_expression:
            restored = replace(restored, system=_resolved(self.system_expression, "system message"))
        if self.chat_template_kwargs_expression:
            private = _resolved(self.chat_template_kwargs_expression, "chat_template_kwargs")
            restored = replace(restored, chat_template_kwargs=private | self.chat_template_kwargs)
        return restored


def encode_plain(tokenizer: HfTokenizer, texts: list[str]) -> list[list[int]]:
    """Tokenises texts that more text will follow. An EOS that the tokenizer appends is dropped, as is a second BOS."""
    if not texts:
        return []
    bos = tokenizer.bos_token_id
    ends_with_eos = appends_eos(tokenizer)
    encoded = []
    for ids in tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]:
        if ends_with_eos:
            ids = ids[:-1]
        if ids[:2] == [bos, bos]:
            ids = ids[1:]
        encoded.append(ids)
    return encoded


def appends_eos(tokenizer: HfTokenizer) -> bool:
    return bool(tokenizer("a")["input_ids"][-1:] == [tokenizer.eos_token_id])


def of_mixture(formats: list[PromptFormat], shares: list[Fraction], dataset: Dataset) -> tuple[PromptFormat, list[str]]:
    """Returns the one format that generation uses after training on a mixture, and notices about that choice.

    Its kind is the commonest among the examples that have a prompt. Its system message and template arguments are those
    on which the sources of that kind agree, or else those beside `mix`.
    """
    share_of_kind: dict[Any, Fraction] = defaultdict(Fraction)
    for source, share in zip(formats, shares, strict=True):
        share_of_kind[source.kind] += share
    kind = max(share_of_kind, key=lambda kind: (kind != "text", share_of_kind[kind]))
    notices = []
    if len(share_of_kind.keys() - {"text"}) > 1:
        notices.append(
            f"the sources are formatted in several ways ({', '.join(share_of_kind)}); generation uses {kind}"
        )
    shared = {}
    for name in ("system", "chat_template_kwargs"):
        value, *others = (getattr(source, name) for source in formats if source.kind == kind)
        if any(other != value for other in others):
            value = getattr(dataset, name)
            notices.append(f"the sources differ in {name}; generation uses {'that beside mix' if value else 'none'}")
        shared[name] = value
    return PromptFormat(kind, **shared), notices


def _resolved(expression: Any, noun: str) -> Any:
    if (value := yaml_parsing.select({"value": expression}, "value")) is None:
        raise RecipeError(
            f"training's {noun} was {expression}, which is not set here. Set it as it was, since the model has "
            "learned to answer with it."
        )
    return value


def _is_private(written: Any) -> bool:
    return any(isinstance(leaf, Unresolved) for _, leaf in leaves(written))

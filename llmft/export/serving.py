"""Makes a server prompt and stop an exported model as training did.

A server knows only the chat template and the end token. So training's system message and template arguments become the
template's defaults, and a token that training has added to end answers becomes the EOS.
"""

import copy
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from llmft.checkpoint.reader import Checkpoint
from llmft.data.chat.templates import HISTORY_PROBES, Template
from llmft.data.encode.tokenizer import HfTokenizer, template_texts, tokenizer_from_files
from llmft.data.prompt_format import PromptFormat
from llmft.data.readers.rows import BadRow
from llmft.data.rows.samples import with_system
from llmft.errors import DataError
from llmft.model.loading.base import Base


@dataclass(frozen=True)
class Serving:
    tokenizer: HfTokenizer
    """Training's, with the changes."""
    is_changed: bool = False
    end_token_id: int | None = None
    """The new EOS, if there is one."""
    to_pass: list[str] = field(default_factory=list)
    """What a client must still do, since the export cannot do it."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, base: Base) -> "Serving":
        tokenizer = tokenizer_from_files(checkpoint.tokenizer_files, base.trust_remote_code)
        trained = PromptFormat.from_json(checkpoint.identity.prompt_format)
        if trained.kind != "chat":
            advice = "send prompts as plain text, to a completions endpoint: training did not use the chat template"
            return cls(tokenizer, to_pass=[advice] if tokenizer.chat_template and not base.labels else [])

        private = {
            "system message": trained.system_expression,
            "chat_template_kwargs": trained.chat_template_kwargs_expression,
        }
        to_pass = [
            f"pass training's {name}, which came from the environment" for name, given in private.items() if given
        ]
        template = tokenizer.chat_template
        if trained.system or trained.chat_template_kwargs:
            if with_defaults := _template_with_defaults(tokenizer, trained):
                tokenizer.chat_template = with_defaults
            else:
                to_pass.append("pass the system message and template arguments of the model card's example")
        end_token_id = None if base.labels else _added_end_token(tokenizer, checkpoint, base)
        if end_token_id is not None:
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end_token_id)
        return cls(tokenizer, template != tokenizer.chat_template or end_token_id is not None, end_token_id, to_pass)


def without_automatic_bos(tokenizer: HfTokenizer, prompt: str) -> str:
    """A server adds the BOS only if the tokenizer does. SmolLM2's does not, and its BOS also opens every turn."""
    adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    return prompt.removeprefix(tokenizer.bos_token) if adds_bos else prompt


def _template_with_defaults(tokenizer: HfTokenizer, trained: PromptFormat) -> Any:
    """Returns None unless the new template is seen to render what training did. Some take content only as parts."""
    for content in (trained.system, [{"type": "text", "text": trained.system}]):
        preamble = _preamble(content if trained.system else None, trained.chat_template_kwargs)
        candidate = copy.copy(tokenizer)
        if isinstance(named := tokenizer.chat_template, dict):
            candidate.chat_template = {name: preamble + text for name, text in named.items()}
        else:
            candidate.chat_template = preamble + named
        with suppress(BadRow, DataError):
            old = Template(tokenizer, kwargs=trained.chat_template_kwargs)
            new = Template(candidate)
            probes = [messages[:length] for messages, tools in HISTORY_PROBES if not tools for length in (2, -1)]
            if all(
                old.render(with_system(one, trained.system), prompt=True) == new.render(one, prompt=True)
                for one in probes
            ):
                return candidate.chat_template
    return None


def _preamble(system: Any, kwargs: dict[str, Any]) -> str:
    """Returns Jinja that writes nothing, and fills in only what the caller has not given."""
    defaults = {f"{name} is not defined": f"{name} = {_literal(value)}" for name, value in kwargs.items()}
    if system:
        message = _literal({"role": "system", "content": system})
        defaults['messages[0]["role"] not in ["system", "developer"]'] = f"messages = [{message}] + messages"
    return "".join(f"{{% if {lacks} %}}{{% set {default} %}}{{% endif %}}" for lacks, default in defaults.items())


def _literal(value: Any) -> str:
    """Jinja spells values as JSON does, but for null. The spaces keep two closing braces from ending the tag."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _added_end_token(tokenizer: HfTokenizer, checkpoint: Checkpoint, base: Base) -> int | None:
    """Returns the token that ends answers, if the base does not stop at it and the template does not use the EOS."""
    identity = checkpoint.identity
    known = {tokenizer.eos_token_id, *base.stop_token_ids(identity.base.config_overrides)}
    texts = template_texts(tokenizer)
    if not texts or any(re.search(r"\beos_token\b", text) for text in texts):
        return None
    template = Template(tokenizer)
    ends = [template.tokens.get(text) for text in template.answer_ends.texts]
    end = next((id_ for id_ in ends if id_ in identity.stop_token_ids), None)
    return None if end in known else end

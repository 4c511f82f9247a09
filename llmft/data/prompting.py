"""Turns a prompt into ids in one way, for training and for inference."""

from typing import Any

from llmft.data.chat.messages import Message
from llmft.data.chat.templates import Template
from llmft.data.readers.rows import BadRow
from llmft.data.samples import alpaca_prompt, with_system
from llmft.data.tokenizer import HfTokenizer
from llmft.errors import DataError


def encode_prompt(
    tokenizer: HfTokenizer,
    prompt_format: dict[str, Any],
    messages: list[Message],
    chat_template_kwargs: dict[str, Any] | None = None,
) -> list[int]:
    """The ids after which a model that was trained with `prompt_format` gives its answer to `messages`.

    `chat_template_kwargs` are a row's own, which win over those of training.
    """
    if prompt_format["kind"] == "chat":
        kwargs = prompt_format.get("chat_template_kwargs", {}) | (chat_template_kwargs or {})
        messages = with_system(messages, prompt_format.get("system"))
        try:
            text = Template(tokenizer, kwargs=kwargs).render(messages, prompt=True)
        except BadRow as error:
            raise DataError(f"The prompt cannot be formatted: {error}") from None
        ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids
    if len(messages) != 1 or messages[0]["role"] != "user":
        raise DataError("This model was trained on single prompts without a chat template; give it one user message.")
    prompt = messages[0]["content"]
    return encode_plain(tokenizer, [alpaca_prompt(prompt) if prompt_format["kind"] == "alpaca" else prompt])[0]


def encode_plain(tokenizer: HfTokenizer, texts: list[str]) -> list[list[int]]:
    """Tokenises texts that more text will follow, so it drops an EOS that the tokenizer appends, and a doubled BOS."""
    bos, ends_with_eos = tokenizer.bos_token_id, appends_eos(tokenizer)
    encoded = []
    for ids in tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"] if texts else ():
        ids = ids[:-1] if ends_with_eos else ids
        encoded.append(ids[1:] if ids[:2] == [bos, bos] else ids)
    return encoded


def appends_eos(tokenizer: HfTokenizer) -> bool:
    return bool(tokenizer("a")["input_ids"][-1:] == [tokenizer.eos_token_id])

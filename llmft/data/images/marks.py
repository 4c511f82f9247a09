"""Decides where in a conversation each of a row's images belongs.

A message's content stays one text, with `IMAGE_MARK` in the place of each image, and its `images` lists their sources.
"""

import os
import re
from collections.abc import Iterable
from typing import Any

from llmft.data.chat.messages import Conversation, Message
from llmft.data.chat.parts import IMAGE_MARK
from llmft.data.images.files import MOST_IMAGES, source_of
from llmft.data.readers.cells import is_filled, nested
from llmft.data.readers.rows import BadRow
from llmft.types.examples import Image, ImageSource

WRITTEN_MARK = "<image>"
_ANY_MARK = re.compile(f"{IMAGE_MARK}|{WRITTEN_MARK}")


def sources_in(cell: Any, folder: str) -> list[ImageSource]:
    """Reads a column that has one image, or a list of them."""
    cell = nested(cell)
    sources = (source_of(item, folder) for item in (cell if isinstance(cell, list) else [cell]) if is_filled(item))
    return [source for source in sources if source]


def has_written_marks(messages: list[Message]) -> bool:
    return any(WRITTEN_MARK in message["content"] for message in messages if message["role"] != "assistant")


def with_images(messages: list[Message], column_images: list[ImageSource], folder: str) -> list[Message]:
    """Gives the columns' images to the `<image>` marks and the parts that name none, in order.

    If there are no such places, they go before the first question, as in TRL.
    """
    if any(message["content"].count(IMAGE_MARK) != len(message.get("images", ())) for message in messages):
        raise BadRow("the text has the character U+FDD0, which stands for an image here. Remove it.")
    places = [_places_in(message, folder) for message in messages]
    open_places = sum(source is None for sources in places for source in sources)
    if column_images and not any(places):
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None:
            raise BadRow("the row has images, but no user's message to put them in.")
        question = messages[first] | {"content": IMAGE_MARK * len(column_images) + messages[first]["content"]}
        messages = [*messages[:first], question, *messages[first + 1 :]]
        places[first] = list(column_images)
    elif open_places != len(column_images):
        raise BadRow(
            f"the row's image columns have {len(column_images)}, but its messages have {open_places} places for one: "
            f"{WRITTEN_MARK} marks, or parts that name no image. Give each image one place."
        )
    if sum(map(len, places)) > MOST_IMAGES:
        raise BadRow(f"the row has more than the limit of {MOST_IMAGES} images. Split it.")

    waiting = iter(column_images)
    filled = []
    for message, sources in zip(messages, places, strict=True):
        if sources and message["role"] == "assistant":
            raise BadRow("an answer has an image, but the model writes only text. Move it into a user's message.")
        if sources:
            content = message["content"].replace(WRITTEN_MARK, IMAGE_MARK)
            message = message | {"content": content, "images": [source or next(waiting) for source in sources]}
        filled.append(message)
    return filled


def _places_in(message: Message, folder: str) -> list[ImageSource | None]:
    """Returns the image for each of the message's marks, or None for a mark whose image a column must give."""
    parts = iter(message.get("images", ()))
    marks = _ANY_MARK.findall(message["content"])
    if message["role"] == "assistant":  # In an answer, `<image>` is only text that speaks of the tag.
        marks = [mark for mark in marks if mark == IMAGE_MARK]
    return [source_of(next(parts), folder) if mark == IMAGE_MARK else None for mark in marks]


def sources_of(messages: list[Message]) -> list[ImageSource]:
    return [source for message in messages for source in message.get("images", ())]


def as_stored(conversation: Conversation) -> dict[str, Any]:
    """Returns the conversation's fields as JSON can hold them. Images lose their sources, but still render."""
    messages = [
        message | {"images": [None] * len(message["images"])} if "images" in message else message
        for message in conversation.messages
    ]
    return vars(conversation) | {"messages": messages}


def as_text(tokenizer: Any, ids: list[int], images: Iterable[Image], **options: Any) -> str:
    """Decodes tokens for people to read, with a few words in place of each image. Images beyond `ids` are ignored."""
    parts = []
    end = 0
    for image in images:
        if image.start >= 0 and image.stop <= len(ids):
            name = f" {os.path.basename(image.source)}" if isinstance(image.source, str) else ""
            parts.append(tokenizer.decode(ids[end : image.start], **options))
            parts.append(f"(image{name}, {image.size[0]}x{image.size[1]}, {image.length:,} tokens)")
            end = image.stop
    return "".join([*parts, tokenizer.decode(ids[end:], **options)])

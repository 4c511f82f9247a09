"""Finds where a prompt ends and its answers start, in rows that repeat a part of one in the other."""

import re

from llmft.data.chat.messages import Message, in_whole_turns
from llmft.data.chat.templates import shared_length
from llmft.data.readers.rows import BadRow
from llmft.data.tally import RowNotes

_ANSWER_HEADER = re.compile(
    r"(?:\n(?:### ?)?(?:Assistant|assistant)|\n### ?Response|\sASSISTANT):\n?"
    r"|<\|im_start\|>assistant\n|<\|assistant\|>\n?|assistant<\|end_header_id\|>\n\n|<start_of_turn>model\n|\[/INST\]"
)
_VAGUE_ANSWER_HEADER = re.compile(r"\n(?:### ?)?(?:A|AI|Answer|Bot|GPT|Model|Response):\n?", re.IGNORECASE)
"""These also occur inside an answer, so they count only in a text that has none of the others."""
_ENDS_WITH_A_HEADER = re.compile(rf"(?:{_ANSWER_HEADER.pattern})\s*(?:<think>\s*(?:</think>\s*)?)?\Z")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|User|Assistant):")


def join_answers(prompt: list[Message], sides: list[list[Message]], names: str, notes: RowNotes) -> list[list[Message]]:
    """Joins the prompt to each answer, giving one whole conversation for each.

    Without a prompt, each side is a whole conversation, and the prompt is the messages that they all start with.
    Assistant messages inside the prompt get `weight: 0`, so that only the answer is learned.
    """
    if prompt:
        prompt = _before_the_answer(prompt, sides, notes)
    else:
        shared = min(shared_length(sides[0], sides[-1]), min(map(len, sides)) - 1)
        prompt = sides[0][:shared]
        sides = [side[shared:] for side in sides]
    if not prompt or any(side[0]["role"] != "assistant" for side in sides):
        raise BadRow(f"{names} must follow one prompt, and go on from it with an assistant message.")
    return [in_whole_turns(unlearned(prompt) + side, notes) for side in sides]


def unlearned(messages: list[Message]) -> list[Message]:
    """Gives every assistant message `weight: 0`, which keeps it out of the loss."""
    return [{**message, "weight": 0} if message["role"] == "assistant" else message for message in messages]


def _before_the_answer(prompt: list[Message], sides: list[list[Message]], notes: RowNotes) -> list[Message]:
    """Returns the prompt without its last messages, if those repeat one of the answers."""

    def comparable(messages: list[Message]) -> list[tuple[object, ...]]:
        return [(message["role"], message["content"].strip(), message.get("tool_calls")) for message in messages]

    for side in sides:
        if comparable(prompt[-len(side) :]) == comparable(side):
            notes.note("the prompt's messages end with the answer, which is left out of the prompt")
            return prompt[: -len(side)]
    return prompt


def asks_for_an_answer(prompt: str) -> bool:
    """Whether the prompt ends as a well-known chat or instruction format does, so that it needs no template."""
    return _ENDS_WITH_A_HEADER.search(prompt[-100:]) is not None


def shared_prompt(texts: list[str]) -> str:
    """Returns the start that transcripts like `Human: ... Assistant: ...` share, up to its last header of an answer.

    The common prefix would be too long: `Assistant: Pear.` and `Assistant: Plum.` share the P.
    """
    pattern = _ANSWER_HEADER if _ANSWER_HEADER.search(texts[0]) else _VAGUE_ANSWER_HEADER
    ends = [header.end() for header in pattern.finditer(texts[0], 0, shared_length(texts[0], texts[-1]))]
    return texts[0][: max(ends, default=0)]


def transcript_messages(text: str) -> list[Message] | None:
    """Returns the turns of `Human: ... Assistant: ...`, or None for any other text."""
    before, *parts = _SPEAKER.split(text)
    if before or not parts:
        return None
    return [
        {"role": "assistant" if speaker == "Assistant" else "user", "content": content.strip()}
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]

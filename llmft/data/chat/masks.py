"""Finds the assistant's answers in a rendered conversation, for any chat template. They become the loss mask.

Searching for an answer's text fails when the user quotes it, and comparing longer and longer renderings fails when a
template rewrites earlier turns. So the conversation is rendered a second time, with a mark at the end of each message
and of each tool call's name. If taking the marks out gives the true rendering, they show where each message went.

An answer starts where the template's own generation prompt ends, and runs through the first end token after its last
mark. With a ChatML template, and with {0} and {1} standing for the marks:

    marked:  <|im_start|>user Hi{0}<|im_end|> <|im_start|>assistant Hello{1}<|im_end|>
    answer:                                                         Hello   <|im_end|>

A conversation whose answers cannot be found in this way is refused.
"""

import bisect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llmft.data.chat.messages import REASONING_KEYS, SYSTEM_ROLES, Conversation, Message
from llmft.data.chat.parts import IMAGE_MARK
from llmft.data.chat.templates import OTHER_TEMPLATE, TAG, Template
from llmft.data.chat.tools import tool_names
from llmft.data.readers.cells import check_characters
from llmft.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow

# A mark has only letters and digits, because those pass unchanged through `trim`, `tojson` and escaping.
_STEM = "zq7llmft"
_MARK = re.compile(rf"{_STEM}(?:(?P<message>\d+)(?:c(?P<call>\d+))?)?z")
"""Message 3 is marked `zq7llmft3z`, and its first tool call `zq7llmft3c0z`. This also matches `_QUOTED`."""
_QUOTED = f"{_STEM}z"
"""This goes before an end token inside a message's text, so that the token is not taken for the answer's end."""
_LAST_TAG = re.compile(rf"(?:{TAG})\Z")
_NOT_FOUND = (
    f"the answers cannot be told from the rest of the chat template's text. Change the row, or {OTHER_TEMPLATE}."
)
_Openings = dict[tuple[str, str], tuple[str, set[str]]]


@dataclass(frozen=True)
class Answer:
    """An answer's place in the rendered conversation, as `text[start:end]`."""

    start: int
    end: int
    is_learned: bool
    message: int
    """The index of the message that the answer comes from."""


@dataclass(frozen=True)
class Rendered:
    """A conversation as the chat template writes it, with the places of its answers."""

    conversation: Conversation
    text: str
    answers: list[Answer]
    end_texts: set[str]
    """The end tokens that closed the answers, as text."""
    notes: set[str]
    """Notices for the user about what the template left out, or what had to be added to its text."""
    unwritten_opening: str
    """The end of the generation prompt that the text does not have before its last answer."""
    altered: set[int]
    """The indices of the messages whose answer's text or opening is not as the model would write it."""
    repeated_answers: int = 0
    """How many of the first answers, with their prompts, are learned from another rendering of the conversation."""


class AnswerFinder:
    def __init__(self, template: Template) -> None:
        self.template = template
        answer_ends = template.answer_ends.texts
        call_ends = template.call_ends.texts
        self._any_end_pattern = _any_of({*answer_ends, *call_ends})
        self._answer_end_pattern = _any_of(answer_ends, unless_after=_QUOTED)
        self._call_end_pattern = _any_of(call_ends, unless_after=_QUOTED)

    def find(self, conversation: Conversation) -> Rendered:
        """Renders the conversation and locates its answers. Raises `BadRow` if that cannot be done with certainty."""
        messages = conversation.messages
        eos = self.template.eos
        marked_messages = [self._add_marks(message, index) for index, message in enumerate(messages)]
        text, marked = self._render(conversation, marked_messages)
        notes = _check_omissions(conversation, marked)

        answers: list[Answer] = []
        end_texts: set[str] = set()
        openings: _Openings = {}
        unwritten = ""
        altered: set[int] = set()
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            is_last = index == len(messages) - 1
            is_learned = message.get("weight") != 0
            start, unwritten = self._answer_start(marked, marked_messages, conversation.tools, index, openings)
            *earlier_parts, (start, end, end_text) = self._answer_parts(marked, marked_messages[index], index, start)
            for part_start, part_end, part_end_text in earlier_parts:
                answers.append(Answer(part_start, part_end, is_learned, index))
                if part_end_text:
                    end_texts.add(part_end_text)
            if end_text is None and is_last:
                ends = self.template.call_ends if "tool_calls" in message else self.template.answer_ends
                end_text = ends.to_append
                if end_text is None:
                    raise BadRow(_NOT_FOUND)
                if not message["content"].rstrip().endswith(end_text) or "tool_calls" in message:
                    text += end_text
                end = len(text)
                notes.add(f"the chat template does not end the last answer, so {end_text} is added to teach stopping")
            elif is_last and end_text not in self.template.tokens and eos in text[end:]:
                # Generation can stop only at a whole token, so the answer runs on to the EOS.
                end = text.index(eos, end) + len(eos)
                end_text = eos
            elif end_text is None and messages[index + 1]["role"] != "assistant":
                altered.add(index)
            if start >= end or (answers and start < answers[-1].start):
                raise BadRow(_NOT_FOUND)
            previous_end = answers[-1].end if answers else 0
            answers.append(Answer(_learned_start(message, text, start, end), end, is_learned, index))
            if end_text:
                end_texts.add(end_text)
            if unwritten or not is_written_whole(message, text[previous_end:end]):
                altered.add(index)
        return Rendered(conversation, text, answers, end_texts, notes, unwritten, altered)

    def _render(self, conversation: Conversation, marked_messages: list[Message]) -> tuple[str, "_MarkedText"]:
        """Renders without and with marks, and checks that the marks changed nothing else."""
        text = self.template.render(conversation.messages, conversation.tools)
        if len(text) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        check_characters(text, "the conversation")
        marked = _MarkedText(self.template.render(marked_messages, conversation.tools))
        if _MARK.sub("", marked.text) == text:
            return text, marked
        raise BadRow(_NOT_FOUND)

    def _add_marks(self, message: Message, index: int) -> Message:
        """Returns a copy of the message with a mark at the end of its text, and after each tool call's name."""
        marked = dict(message)
        content = self._quote_end_tokens(message["content"])
        # A template may trim the text, or test for a closing tag, so the mark goes in front of both.
        at = len(content.rstrip())
        if "images" in message:
            # After a last image the mark would be a part of its own, which changes what some templates write.
            at = len(content.replace(IMAGE_MARK, " ").rstrip()) or len(content)
        if message["role"] != "assistant" and (tag := _LAST_TAG.search(content, max(at - 64, 0), at)):
            at = len(content[: tag.start()].removesuffix(_QUOTED).rstrip())
        if content.strip() or message["role"] == "tool":
            marked["content"] = f"{content[:at]}{_STEM}{index}z{content[at:]}"
        if "tool_calls" in message:
            marked["tool_calls"] = []
            for number, call in enumerate(message["tool_calls"]):
                name = call["function"]["name"]
                arguments = self._quote_end_tokens(call["function"]["arguments"])
                function = {"name": f"{name}{_STEM}{index}c{number}z", "arguments": arguments}
                marked["tool_calls"].append({**call, "function": function})
        return marked

    def _quote_end_tokens(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._any_end_pattern.sub(lambda end: _QUOTED + end.group(), value)
        if isinstance(value, dict):
            return {self._quote_end_tokens(key): self._quote_end_tokens(item) for key, item in value.items()}
        return [self._quote_end_tokens(item) for item in value] if isinstance(value, list) else value

    def _answer_start(
        self,
        marked: "_MarkedText",
        messages: list[Message],
        tools: list[dict[str, Any]],
        index: int,
        openings: _Openings,
    ) -> tuple[int, str]:
        """Returns where the answer at `index` starts in the unmarked text, and the part of its opening that is missing.

        An opening is what the template writes between the previous message's mark and the answer when it is asked for a
        generation prompt. The answer starts where the real text stops agreeing with that opening. `openings` caches, by
        the previous message's role and its text after the mark, the opening and each part of it that has agreed.
        """
        first = marked.marks_by_message[index][0]
        content_start = _content_start(marked, first, messages[index])
        before = marked.before(first)
        if before is None:  # The conversation opens with this answer.
            if content_start is None:
                raise BadRow(_NOT_FOUND)
            return marked.unmarked_position(content_start), ""
        following = marked.text[before.end() : first.start()]
        # Rendering every prefix would take quadratic time, so a cached opening is reused if it agrees as far as before.
        previous = messages[index - 1]
        kind = (previous["role"], previous["content"].partition(before.group())[2])
        opening, agreed = openings.get(kind, ("", set()))
        shared = self.template.shared_start(opening, following)
        if index == len(messages) - 1 or shared not in agreed:
            _, found, fresh = self.template.render(messages[:index], tools, prompt=True).rpartition(before.group())
            if not found:
                raise BadRow(_NOT_FOUND)
            if fresh != opening:
                opening = fresh
                agreed = set()
            shared = self.template.shared_start(opening, following)
            openings[kind] = (opening, agreed | {shared})

        start = before.end() + len(shared)
        if shared != opening and content_start is not None:
            start = min(start, content_start)
        return marked.unmarked_position(start), opening[len(shared) :]

    def _answer_parts(
        self, marked: "_MarkedText", message: Message, index: int, start: int
    ) -> list[tuple[int, int, str | None]]:
        """Returns the start, end and end token of each part of an answer.

        There is one part, unless the template moves the text beside a tool call to after the call's result.
        """
        marks = marked.marks_by_message[index]
        if len(marks) == 1 or marks[-1]["call"] is not None or marked.after(marks[-2]) is marked.after(marks[-1]):
            pattern = self._call_end_pattern if "tool_calls" in message else self._answer_end_pattern
            return [(start, *self._answer_end(marked, marks, pattern))]
        if (moved_to := _content_start(marked, marks[-1], message)) is None:
            raise BadRow(_NOT_FOUND)
        return [
            (start, *self._answer_end(marked, marks[:-1], self._call_end_pattern)),
            (marked.unmarked_position(moved_to), *self._answer_end(marked, marks[-1:], self._answer_end_pattern)),
        ]

    def _answer_end(
        self, marked: "_MarkedText", marks: list[re.Match[str]], pattern: re.Pattern[str]
    ) -> tuple[int, str | None]:
        """Returns where the answer with these marks ends in the unmarked text, and its end token if it has one."""
        last = marks[-1]
        if any(mark["message"] != last["message"] for mark in marked.between(marks[0], last)):
            raise BadRow(_NOT_FOUND)
        following = marked.after(last)
        limit = following.start() if following else len(marked.text)
        if found := pattern.search(marked.text, last.end(), limit):
            return marked.unmarked_position(found.end()), found.group()
        if last["call"] is not None and following:  # Nothing shows where the call's arguments stop.
            raise BadRow(_NOT_FOUND)
        return marked.unmarked_position(last.end()), None


class _MarkedText:
    """The rendering that has marks in it, with an index of where they are."""

    def __init__(self, text: str) -> None:
        self.text = text
        # Where each mark ends, and how many characters of marks the text has up to there.
        self._ends = [0]
        self._removed = [0]
        self._marks: list[re.Match[str]] = []
        self.marks_by_message: dict[int, list[re.Match[str]]] = {}
        """Each message's marks, where they first appear: a template may repeat a tool's name above its result."""
        self.found: set[str] = set()
        for mark in _MARK.finditer(text):
            self._ends.append(mark.end())
            self._removed.append(self._removed[-1] + len(mark.group()))
            if mark["message"] is not None:
                self._marks.append(mark)
                if mark.group() not in self.found:
                    self.marks_by_message.setdefault(int(mark["message"]), []).append(mark)
                self.found.add(mark.group())

    def unmarked_position(self, position: int) -> int:
        """Returns the same position in the text without marks."""
        return position - self._removed[bisect.bisect_right(self._ends, position) - 1]

    def before(self, mark: re.Match[str]) -> re.Match[str] | None:
        index = self._index(mark)
        return self._marks[index - 1] if index else None

    def after(self, mark: re.Match[str]) -> re.Match[str] | None:
        """Returns the next mark that belongs to another message."""
        later = (self._marks[at] for at in range(self._index(mark) + 1, len(self._marks)))
        return next((other for other in later if other["message"] != mark["message"]), None)

    def between(self, first: re.Match[str], last: re.Match[str]) -> list[re.Match[str]]:
        return self._marks[self._index(first) : self._index(last)]

    def _index(self, mark: re.Match[str]) -> int:
        return bisect.bisect_left(self._marks, mark.start(), key=re.Match.start)


def _content_start(marked: _MarkedText, mark: re.Match[str], message: Message) -> int | None:
    """Returns where the text that ends at this mark begins, if the template wrote it unchanged."""
    content, is_its_mark, _ = message["content"].lstrip().partition(mark.group())
    return mark.start() - len(content) if is_its_mark and marked.text.endswith(content, 0, mark.start()) else None


def _any_of(texts: Iterable[str], unless_after: str = "") -> re.Pattern[str]:
    """Returns a pattern for any of the texts, which prefers the longest. Without texts, it matches nothing."""
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
    return re.compile(f"(?<!{unless_after})(?:{choices})" if unless_after else choices)


def _check_omissions(conversation: Conversation, marked: _MarkedText) -> set[str]:
    """Raises `BadRow` if the template left out a part of an answer, or something that an answer depends on.

    Training on the rest would teach the model to answer what it was not asked. Returns notices about lesser gaps.
    """
    notes = set()
    for index, message in enumerate(conversation.messages):
        role = message["role"]
        calls = message.get("tool_calls", ())
        missing = sum(f"{_STEM}{index}c{number}z" not in marked.found for number in range(len(calls)))
        if missing:
            what = "tool calls" if missing == len(calls) else "more than one tool call in a message"
            raise BadRow(
                f"the chat template does not render {what}, so message {index + 1} would not be learned as written. "
                f"Use a model whose template supports tools, or {OTHER_TEMPLATE} that does."
            )
        if f"{_STEM}{index}z" in marked.found or not message["content"].strip():
            continue
        if calls:
            notes.add("the chat template leaves out the text beside a tool call")
        elif role in SYSTEM_ROLES:
            raise BadRow(
                f"the chat template leaves out the {role} message, so the model would never see it. Put its text in "
                f"the first question, or {OTHER_TEMPLATE} that renders it."
            )
        else:
            raise BadRow(
                f"the chat template leaves out message {index + 1}, whose role is {role}. Change the row, or "
                f"{OTHER_TEMPLATE} that renders it."
            )
    # The calls' names are removed, so that a tool which is only called does not count as listed.
    unmarked = re.sub(rf"(?<![\w.-])[\w.-]*{_STEM}\d+c\d+z", "", marked.text) if conversation.tools else ""
    if any(name not in unmarked for name in tool_names(conversation.tools)):
        raise BadRow(
            "the chat template leaves out the list of tools, so the model would never see it. Describe them in the "
            f"system message, use a model whose template supports tools, or {OTHER_TEMPLATE} that does."
        )
    return notes


def _learned_start(message: Message, text: str, start: int, end: int) -> int:
    """Returns where the learned part of the answer in `text[start:end]` begins, after any that the prompt gave."""
    if not (count := message.get("given")):
        return start
    given = message["content"][:count].strip()
    rest = message["content"][count:].strip()
    if (at := text.find(given, start, end)) >= 0:
        return at + len(given)
    if rest and (at := text.rfind(rest, start, end)) >= 0:  # The template has dropped the reasoning that was given.
        return at
    raise BadRow(_NOT_FOUND)


def is_written_whole(message: Message, rendered: str, with_reasoning_key: bool = True) -> bool:
    """Whether the template kept an answer's text and its reasoning. The text beside a call may go elsewhere."""
    thought, _, answer = message["content"].rpartition("</think>")
    parts = [thought.replace("<think>", "", 1), "" if "tool_calls" in message else answer]
    if with_reasoning_key:
        parts += [message[key] for key in REASONING_KEYS if key in message][:1]
    return all(part.strip() in rendered for part in parts)

"""Finds the answers in a rendered conversation, for any chat template.

Searching for an answer's text fails when the user quotes it, and comparing longer and longer renderings fails when
a template rewrites earlier turns. So the conversation is rendered a second time with a mark at the end of each
message and tool call. If that is the true rendering once the marks are taken out, the marks say where each message
went. An answer starts where the template's own generation prompt ends, and runs through the first end token after
its last mark. What cannot be shown in this way is refused.
"""

import bisect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from llmft.data.chat.messages import REASONING_KEYS, Conversation, Message, check_characters
from llmft.data.chat.templates import OTHER_TEMPLATE, TAG, Template
from llmft.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, excerpt

# Letters and digits pass unchanged through `trim`, `tojson` and escaping.
_STEM = "zq7llmft"
_MARK = re.compile(rf"{_STEM}(?:(\d+)(?:c(\d+))?)?z")
_QUOTED = f"{_STEM}z"
"""Stands before an end token that the data, not the template, wrote."""
_LAST_TAG = re.compile(rf"(?:{TAG})\Z")
_NOT_FOUND = (
    f"the answers cannot be told from the rest of the chat template's text. Change the row, or {OTHER_TEMPLATE}."
)


@dataclass(frozen=True)
class Answer:
    start: int
    end: int
    is_learned: bool


@dataclass(frozen=True)
class Rendered:
    text: str
    answers: list[Answer]
    end_texts: set[str]
    """What closed the answers."""
    notes: set[str]
    """What the template left out, or what was added to it."""


class AnswerFinder:
    def __init__(self, template: Template) -> None:
        self.template = template
        ends = {*template.answer_ends[0], *template.call_ends[0]}
        self._any_end = _any_of(ends)
        self._answer_end = _any_of(template.answer_ends[0], unless_after=_QUOTED)
        self._call_end = _any_of(template.call_ends[0], unless_after=_QUOTED)

    def find(self, conversation: Conversation) -> Rendered:
        messages, tools, eos = conversation.messages, conversation.tools, self.template.eos
        marked_messages = [self._marked(message, index) for index, message in enumerate(messages)]
        text, marked = self._render(conversation, marked_messages)
        notes = _left_out(conversation, marked)

        answers: list[Answer] = []
        end_texts: set[str] = set()
        openings: dict[str, tuple[str, str]] = {}
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            start = self._start(marked, marked_messages, tools, index, openings, notes)
            *earlier_parts, (start, end, end_text) = self._parts(marked, marked_messages[index], index, start)
            for part in earlier_parts:
                answers.append(Answer(part[0], part[1], message.get("weight") != 0))
                end_texts |= {part[2]} if part[2] else set()
            if end_text is None and index == len(messages) - 1:
                end_text = (self.template.call_ends if "tool_calls" in message else self.template.answer_ends)[1]
                if end_text is None:
                    raise BadRow(_NOT_FOUND)
                if not message["content"].rstrip().endswith(end_text) or "tool_calls" in message:
                    text += end_text
                end = len(text)
                notes.add(f"the chat template does not end the last answer, so {end_text} is added to teach stopping")
            elif index == len(messages) - 1 and end_text not in self.template.tokens and eos in text[end:]:
                end, end_text = text.index(eos, end) + len(eos), eos  # generation can stop only at a whole token
            elif end_text is None and messages[index + 1]["role"] != "assistant":
                notes.add("the chat template has no end token after earlier answers, so only the last teaches stopping")
            if start >= end or (answers and start < answers[-1].start):
                raise BadRow(_NOT_FOUND)
            answers.append(Answer(start, end, message.get("weight") != 0))
            end_texts |= {end_text} if end_text else set()
            notes |= _changes(message, text[answers[-2].end if len(answers) > 1 else 0 : end])
        return Rendered(text, answers, end_texts, notes)

    def _render(self, conversation: Conversation, marked_messages: list[Message]) -> tuple[str, "_MarkedText"]:
        text = self.template.render(conversation.messages, conversation.tools)
        if len(text) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LARGE)
        check_characters(text, "the conversation")
        marked = _MarkedText(self.template.render(marked_messages, conversation.tools))
        if _MARK.sub("", marked.text) == text:
            return text, marked
        raise BadRow(_NOT_FOUND)

    def _marked(self, message: Message, index: int) -> Message:
        marked = dict(message)
        content = self._quoting(message["content"])
        # A template may trim the text, or test for a closing tag, so the mark goes in front of both.
        at = len(content.rstrip())
        if message["role"] != "assistant" and (tag := _LAST_TAG.search(content, max(at - 64, 0), at)):
            at = len(content[: tag.start()].removesuffix(_QUOTED).rstrip())
        if content.strip() or message["role"] == "tool":
            marked["content"] = f"{content[:at]}{_STEM}{index}z{content[at:]}"
        if "tool_calls" in message:
            marked["tool_calls"] = []
            for number, call in enumerate(message["tool_calls"]):
                name, arguments = call["function"]["name"], self._quoting(call["function"]["arguments"])
                function = {"name": f"{name}{_STEM}{index}c{number}z", "arguments": arguments}
                marked["tool_calls"].append({**call, "function": function})
        return marked

    def _quoting(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._any_end.sub(lambda end: _QUOTED + end.group(), value)
        if isinstance(value, dict):
            return {self._quoting(key): self._quoting(item) for key, item in value.items()}
        return [self._quoting(item) for item in value] if isinstance(value, list) else value

    def _start(
        self,
        marked: "_MarkedText",
        messages: list[Message],
        tools: list[dict[str, Any]],
        index: int,
        openings: dict[str, tuple[str, str]],
        notes: set[str],
    ) -> int:
        first = marked.own[index][0]
        content_start = _content_start(marked, first, messages[index])
        before = marked.before(first)
        if before is None:  # the conversation opens with this answer
            if content_start is None:
                raise BadRow(_NOT_FOUND)
            return marked.plain(content_start)
        following = marked.text[before.end() : first.start()]
        # Rendering every prefix is quadratic, so an opening that fits as well as it did before is used again.
        role = messages[index - 1]["role"]
        opening, shared = openings.get(role, ("", None))
        if index == len(messages) - 1 or self.template.shared_start(opening, following) != shared:
            _, found, opening = self.template.render(messages[:index], tools, prompt=True).rpartition(before.group())
            if not found:
                raise BadRow(_NOT_FOUND)
        shared = self.template.shared_start(opening, following)
        if role != "assistant":
            openings[role] = (opening, shared)

        start = before.end() + len(shared)
        if shared != opening:
            start = start if content_start is None else min(start, content_start)
            if index == len(messages) - 1 and role != "assistant" and opening[len(shared) :].strip():
                notes.add(
                    f"at inference the chat template opens an answer with {excerpt(opening[len(shared) :])}, which it "
                    "does not write before these answers"
                )
        return marked.plain(start)

    def _parts(
        self, marked: "_MarkedText", message: Message, index: int, start: int
    ) -> list[tuple[int, int, str | None]]:
        """Each part's start, end and end token. There are two if the text beside a call is moved past its result."""
        own = marked.own[index]
        if len(own) == 1 or own[-1][2] is not None or marked.after(own[-2]) is marked.after(own[-1]):
            return [(start, *self._end(marked, own, self._call_end if "tool_calls" in message else self._answer_end))]
        if (moved_to := _content_start(marked, own[-1], message)) is None:
            raise BadRow(_NOT_FOUND)
        return [
            (start, *self._end(marked, own[:-1], self._call_end)),
            (marked.plain(moved_to), *self._end(marked, own[-1:], self._answer_end)),
        ]

    def _end(self, marked: "_MarkedText", own: list[re.Match[str]], pattern: re.Pattern[str]) -> tuple[int, str | None]:
        last = own[-1]
        if any(mark[1] != last[1] for mark in marked.between(own[0], last)):
            raise BadRow(_NOT_FOUND)
        following = marked.after(last)
        limit = following.start() if following else len(marked.text)
        if found := pattern.search(marked.text, last.end(), limit):
            return marked.plain(found.end()), found.group()
        if last[2] is not None and following:  # nothing says where the call's arguments stop
            raise BadRow(_NOT_FOUND)
        return marked.plain(last.end()), None


class _MarkedText:
    def __init__(self, text: str) -> None:
        self.text = text
        self._ends, self._removed = [0], [0]
        self._marks: list[re.Match[str]] = []
        self.own: dict[int, list[re.Match[str]]] = {}
        """Each message's marks, where they first appear: a template may repeat a tool's name above its result."""
        self.found: set[str] = set()
        for mark in _MARK.finditer(text):
            self._ends.append(mark.end())
            self._removed.append(self._removed[-1] + len(mark.group()))
            if mark[1] is not None:
                self._marks.append(mark)
                if mark.group() not in self.found:
                    self.own.setdefault(int(mark[1]), []).append(mark)
                self.found.add(mark.group())

    def plain(self, position: int) -> int:
        """The same position in the text without marks."""
        return position - self._removed[bisect.bisect_right(self._ends, position) - 1]

    def before(self, mark: re.Match[str]) -> re.Match[str] | None:
        return self._marks[at - 1] if (at := self._index(mark)) else None

    def after(self, mark: re.Match[str]) -> re.Match[str] | None:
        """The next mark of another message."""
        later = (self._marks[at] for at in range(self._index(mark) + 1, len(self._marks)))
        return next((other for other in later if other[1] != mark[1]), None)

    def between(self, first: re.Match[str], last: re.Match[str]) -> list[re.Match[str]]:
        return self._marks[self._index(first) : self._index(last)]

    def _index(self, mark: re.Match[str]) -> int:
        return bisect.bisect_left(self._marks, mark.start(), key=re.Match.start)


def _content_start(marked: _MarkedText, mark: re.Match[str], message: Message) -> int | None:
    """Where the text that ends at this mark begins, if the template wrote it unchanged."""
    content, is_its_mark, _ = message["content"].lstrip().partition(mark.group())
    return mark.start() - len(content) if is_its_mark and marked.text.endswith(content, 0, mark.start()) else None


def _any_of(texts: Iterable[str], unless_after: str = "") -> re.Pattern[str]:
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
    return re.compile(f"(?<!{unless_after})(?:{choices})" if unless_after else choices)


def _left_out(conversation: Conversation, marked: _MarkedText) -> set[str]:
    """A missing instruction is told. A missing question, answer or call would teach nonsense, and is refused."""
    notes = set()
    for index, message in enumerate(conversation.messages):
        role, calls = message["role"], message.get("tool_calls", ())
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
        elif role in ("system", "developer"):
            notes.add(f"the chat template leaves out the {role} message, so the model does not see it in training")
        else:
            raise BadRow(
                f"the chat template leaves out message {index + 1}, whose role is {role}. Change the row, or "
                f"{OTHER_TEMPLATE} that renders it."
            )
    names = (tool.get("function", tool) for tool in conversation.tools)
    unmarked = re.sub(rf"(?<![\w.-])[\w.-]*{_STEM}\d+c\d+z", "", marked.text) if conversation.tools else ""
    if any(isinstance(tool, dict) and str(tool.get("name", "")) not in unmarked for tool in names):
        notes.add("the chat template leaves out the list of tools, so the model does not see it in training")
    return notes


def _changes(message: Message, rendered: str) -> set[str]:
    """What became of an answer's own words."""
    thought, closed, answer = message["content"].rpartition("</think>")
    thoughts = [thought.replace("<think>", "", 1)] if closed else []
    thoughts += [message[key] for key in REASONING_KEYS if key in message][:1]
    notes = set()
    if any(thought.strip() not in rendered for thought in thoughts):
        notes.add("the chat template leaves out the reasoning of some answers, so that reasoning is not learned")
    if answer.strip() not in rendered and "tool_calls" not in message:
        notes.add("the chat template rewrites or shortens the text of an answer")
    return notes

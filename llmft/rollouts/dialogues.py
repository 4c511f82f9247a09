"""Keeps a rollout's tokens and its messages in step: it parses each answer, and puts the replies after it.

What the model has sampled stays token ids. Only what the template writes between two answers is encoded:

    prompt │ <tool_call>...</tool_call><|im_end|> │ \\n<|im_start|>user\\n<tool_response>...assistant\\n │ It is 42.
           │ sampled                              │ encoded                                          │ sampled

Some templates write an earlier turn differently once the conversation goes on, for example without its reasoning. The
model will be served that way, so the next turn then starts a new fork, whose prompt is the template's own text.
"""

import re
from dataclasses import replace
from functools import cache
from typing import Any

from llmft.data.chat.messages import Conversation, Message
from llmft.data.chat.parts import with_parts
from llmft.data.chat.renderer import ChatRenderer, without_repeats
from llmft.data.chat.templates import Template
from llmft.data.chat.tools import tool_names
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.images.processor import ImageProcessor
from llmft.data.prompt_format import PromptFormat
from llmft.data.readers.rows import BadRow
from llmft.data.tally import RowNotes
from llmft.engine.sampling import Generation
from llmft.rollouts.episode import Episode, Fork
from llmft.rollouts.tools import Result, Schema, encodable
from llmft.types.examples import DERIVED, Example, Image

_MARK = "llmftFirstReply"
_CHARACTERS_IN_A_TOKEN = 16  # a generous bound, so that a flood is refused without being tokenised whole


class Dialogues:
    def __init__(self, tokenizer: HfTokenizer, processor: ImageProcessor | None, prompt_format: PromptFormat) -> None:
        self._processor = processor
        self._tokenizer = tokenizer
        self.parser = prompt_format.parser(tokenizer)
        self._renderer = ChatRenderer(tokenizer, prompt_format.day, {}) if tokenizer.chat_template else None

    def start(self, row: Example, tools: list[Schema] | None = None, observation: str | None = None) -> Episode:
        """Begins a rollout. `tools` is None except for an agent. Raises `BadRow` if the template refuses the prompt."""
        derived = row.values[DERIVED]
        (tokens,) = row.sequences
        fork = Fork(tokens.ids[:-1].tolist(), tokens.images)  # the last token is a placeholder for the answer
        if "conversation" not in derived:
            return Episode([fork], row.values["prompt"], None)
        conversation = Conversation(**derived["conversation"])
        prompt = row.values["prompt"]
        offered = conversation.tools + (tools or [])
        if tools is not None:
            conversation = self._for_an_agent(conversation, tools, observation)
            assert self._renderer is not None
            fork = self._fork(self._renderer.generation_prompt(conversation), tokens.images)
            prompt = [*map(with_parts, conversation.messages[:-1]), *filter(None, [conversation.prefill])]
        conversation = replace(conversation, messages=conversation.messages[:-1])
        expects_calls = bool(offered) or "reference" in derived  # A row has a `reference` if its answer is a call.
        return Episode([fork], prompt, conversation, offered if expects_calls else None)

    def _for_an_agent(self, conversation: Conversation, tools: list[Schema], observation: str | None) -> Conversation:
        """Adds the tools to the row's own, and the observation to its last message, as TRL does."""
        template = self._template(conversation)
        offered = tool_names(tools)
        others = [tool for tool in conversation.tools if tool_names([tool])[0] not in offered]
        *earlier, last, placeholder = conversation.messages
        if observation:
            last = last | {"content": last["content"] + _with_broken_markup(observation, self._turn_markup(template))}
        conversation = replace(conversation, messages=[*earlier, last, placeholder], tools=others + tools)
        return without_repeats(conversation, template, RowNotes())

    def add_answer(self, episode: Episode, generation: Generation) -> None:
        """Adds a sampled answer to the rollout, as tokens, as text and as a parsed message."""
        fork = episode.forks[-1]
        conversation = episode.conversation
        prompt = self._tokenizer.decode(fork.all_ids)
        if conversation and conversation.prefill:
            _, opening, reasoning = conversation.prefill["content"].rpartition("<think>")
            if opening and reasoning.strip() and "</think>" not in reasoning:
                prompt += opening  # the parser looks only at how the prompt ends
        answer = self._tokenizer.decode(generation.answer_ids)
        parsed = self.parser.parse(prompt, answer, episode.tools or None, expects_calls=episode.tools is not None)
        episode.messages.append(parsed.as_message())
        episode.texts.append(self._tokenizer.decode(generation.answer_ids, skip_special_tokens=True))
        episode.is_cut_off = generation.finish_reason == "length"
        fork.add_sampled(generation)

    def for_rewards(self, episode: Episode) -> list[Message]:
        """Returns the messages as TRL gives them: an answer is taken apart only as far as its format has parts."""
        if self.parser.reads_reasoning:
            return episode.messages
        return [
            message if "tool_calls" in message or message["role"] != "assistant" else _answer(text)
            for message, text in zip(episode.messages, episode.texts, strict=True)
        ]

    def add_results(self, episode: Episode, results: list[Result], most_tokens: int, room: int) -> None:
        """Puts the results after the last answer, or marks the rollout as cut off if no further answer fits.

        The results may take `most_tokens`, and the whole sequence `room`.
        """
        conversation = episode.conversation
        assert conversation is not None
        template = self._template(conversation)
        fork = episode.forks[-1]
        results = self._bounded(min(most_tokens, (room - len(fork.all_ids)) // 2), results, template)
        episode.errors += [result.text for result in results if result.is_error]
        replies = [_as_message(result) for result in results]

        answer = self.for_rewards(episode)[-1]
        history, between = self._continued(conversation, answer, replies, template)
        if between is None:
            fork = self._fork(template.render(history, conversation.tools, prompt=True), fork.images)
        if len(fork.all_ids) + len(between or ()) >= room:
            episode.is_cut_off = True
            return
        if between is None:
            episode.forks.append(fork)
        else:
            fork.add_given(between)
        episode.conversation = replace(conversation, messages=history, prefill=None)
        episode.messages += replies
        episode.texts += [reply["content"] for reply in replies]

    def _continued(
        self, conversation: Conversation, answer: Message, replies: list[Message], template: Template
    ) -> tuple[list[Message], list[int] | None]:
        """Returns the new history, and the ids up to the next answer. Those are None if the rollout must fork."""

        def render(messages: list[Message]) -> str:
            return template.render(messages, conversation.tools, prompt=True)

        earlier = conversation.messages
        if conversation.prefill:
            answer = answer | {"content": conversation.prefill["content"] + answer["content"]}
        written, replies = _for_a_template(answer, replies, len(earlier))
        try:
            after = render([*earlier, written, *replies])
        except BadRow:  # Llama 3 takes one call at a time, and gpt-oss no content beside a call and its reasoning
            written |= {"content": "", "tool_calls": written["tool_calls"][:1]} if "tool_calls" in written else {}
            after = render([*earlier, written, *replies])
        history = [*earlier, written, *replies]

        before = render(earlier)
        reasoning = answer.get("reasoning_content", "") if self.parser.reads_reasoning else ""
        # The sampled tokens can stay only if the template keeps all that was before the answer, and its reasoning.
        is_kept = after.startswith(before) and reasoning in after[len(before) :]
        # The answer's end token is the last one before the first reply, which a mark makes easy to find.
        up_to_replies = render([*earlier, written, replies[0] | {"content": _MARK}, *replies[1:]]).rpartition(_MARK)[0]
        ends = [end for end in template.call_ends.texts + template.answer_ends.texts if end in template.tokens]
        end_at = max(map(up_to_replies.rfind, ends), default=-1)
        if not is_kept or end_at < len(before):
            return history, None
        # The end token was sampled, so it is dropped. Encoding from it stops a tokenizer from adding a leading space.
        return history, self._encode(after[end_at:])[1:]

    def _bounded(self, most_tokens: int, results: list[Result], template: Template) -> list[Result]:
        """Returns the results with their markup broken up, and with errors in place of the longest if not all fit."""
        most_characters = _CHARACTERS_IN_A_TOKEN * (most_tokens + 1)
        texts = [_with_broken_markup(result.text[:most_characters], template.markup) for result in results]
        encoded = list(map(self._encode, texts))
        markup_ids = {template.tokens[text] for text in template.markup if text in template.tokens}
        bounded = list(results)
        left = most_tokens
        for at in sorted(range(len(results)), key=lambda at: len(encoded[at])):
            result = results[at]
            if not markup_ids.isdisjoint(encoded[at]):  # The tokenizer's normaliser has rebuilt a control token.
                result = Result.error("The result has control tokens.", result.tool)
            elif not result.is_error and (len(encoded[at]) > left or len(result.text) > most_characters):
                start = self._tokenizer.decode(encoded[at][: max(left, 0) // 4])
                result = Result.error(f"The result is too long. It starts: {start}", result.tool)
            bounded[at] = replace(result, text=_with_broken_markup(result.text, template.markup))
            left -= len(self._encode(bounded[at].text))
        return bounded

    def _turn_markup(self, template: Template) -> list[str]:
        """Returns the markup without the tags of calls and reasoning, which an environment's instructions may name."""
        return [text for text in template.markup if not re.search("think|tool_call", text)]

    @property
    def template(self) -> Template:
        assert self._renderer is not None
        return self._renderer.template

    def _template(self, conversation: Conversation) -> Template:
        assert self._renderer is not None
        return self._renderer.template_for(conversation)

    def _fork(self, prompt: str, images: tuple[Image, ...]) -> Fork:
        if not self._processor:
            return Fork(self._encode(prompt))
        ids = self._encode(self._processor.expand(prompt, images))
        return Fork(ids, self._processor.place(ids, images))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(encodable(text), add_special_tokens=False, verbose=False)["input_ids"])


def _with_broken_markup(text: str, markup: list[str]) -> str:
    """Breaks up a template's markup with a space, as in `< |im_end|>`, so that a text cannot end its own turn."""
    return _second_characters_of(tuple(markup)).sub(" ", text)


@cache
def _second_characters_of(markup: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the empty place after the first character of each of these texts."""
    places = (f"(?<={re.escape(text[0])})(?={re.escape(text[1:])})" for text in markup if text[1:])
    return re.compile("|".join(places) or "(?!)")


def _answer(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _as_message(result: Result) -> Message:
    if result.tool is None:
        return {"role": "user", "content": result.text}
    return {"role": "tool", "name": re.sub(r"[^\w.-]", "_", result.tool), "content": result.text}


def _for_a_template(answer: Message, replies: list[Message], turn: int) -> tuple[Message, list[Message]]:
    """Adds what only some templates need: the reasoning under gpt-oss's key, and ids that tie results to calls."""
    extra: dict[str, Any] = {"thinking": answer["reasoning_content"]} if "reasoning_content" in answer else {}
    if calls := answer.get("tool_calls"):
        ids = [f"c{turn:04}{number:04}" for number in range(len(calls))]
        extra["tool_calls"] = [call | {"id": id_} for call, id_ in zip(calls, ids, strict=True)]
        replies = [reply | {"tool_call_id": id_} for reply, id_ in zip(replies, ids, strict=True)]
    return answer | extra, replies

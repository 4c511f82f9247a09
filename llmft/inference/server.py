"""`llmft eval --server`: asks an OpenAI-compatible server the eval rows, and says whether it serves this model.

The requests are those of an ordinary client: they leave out training's system message and template arguments. An
export's template fills those in, so a deployment that uses another template is found out.
"""

import base64
import json
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import httpx

from llmft.data.chat.messages import Message
from llmft.data.chat.parts import with_parts
from llmft.data.chat.templates import shared_length
from llmft.data.encode.tokenizer import HfTokenizer
from llmft.data.images import files
from llmft.data.prompt_format import PromptFormat
from llmft.errors import RecipeError
from llmft.export.serving import without_automatic_bos
from llmft.io import console
from llmft.rewards.completions import calls_in
from llmft.rollouts.episode import Episode
from llmft.rollouts.questions import Reply, Turn
from llmft.training.evaluator import Measured

KEY_VARIABLE = "LLMFT_SERVER_KEY"
_AT_ONCE = 4
_TIMEOUT = httpx.Timeout(600, connect=10)


@dataclass
class Server:
    url: str
    model: str | None
    tokenizer: HfTokenizer
    prompt_format: PromptFormat

    def __post_init__(self) -> None:
        """Finds the model's name, which also shows before any weights load that the server is there."""
        if not self.url.startswith(("http://", "https://")):
            raise RecipeError("--server: give an address such as http://localhost:8000.")
        headers = {}
        if key := os.environ.get(KEY_VARIABLE):
            console.keep_secret({key: KEY_VARIABLE})
            headers["Authorization"] = f"Bearer {key}"
        self._client = httpx.Client(
            base_url=self.url.rstrip("/").removesuffix("/v1") + "/v1", headers=headers, timeout=_TIMEOUT
        )
        if self.model is None:
            names = [str(model.get("id")) for model in self._send("GET", "models").get("data") or ()]
            if len(names) != 1:
                raise RecipeError(
                    f"--server: it lists {', '.join(names[:10]) or 'no model'}. Name one with --server-model."
                )
            (self.model,) = names

    def answer(self, episodes: Sequence[Episode], max_new_tokens: int) -> list[Reply]:
        bodies = [self._request(episode) | {"max_tokens": max_new_tokens} for episode in episodes]
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            return list(threads.map(self._reply, bodies))

    def _request(self, episode: Episode) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "temperature": 0}
        (fork,) = episode.forks
        if not (conversation := episode.conversation):
            return body | {"prompt": without_automatic_bos(self.tokenizer, self.tokenizer.decode(fork.prompt))}
        trained = self.prompt_format
        messages = list(map(_as_openai_has_it, conversation.messages))
        if not trained.system_expression and messages[0] == {"role": "system", "content": trained.system}:
            del messages[0]
        parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
        for part, image in zip((part for part in parts if part["type"] == "image"), fork.images, strict=True):
            content = files.as_png(files.decode(files.read(image.source), files.name_of(image.source)))
            address = "data:image/png;base64," + base64.b64encode(content).decode()
            part |= {"type": "image_url", "image_url": {"url": address}}
        is_default = (
            conversation.template_kwargs == trained.chat_template_kwargs and not trained.chat_template_kwargs_expression
        )
        optional = {
            "tools": conversation.tools,
            "chat_template_kwargs": None if is_default else conversation.template_kwargs,
        }
        return body | {"messages": messages} | {name: value for name, value in optional.items() if value}

    def _reply(self, body: dict[str, Any]) -> Reply:
        response = self._send("POST", "chat/completions" if "messages" in body else "completions", body)
        try:
            choice = response["choices"][0]
            given = choice["message"] if "messages" in body else {"content": choice["text"]}
            message = {"role": "assistant", "content": (given.get("content") or "").rpartition("</think>")[2].strip()}
            if calls := calls_in([{"role": "assistant"} | given]):
                message["tool_calls"] = [
                    {"function": {"name": name, "arguments": arguments}} for name, arguments in calls
                ]
            prompt_tokens = (response.get("usage") or {}).get("prompt_tokens")
        except (LookupError, TypeError, AttributeError):
            raise RecipeError(f"--server: its reply is not in OpenAI's format: {response!r:.200}") from None
        return Reply(message, _spelled(message), choice.get("finish_reason") == "length", prompt_tokens)

    def _send(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        where = f"--server: {console.without_credentials(str(self._client.base_url))}{path}"
        try:
            return dict(self._client.request(method, path, json=body).raise_for_status().json())
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            fix = f" Set {KEY_VARIABLE}." if status in (401, 403) else ""
            raise RecipeError(f"{where} answers with status {status}: {error.response.text:.300}{fix}") from None
        except httpx.HTTPError as error:
            raise RecipeError(f"{where} cannot be reached: {error}. Check that the server is running.") from None
        except (ValueError, TypeError):
            raise RecipeError(f"{where} does not answer with a JSON object.") from None


def _as_openai_has_it(message: Message) -> Message:
    known = ("role", "content", "name", "tool_call_id", "reasoning_content")
    written = {key: value for key, value in with_parts(message).items() if key in known}
    if "tool_calls" in message:
        written["tool_calls"] = [
            {
                "id": call.get("id") or f"call{at:05}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for at, (call, (name, arguments)) in enumerate(zip(message["tool_calls"], calls_in([message]), strict=True))
        ]
    return written


def _spelled(message: Message) -> str:
    """Returns an answer's content and calls as text, which is the same whether llmft or the server has parsed them."""
    calls = [
        f"{name}({json.dumps(arguments, sort_keys=True, ensure_ascii=False)})"
        for name, arguments in calls_in([message])
    ]
    return "\n".join(filter(None, [message["content"].strip(), *calls]))


def turns_of(measured: Measured) -> list[Turn]:
    return [turn for turns in measured.turns.values() for turn in turns]


def _answer_pairs(first: Measured, second: Measured) -> list[tuple[str, str]]:
    """Returns the two models' answers to each turn."""
    pairs = zip(turns_of(first), turns_of(second), strict=True)
    return [(_spelled(one.reply.message), _spelled(two.reply.message)) for one, two in pairs]


def same_answers(served: Measured, other: Measured) -> list[bool]:
    return [one == two for one, two in _answer_pairs(served, other)]


def _likeness(served: Measured, other: Measured) -> float:
    """Returns the mean share of an answer, from its start, on which two models agree. Its end counts as a character."""
    return statistics.fmean(
        (shared_length(one, two) + (one == two)) / (max(len(one), len(two)) + 1)
        for one, two in _answer_pairs(served, other)
    )


class Diagnosis(NamedTuple):
    agrees: bool
    """Whether the server seems to serve the trained model."""
    sentence: str


def diagnosis(by_model: dict[str, Measured]) -> Diagnosis:
    """Rounding can change a greedy answer at any token, so models are compared by how far their answers agree."""
    served = by_model["server"]
    turns = turns_of(served)
    # Each pair has a prompt's length by the server's count, if it gives one, and by ours.
    lengths = [(turn.reply.prompt_tokens, len(turn.question.row.sequences[0].ids) - 1) for turn in turns]
    wrong = [(theirs, ours) for theirs, ours in lengths if theirs not in (None, ours)]
    if len(wrong) > len(turns) / 10:
        theirs, ours = wrong[0]
        return Diagnosis(
            False,
            f"The server's chat template is not training's: {len(wrong):,} of {len(turns):,} prompts have other "
            f"tokens there, such as {theirs} in place of {ours}. Serve the export with its own template "
            "and tokenizer, which hold training's system message too.",
        )

    same = same_answers(served, by_model["trained"])
    like_trained = _likeness(served, by_model["trained"])
    counted = (
        f"{sum(same):,} of its {len(same):,} answers are the trained model's, and on average the two agree on the "
        f"first {like_trained:.0%} of an answer"
    )
    if "base" in by_model and _likeness(served, by_model["base"]) > like_trained:
        return Diagnosis(
            False,
            f"The server answers more like the base than like the trained model: {counted}. It has probably not loaded "
            "the adapter, or --server-model names the base.",
        )
    if like_trained < 0.5:
        return Diagnosis(
            False,
            f"The server answers differently: {counted}. Check its weights, their quantisation and its template.",
        )
    return Diagnosis(True, f"The server agrees: {counted}.")

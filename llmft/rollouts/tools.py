"""The functions that the model may call: their schemas for the prompt, and the running of its calls."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from llmft.errors import RecipeError
from llmft.io import console
from llmft.rollouts.concurrency import Outcome, TimedOut, Worker, call

Schema = dict[str, Any]
"""A tool's description in OpenAI's form."""

_MOST_CHARACTERS = 1_000_000
"""A result is cut to this length before the ranks exchange it. `Dialogues` then limits its tokens."""


@dataclass(frozen=True)
class Result:
    """What the model is told after a call, or after an action in an environment."""

    text: str
    tool: str | None
    """The name of the tool. Without one, the text comes as the user's turn."""
    is_error: bool = False

    @classmethod
    def of(cls, value: Any, tool: str | None) -> "Result":
        is_content = isinstance(value, list) and value and all(_is_text_part(part) for part in value)
        text = "".join(part["text"] for part in value) if is_content else str(value)
        return cls(encodable(text[:_MOST_CHARACTERS]), tool)

    @classmethod
    def error(cls, message: str, tool: str | None) -> "Result":
        """Returns an error for the model to read, written as TRL writes one."""
        return cls(encodable(str({"error": console.without_secrets(message)[:500]})), tool, is_error=True)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def encodable(text: str) -> str:
    return text.encode(errors="replace").decode()  # a tokenizer refuses a lone surrogate


def name_of(schema: Schema) -> str:
    return str(schema["function"]["name"])


def schema_of(function: Callable[..., Any], key: str) -> Schema:
    """Describes a function to the model. As in TRL, transformers does that from its type hints and its docstring."""
    try:
        return dict(get_json_schema(function))
    except Exception as error:
        name = getattr(function, "__name__", repr(function))
        raise RecipeError(
            f"{key}: {name} cannot be described to the model: {str(error).rstrip('.!')}. A tool needs a type for each "
            "argument, and a docstring that describes each of them under `Args:`, as in `a: The first number.`"
        ) from None


def require_distinct(schemas: Iterable[Schema]) -> None:
    names = list(map(name_of, schemas))
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise RecipeError(f"objective.tools: two tools are called {repeated}. Rename one of them.")


async def run_tool(
    function: Callable[..., Any], name: str, arguments: dict[str, Any], timeout: float, worker: Worker | None = None
) -> tuple[Result, Outcome]:
    """Returns what the model is told of a call, and the call's outcome, which shows whether it has timed out."""
    outcome = await call(partial(function, **arguments), timeout, worker)
    if outcome.error is None:
        outcome = await call(partial(Result.of, outcome.value, name), timeout, worker)  # `str` is the user's code too
    if isinstance(outcome.error, TimedOut):
        return Result.error(f"{name} did not return within {timeout:g} seconds.", name), outcome
    if outcome.error is not None:
        return Result.error(f"{type(outcome.error).__name__}: {outcome.error}", name), outcome
    return outcome.value, outcome

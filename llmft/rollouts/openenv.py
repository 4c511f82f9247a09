"""An OpenEnv server as the environment. Each rollout has a WebSocket, and with it an episode of its own.

How the model acts depends on what the server offers:

- The tools of an MCP environment are the model's tools.
- If an action is a single text, the model's answer is that text, and the observation comes as the user's turn.
- Any other action is the arguments of a tool named `step`.
"""

import asyncio
import json
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed

from llmft.data.chat.messages import Message
from llmft.data.chat.tools import read_tools
from llmft.errors import RecipeError, TaskFailure
from llmft.io import console
from llmft.io.user_code import TRUST_FLAG, is_trusted
from llmft.rollouts.concurrency import Outcome, TimedOut, awaited, on_the_loop, with_retries
from llmft.rollouts.tools import Result, name_of, require_distinct
from llmft.rollouts.world import Feedback, Session, World, explain

_STEP = "step"
_USUAL_TEXT_FIELD = "message"
_LARGEST_MESSAGE = 16 * 2**20


class _Refused(Exception):
    """The server has answered with an error. Unless it is full, the episode can go on."""

    def __init__(self, data: dict[str, Any]) -> None:
        details = f" {json.dumps(data['errors'])}" if data.get("errors") else ""
        super().__init__(f"{data.get('message')}{details}")
        self.is_full = data.get("code") == "CAPACITY_REACHED"


class OpenEnvWorld(World):
    reward_name = "environment"
    has_state = True

    def __init__(self, address: str, tool_names: tuple[str, ...], timeout: float, patience: float) -> None:
        super().__init__(tool_names, timeout, patience)
        self.name = console.without_credentials(address)
        if not is_trusted(address):
            raise RecipeError(
                f"objective.environment: llmft never connects to {self.name} on the word of a checkpoint. If you "
                f"trust it, add {TRUST_FLAG}, or name your recipe as the source."
            )
        parts = urlsplit(address)
        root = parts.path.rstrip("/").removesuffix("/ws")
        self.address = parts._replace(path=f"{root}/ws").geturl()
        self._schema_url = parts._replace(scheme=parts.scheme.replace("ws", "http"), path=f"{root}/schema").geturl()
        self.text_field: str | None = None
        self.remote_tools: list[str] = []
        self.has_step_tool = False
        outcome = on_the_loop(with_retries(lambda: awaited(self._ask_for_actions(), patience))).result()
        if outcome.error:
            raise RecipeError(
                f"objective.environment: {self.name} does not answer as an OpenEnv server "
                f"({explain(outcome, patience)}). Start it, or correct the address."
            )
        require_distinct(self.schemas)

    def session(self) -> "OpenEnvSession":
        return OpenEnvSession(self)

    async def _ask_for_actions(self) -> None:
        """Finds out in which of the three ways the model acts on this server."""
        async with httpx.AsyncClient() as client:
            response = await client.get(self._schema_url)
        if response.is_client_error:  # The server has no /schema, so its action is taken to be one text.
            self.text_field = _USUAL_TEXT_FIELD
            return
        action = response.raise_for_status().json()["action"]
        fields = {name: field for name, field in action.get("properties", {}).items() if name != "metadata"}
        needed = action.get("required") or list(fields)
        if "tool_name" in fields or not fields:
            tools = await self._list_mcp_tools()
            self.remote_tools = list(map(name_of, tools))
            self.schemas += tools
        elif len(needed) == 1 and fields[needed[0]].get("type") == "string" and "enum" not in fields[needed[0]]:
            self.text_field = needed[0]
        else:
            self.has_step_tool = True
            parameters = {key: action[key] for key in ("type", "required", "$defs") if key in action}
            function = {"name": _STEP, "description": action.get("description", "Takes an action in the environment.")}
            self.schemas += read_tools([function | {"parameters": parameters | {"properties": fields}}], self.name)

    async def _list_mcp_tools(self) -> list[dict[str, Any]]:
        session = self.session()
        try:
            await session.connect()
            listed = await session.ask("step", {"type": "list_tools"})
            return read_tools(listed["observation"]["tools"], self.name)
        finally:
            await session.close()

    def check_capacity(self, sessions: int) -> None:
        """Opens that many sessions as a test, since a server takes only one unless it was started with more."""

        async def open_all() -> list[Outcome]:
            opened = [self.session() for _ in range(sessions)]
            outcomes = await asyncio.gather(*(awaited(session.open(), self.patience) for session in opened))
            await asyncio.gather(*(session.close() for session in opened))
            return outcomes

        errors = [outcome.error for outcome in on_the_loop(open_all()).result()]
        if any(isinstance(error, _Refused) and error.is_full for error in errors):
            raise RecipeError(
                f"objective.environment: this run has {sessions} rollouts at a time, and {self.name} took only "
                f"{errors.count(None)}. Start it with max_concurrent_envs={sessions} or more, or lower "
                "global_train_batch_size."
            )


class OpenEnvSession(Session):
    _world: OpenEnvWorld
    _socket: ClientConnection | None = None
    _reward = 0.0
    """The sum of the steps' rewards."""
    _is_done = False

    async def connect(self) -> None:
        await self.close()
        # The server may be too busy with other episodes to answer a ping.
        self._socket = await connect(self._world.address, max_size=_LARGEST_MESSAGE, ping_interval=None)

    async def open(self) -> None:
        await self.connect()
        await self.ask("state")

    async def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        assert self._socket is not None
        with suppress(ConnectionClosed):  # a server that is full says so at once and hangs up, and that is read below
            await self._socket.send(json.dumps({"type": kind} if data is None else {"type": kind, "data": data}))
        reply = json.loads(await self._socket.recv())
        if reply["type"] == "error":
            raise _Refused(reply["data"])
        return dict(reply["data"])

    async def start(self, row: dict[str, Any], seed: int) -> str | None:
        async def reset() -> dict[str, Any]:
            await self.connect()
            # The server keeps those arguments that its environment's `reset` takes.
            return await self.ask("reset", {"seed": seed % 2**31} | {k: v for k, v in row.items() if v is not None})

        patience = self._world.patience
        outcome = await with_retries(lambda: awaited(reset(), patience))
        if outcome.error:
            raise TaskFailure(f"the environment {self._world.name} failed in reset: {explain(outcome, patience)}")
        observation = _as_text(outcome.value.get("observation"))
        return f"\n\n{observation}" if observation else None

    async def respond(self, answer: Message) -> Feedback:
        if (field := self._world.text_field) and not answer.get("tool_calls"):
            results = [await self._step({field: answer["content"]}, None)]
        else:
            results = (await super().respond(answer)).results
        return Feedback(results, self._is_done)

    async def finish(self) -> float | None:
        await self.close()
        return None if self.is_lost else self._reward

    async def close(self) -> None:
        socket = self._socket
        self._socket = None
        if socket is None:
            return
        with suppress(ConnectionClosed):
            await socket.send(json.dumps({"type": "close"}))
        await awaited(socket.wait_closed(), 1.0)  # the server frees the session before it hangs up
        socket.transport.abort()

    async def _call(self, name: str, arguments: dict[str, Any]) -> Result:
        if name in self._world.remote_tools:
            return await self._step({"type": "call_tool", "tool_name": name, "arguments": arguments}, name)
        if name == _STEP and self._world.has_step_tool:
            return await self._step(arguments, name)
        return await super()._call(name, arguments)

    async def _step(self, action: dict[str, Any], tool: str | None) -> Result:
        if self._is_done:
            return Result("The episode is over.", tool)
        timeout = self._world.timeout
        outcome = await awaited(self._act(action, tool), timeout)
        if isinstance(outcome.error, _Refused):
            return Result.error(str(outcome.error), tool)
        if outcome.error:  # The episode ends, since a late reply would be taken for the next action's.
            self._is_done = True
            self.is_lost = not isinstance(outcome.error, TimedOut)  # an action that hangs is the model's own doing
            return Result.error(explain(outcome, timeout), tool)
        result: Result = outcome.value
        return result

    async def _act(self, action: dict[str, Any], tool: str | None) -> Result:
        data = await self.ask("step", action)
        self._reward += float(data.get("reward") or 0.0)
        self._is_done = bool(data.get("done"))
        observation = data.get("observation")
        if tool not in self._world.remote_tools or not isinstance(observation, dict):
            return Result.of(_as_text(observation), tool)
        if error := observation.get("error"):
            return Result.error(str(error.get("message")), tool)
        result = observation.get("result")
        return Result.of(result.get("content", result) if isinstance(result, dict) else result, tool)


def _as_text(observation: Any) -> str:
    """An observation with one text is that text, and any other is JSON. Its metadata is not meant for the model."""
    if isinstance(observation, dict):
        fields = {name: value for name, value in observation.items() if name != "metadata" and value not in (None, "")}
        values = list(fields.values())
        observation = values[0] if len(values) == 1 and isinstance(values[0], str) else fields
    if not observation:
        return ""
    return observation if isinstance(observation, str) else json.dumps(observation, ensure_ascii=False)
